find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(TIFF REQUIRED)
find_package(ZLIB REQUIRED)
find_package(PkgConfig REQUIRED)
unset(PHOTO_LIBRARIES_FOUND CACHE)  # or the old versions would be remembered after an upgrade
pkg_check_modules(PHOTO_LIBRARIES REQUIRED IMPORTED_TARGET exiv2 lcms2 libwebp libwebpmux OpenEXR)

# Names every library that is too old, where a version in the searches would stop at the first.
function(require_version library found least)
  if(found VERSION_LESS least)
    message(SEND_ERROR "onepass-isp needs ${library} ${least} or newer, and found ${found}.")
  endif()
endfunction()
require_version(Exiv2 "${PHOTO_LIBRARIES_exiv2_VERSION}" 0.27)
require_version(libtiff "${TIFF_VERSION_STRING}" 4.5)  # for error handlers that belong to one file
require_version(OpenEXR "${PHOTO_LIBRARIES_OpenEXR_VERSION}" 3)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(heic|avif|raw)\\.cpp$")
add_library(onepass_photo_files STATIC ${sources})
target_include_directories(onepass_photo_files PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(onepass_photo_files
  PUBLIC opencv_core PkgConfig::PHOTO_LIBRARIES
  PRIVATE opencv_imgproc JPEG::JPEG PNG::PNG TIFF::TIFF ZLIB::ZLIB)

# A build without one of these libraries names its package when it meets such a file.
function(add_optional_codec source library module)
  option(ONEPASS_${library} "Read photos through ${module}, if it is installed" ON)
  unset(${library}_FOUND CACHE)
  if(ONEPASS_${library})
    pkg_check_modules(${library} IMPORTED_TARGET ${module})
  endif()
  if(${library}_FOUND)
    target_sources(onepass_photo_files PRIVATE ${source})
    target_link_libraries(onepass_photo_files PRIVATE PkgConfig::${library})
  else()
    set_property(SOURCE formats.cpp APPEND PROPERTY COMPILE_DEFINITIONS ONEPASS_WITHOUT_${library})
  endif()
endfunction()
add_optional_codec(heic.cpp LIBHEIF libheif>=1.15)
add_optional_codec(avif.cpp LIBAVIF libavif>=0.11)
add_optional_codec(raw.cpp LIBRAW libraw_r>=0.20)
if(LIBRAW_FOUND)
  find_package(OpenMP REQUIRED COMPONENTS CXX)  # to keep LibRaw to one thread
  target_link_libraries(onepass_photo_files PRIVATE ${OpenMP_CXX_LIBRARIES})
endif()
