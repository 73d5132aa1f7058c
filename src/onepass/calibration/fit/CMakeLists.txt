find_package(Eigen3 3.4 REQUIRED NO_MODULE)

add_library(onepass_fit STATIC
  block_system.cpp disagreement.cpp fit.cpp parts.cpp power.cpp prediction.cpp scene.cpp
  split.cpp survey.cpp unknowns.cpp)
target_link_libraries(onepass_fit PUBLIC onepass_calibration PRIVATE Eigen3::Eigen)
