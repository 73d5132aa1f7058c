#!/usr/bin/env bash
# Builds the CPU code with AddressSanitizer and UBSan, and runs its tests, after `make build tool`.
# Usage: sanitize_cpu.sh operators|tool [pytest arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
export PIP_DISABLE_PIP_VERSION_CHECK=1 PATH="$PWD/.venv/bin:$PATH"
part=${1-}
folder=$PWD/build/sanitized-$part
flags="-O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS -fno-sanitize-recover=all"
flags+=" -fsanitize=address,undefined,float-cast-overflow"

check_tool() {
  cmake -S . -B "$folder" -G Ninja -DONEPASS_TESTS=ON -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="$flags" -DCMAKE_PROJECT_INCLUDE="$PWD/scripts/sanitize_simd.cmake"
  cmake --build "$folder" --parallel "$(nproc)" --target onepass-isp fit_tests
  "$folder/tests/calibration/fit/fit_tests"
  # x265 leaks a few kilobytes for each picture that it encodes.
  echo leak:libx265.so >"$folder/known_leaks"
  export LSAN_OPTIONS=suppressions=$folder/known_leaks:print_suppressions=0
  # A finding must not look like one of the tool's own exit codes.
  ASAN_OPTIONS=exitcode=99 UBSAN_OPTIONS=exitcode=99 ONEPASS_TOOL=$folder/onepass-isp \
    python -m pytest tests/tool "$@"
}

check_operators() {
  # An environment that sees .venv's packages, but has an onepass of its own.
  local python=$folder/environment/bin/python site='import site; print(site.getsitepackages()[0])'
  python -m venv "$folder/environment"
  python -c 'import sys; print(*sys.path[1:], sep="\n")' >"$("$python" -c "$site")/outer.pth"
  ONEPASS_CUDA=OFF "$python" -m pip install --no-build-isolation --no-deps --ignore-installed . \
    -Cbuild-dir="$folder/build" -Ccmake.build-type=None -Cinstall.strip=false \
    -Ccmake.define.ONEPASS_TESTS=ON -Ccmake.define.CMAKE_CXX_FLAGS="$flags"
  cmake --build "$folder/build" --target kernel_tests
  "$folder/build/tests/kernel_tests" --gtest_brief=1

  # Python and torch keep memory until they exit. New memory holds NaNs, which spoil any result
  # that depends on it.
  local options=detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=$((1 << 30))
  # libstdc++ must be loaded early for the sanitizer to see exceptions. The tests left out read
  # glibc's own heap or run a compiler.
  LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=$options "$python" -m pytest --capture=sys -m "not huge and not gpu" \
    -k "not (compile or test_8_ or leak)" \
    tests/{calibration/test_calibration,contract/test_{concurrency,contract,drawing}}.py \
    tests/distillation/test_{{,linear_}divergence,several_targets,topk}.py \
    tests/isp/test_{apply,controller,invert,module,photometric_loss,properties,training_step}.py \
    tests/isp/test_{bad_pixels,grid}.py tests/splatting \
    tests/losses/test_{{,linear_}cross_entropy,linear_training,properties,token_logprobs}.py \
    tests/multi_tensor tests/optim/test_{adam*,clip_grad_norm,eight_bit}.py "$@"
}

if [[ ! $part =~ ^(operators|tool)$ ]]; then
  echo "Usage: $0 operators|tool [pytest arguments]" >&2
  exit 2
fi
"check_$part" "${@:2}"
