find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(TIFF 4.5 REQUIRED)  # for error handlers that belong to one file
find_package(ZLIB REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(PHOTO_LIBRARIES REQUIRED IMPORTED_TARGET exiv2>=0.27 libwebp libwebpmux OpenEXR>=3)

add_library(onepass_photo_files STATIC
  exr.cpp jpeg.cpp mapped_file.cpp metadata.cpp photo.cpp png.cpp samples.cpp tiff.cpp webp.cpp)
target_include_directories(onepass_photo_files PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(onepass_photo_files
  PUBLIC opencv_core
  PRIVATE JPEG::JPEG PNG::PNG TIFF::TIFF ZLIB::ZLIB PkgConfig::PHOTO_LIBRARIES)
