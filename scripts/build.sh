#!/usr/bin/env bash
# Builds into build/ and installs into .venv, unless nothing has changed since the last time.
set -euo pipefail
cd "$(dirname "$0")/.."
export PIP_DISABLE_PIP_VERSION_CHECK=1
export PATH="$PWD/.venv/bin:$PATH"

state=$({
  find CMakeLists.txt pyproject.toml cmake src/onepass cuda bindings tests/CMakeLists.txt -type f -printf '%p %T@\n'
  find python -name '*.py'
  find .venv/filled-with -printf '%T@\n'
  echo "${TORCH_CUDA_ARCH_LIST-} ${ONEPASS_CUDA-} ${ONEPASS_WERROR-} $(command -v nvcc)"
  echo "${ONEPASS_CUTLASS_INCLUDE_DIR-}"
  python -c 'from importlib.util import find_spec; print(find_spec("cutlass_library") is None)'
  python -c 'from importlib.metadata import version; print(version("torch"))'
} | sort | cksum)
[[ $(cat build/built-from 2>/dev/null) == "$state" ]] && exit

echo "Building onepass; the first time takes a few minutes"
mkdir -p build
if ! python -m pip install --verbose --no-build-isolation --no-deps --editable . \
  --config-settings=build-dir=build \
  --config-settings=cmake.define.ONEPASS_TESTS=ON \
  --config-settings=cmake.define.ONEPASS_WERROR="${ONEPASS_WERROR:-OFF}" 2>&1 |
  tee build/build.log | grep --line-buffered -E '^ *(onepass: |\[[0-9]+/[0-9]+\] (Building|Linking))|^Successfully installed'; then
  cat build/build.log >&2
  exit 1
fi
echo "$state" >build/built-from
