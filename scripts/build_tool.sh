#!/usr/bin/env bash
# Builds build/tool/onepass-isp, with no Python.
set -euo pipefail
cd "$(dirname "$0")/.."

mkdir -p build/tool
cmake -S . -B build/tool -G Ninja -DONEPASS_TESTS=ON -DONEPASS_WERROR="${ONEPASS_WERROR:-OFF}" \
  >build/tool/configure.log
cmake --build build/tool --parallel "$(nproc)"
