#!/usr/bin/env bash
# Builds build/tool/onepass-isp, with no Python. With --configure, stops before compiling.
set -euo pipefail
cd "$(dirname "$0")/.."

mkdir -p build/tool
cmake -S . -B build/tool -G Ninja -DONEPASS_TESTS=ON -DONEPASS_WERROR="${ONEPASS_WERROR:-OFF}" \
  -DONEPASS_CAMERA_KERNELS="${ONEPASS_CAMERA_KERNELS-}" >build/tool/configure.log
[[ ${1-} == --configure ]] || cmake --build build/tool --parallel "$(nproc)"
