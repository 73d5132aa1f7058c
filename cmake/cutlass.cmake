# Decides whether the fused head for Hopper is built. If not, ONEPASS_NO_FUSED_HEAD_REASON says why.
# It needs CUTLASS's headers. Nothing is downloaded: they come from the nvidia-cutlass wheel, which
# pip puts into its build environment, from the system, or from ONEPASS_CUTLASS_INCLUDE_DIR.

set(ONEPASS_CUTLASS_INCLUDE_DIR "" CACHE PATH "The folder that holds cutlass/cutlass.h")
if(ONEPASS_CUTLASS_INCLUDE_DIR)
  if(NOT EXISTS "${ONEPASS_CUTLASS_INCLUDE_DIR}/cutlass/cutlass.h")
    message(FATAL_ERROR "ONEPASS_CUTLASS_INCLUDE_DIR is ${ONEPASS_CUTLASS_INCLUDE_DIR}, expected "
      "the folder that holds cutlass/cutlass.h")
  endif()
  set(cutlass_headers "${ONEPASS_CUTLASS_INCLUDE_DIR}")
else()
  onepass_wheel_folder(wheel_folder cutlass_library source/include)
  find_path(cutlass_headers cutlass/cutlass.h HINTS ${wheel_folder} NO_CACHE)
endif()

set(ONEPASS_NO_FUSED_HEAD_REASON "")
if(NOT CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90a?(-real)?(;|$)")
  set(ONEPASS_NO_FUSED_HEAD_REASON "this build is not for Hopper GPUs (9.0)")
elseif(NOT cutlass_headers)
  string(CONCAT ONEPASS_NO_FUSED_HEAD_REASON "CUTLASS's headers were not found. Install them with "
    "`pip install --no-deps nvidia-cutlass==4.2.0.0`, or name their folder in ONEPASS_CUTLASS_INCLUDE_DIR")
endif()
if(ONEPASS_NO_FUSED_HEAD_REASON)
  message(NOTICE "onepass: building without the fused head, because ${ONEPASS_NO_FUSED_HEAD_REASON}")
endif()
