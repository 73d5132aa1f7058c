find_package(Eigen3 3.4 REQUIRED NO_MODULE)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(onepass_fit STATIC ${sources})
target_link_libraries(onepass_fit PUBLIC onepass_calibration PRIVATE Eigen3::Eigen)
