# The tool's Debian package, which scripts/build_deb.sh has CPack make.

# Only the package gets these. The three libraries are headers, so their code is in the program and
# their notices have to go with it.
set(in_documents DESTINATION share/doc/onepass-isp COMPONENT notices EXCLUDE_FROM_ALL)
install(FILES "${CMAKE_CURRENT_LIST_DIR}/copyright" "${PROJECT_SOURCE_DIR}/LICENSE" ${in_documents})
foreach(package libcli11-dev libeigen3-dev nlohmann-json3-dev)
  install(FILES /usr/share/doc/${package}/copyright RENAME copyright.${package} ${in_documents})
endforeach()
# The tool's folder alone, in case the same build installs the libraries too.
set(CPACK_INSTALL_CMAKE_PROJECTS
  "${CMAKE_CURRENT_BINARY_DIR}" onepass-isp ALL /
  "${CMAKE_CURRENT_BINARY_DIR}" onepass-isp notices /)

set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PACKAGE_NAME onepass-isp)
set(CPACK_PACKAGE_CONTACT "The onepass maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "make a set of photos agree in exposure, colour and vignetting")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION [[
onepass-isp finds places that several photos show, works out how each camera
and each shot changed their colours, and writes corrected copies with an HTML
report. Run it before photogrammetry, stitching or Gaussian splatting.

It reads JPEG, PNG, TIFF, WebP, EXR, HEIC, AVIF, camera raw and video. It
needs no Python or GPU, and never changes the originals.]])
set(CPACK_DEBIAN_PACKAGE_SECTION graphics)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_COMPRESSION_TYPE xz)
set(CPACK_STRIP_FILES ON)

# This reads the video module too, and so finds FFmpeg, which the program itself does not link.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# Releases after Debian 12 ship libheif's codecs as plug-ins, which no file links.
if(LIBHEIF_VERSION VERSION_GREATER_EQUAL 1.16)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libheif-plugin-libde265, libheif-plugin-x265")
endif()
include(CPack)
