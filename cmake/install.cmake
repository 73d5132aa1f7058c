# Installs the libraries, their public headers and the files that find_package(onepass) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(libraries kernels)
set(headers
  core/array_view.h core/context.h core/cpu_isa.h core/dtype.h core/error.h core/index.h
  core/macros.h core/scalar_math.h
  isp/apply.h isp/controller.h isp/photometric.h isp/regularizer.h
  losses/cross_entropy.h losses/labels.h
  multi_tensor/kernels.h multi_tensor/update.h multi_tensor/update_rules.h)
if(ONEPASS_TORCH)
  list(APPEND libraries torch)
  list(APPEND headers torch/ops.h)
endif()

# The toolkit's libraries serve only a program that has not loaded torch's copies first.
set(search_path "$ORIGIN" ${CUDAToolkit_LIBRARY_DIR})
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
