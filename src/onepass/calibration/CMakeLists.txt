# Calibration files, for the Python package and the photo tool.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(onepass_calibration STATIC ${sources})
target_include_directories(onepass_calibration PUBLIC "${PROJECT_SOURCE_DIR}/src")
