option(ONEPASS_VIDEO "Read videos, if FFmpeg's libraries are installed" ON)
unset(FFMPEG_FOUND CACHE)  # or a library that has been removed would be remembered
if(ONEPASS_VIDEO)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(FFMPEG IMPORTED_TARGET libavformat>=59 libavcodec libavutil libswscale)
endif()

if(NOT (ONEPASS_VIDEO AND FFMPEG_FOUND))
  target_sources(onepass-isp PRIVATE without_ffmpeg.cpp)
  return()
endif()

# A module, which calls back into the program: see module.h.
file(GLOB sources CONFIGURE_DEPENDS ffmpeg/*.cpp)
add_library(onepass-video MODULE ${sources} light.cpp tags.cpp)
target_include_directories(onepass-video PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(onepass-video PRIVATE PkgConfig::FFMPEG opencv_core)
set_target_properties(onepass-video PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
install(TARGETS onepass-video LIBRARY DESTINATION lib/onepass)

target_sources(onepass-isp PRIVATE module.cpp)
add_dependencies(onepass-isp onepass-video)
target_link_libraries(onepass-isp PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(onepass-isp PROPERTIES
  ENABLE_EXPORTS ON BUILD_RPATH "$ORIGIN" INSTALL_RPATH "$ORIGIN/../lib/onepass")
# The newer kind of search path is not used when a sanitizer stands between the program and dlopen.
target_link_options(onepass-isp PRIVATE LINKER:--disable-new-dtags)
