# Installs the libraries, their public headers and the files that find_package(onepass) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(libraries kernels)
# An operator's header is the NAME.h beside its NAME_cpu.cpp.
set(root "${PROJECT_SOURCE_DIR}/src/onepass")
file(GLOB pending CONFIGURE_DEPENDS RELATIVE "${root}" "${root}/*/*_cpu.cpp")
list(TRANSFORM pending REPLACE "_cpu\\.cpp$" ".h")
# These serve only the photo tool, the linear losses and the Gaussians.
list(REMOVE_ITEM pending isp/recast.h losses/copy_rows.h losses/tokens.h)
list(FILTER pending EXCLUDE REGEX "^(distillation|splatting)/")
if(ONEPASS_TORCH)
  list(APPEND libraries torch)
endif()
if(ONEPASS_TORCH OR ONEPASS_WHEEL_FOLDER)
  list(APPEND pending torch/ops.h)
endif()

# With each header go the ones that it includes.
set(headers "")
while(pending)
  list(POP_FRONT pending header)
  if(NOT header IN_LIST headers)
    list(APPEND headers ${header})
    file(STRINGS "${root}/${header}" included REGEX "^#include \"onepass/")
    list(TRANSFORM included REPLACE "^#include \"onepass/([^\"]+)\".*" "\\1")
    list(APPEND pending ${included})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${root}/${header}")
  endif()
endwhile()

set(search_path "$ORIGIN" ${ONEPASS_CUDA_SEARCH_PATH})
foreach(library IN LISTS libraries)
  set_target_properties(onepass_${library} PROPERTIES
    EXPORT_NAME ${library} INSTALL_RPATH "${search_path}")
  install(TARGETS onepass_${library} EXPORT onepassTargets
    LIBRARY INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
endforeach()
foreach(header IN LISTS headers)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES src/onepass/${header} DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/onepass/${folder}")
endforeach()

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/onepass")
configure_file(cmake/onepassConfig.cmake.in package/onepassConfig.cmake @ONLY)
write_basic_package_version_file(package/onepassConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT onepassTargets NAMESPACE onepass:: DESTINATION "${package_folder}")
install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION "${package_folder}")
