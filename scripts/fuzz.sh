#!/usr/bin/env bash
# Fuzzes each reader of COLMAP models and calibrations for SECONDS, by default 60.
# An input that breaks one is left in build/fuzz/findings; pass it to that fuzzer to see it again.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh

seconds=${1:-60}
if [[ ! $seconds =~ ^[1-9][0-9]*$ ]]; then
  echo "Usage: $0 [SECONDS]" >&2
  exit 2
fi

install_missing_packages clang cmake libclang-rt-dev libopencv-core-dev llvm ninja-build \
  nlohmann-json3-dev python3

folder=build/fuzz
mkdir -p $folder/findings
cmake -S tests/fuzz -B $folder -G Ninja -DCMAKE_CXX_COMPILER=clang++ >$folder/configure.log
cmake --build $folder --parallel "${JOBS:-$(nproc)}"
python3 tests/fuzz/make_seeds.py $folder/corpus

for corpus in "$folder"/corpus/*; do
  format=$(basename "$corpus")
  log=$folder/$format.log
  if ! "$folder/${format}_fuzzer" "$corpus" -dict=tests/fuzz/words.dict -max_total_time="$seconds" \
    -max_len=4096 -timeout=10 -malloc_limit_mb=64 -artifact_prefix="$folder/findings/$format-" \
    2>"$log"; then
    tail -n 60 "$log"
    exit 1
  fi
  echo "$format: $(tail -n 1 "$log")"
done
