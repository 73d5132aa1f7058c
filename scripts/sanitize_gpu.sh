#!/usr/bin/env bash
# Runs the GPU tests of the kernels under one of compute-sanitizer's tools, after `make build`.
# Usage: sanitize_gpu.sh memcheck|racecheck|initcheck|synccheck [pytest arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
tool=$1
shift

# With torch's cache off, each tensor is its own allocation: an overrun cannot hide in a neighbour,
# nor a missing write behind an earlier tensor's.
if [[ $tool == memcheck || $tool == initcheck ]]; then
  export PYTORCH_NO_CUDA_MEMORY_CACHING=1
fi
preloaded=$(mktemp -d)
trap 'rm -r "$preloaded"' EXIT
# racecheck crashes in cuBLAS's half-precision kernels for Hopper, with or without onepass. Refused
# those, the losses multiply in float32, which is too slow for most of their tests.
if [[ $tool == racecheck ]]; then
  c++ -shared -fPIC tests/losses/other_gpus/no_half_products.cpp -o "$preloaded/products.so" -ldl
  only=" and (not (linear or _a_head or fused_head) or (float32 and not autocast) or every_kernel)"
fi
# synccheck's own table of barriers overflows on the fused head's tests, and it then aborts. It
# keeps a table for each launch in flight, and many larger ones would fill the GPU.
if [[ $tool == synccheck ]]; then
  barriers=(--num-cuda-barriers 8192 --force-synchronization-limit 1)
  # It also aborts on any cluster of 16 blocks that waits on a barrier. These tests' rows need one.
  only=" and not (test_divergence and (151936 or an_equal_student)) and not (test_topk and 140000)"
  only+=" and not (test_linear_divergence and 131000) and not (test_fused_products and 100000)"
fi
# initcheck sees only the writes of kernels that it checks, so it has to check torch's too.
if [[ $tool == initcheck ]]; then
  nvcc -shared -Xcompiler -fPIC tests/sanitizer/visible_products.cu -o "$preloaded/products.so"
  nvcc -shared -Xcompiler -fPIC -cudart none -x c++ tests/sanitizer/visible_tiles.cu \
    -o "$preloaded/tiles.so"
  # It also misses writes while several threads allocate, with or without onepass.
  only=" and not test_concurrency"
  # At these tests' widths, idle threads of torch's sum read its scratch memory and drop the result.
  only+=" and not (their_own_kernels and $((2 ** 27))) and (not test_fused_products or every_kernel)"
else
  kernels=(--kernel-name kns=onepass)
fi

# Graph capture needs torch's cache, and torch's profiler sees no kernel under this tool. The other
# tests left out add time but no kernel.
LD_PRELOAD=$(find "$preloaded" -name '*.so' -printf '%p ')
export LD_PRELOAD
compute-sanitizer --tool "$tool" --error-exitcode 1 "${barriers[@]}" \
  "${kernels[@]}" .venv/bin/python -m pytest -q -m "gpu and not huge and not long" \
  -k "not (graph or captured or compile or test_2_ or test_6_ or test_8_ or copied or copies or workspace_stays or grid_dimension or waits or gsplat or ranks or feature_map or leaks or an_example or schedule or test_splatting or thousand_steps or thousands_of_steps or leak_nothing or no_other_passes or wrong_guesses)${only-}" \
  --ignore=tests/{contract/test_{known_failures,out_of_memory},package/test_{memory,package}}.py \
  --ignore=tests/examples/test_{demo,finetune}.py --ignore=tests/integrations "$@"
