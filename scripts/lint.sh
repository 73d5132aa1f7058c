#!/usr/bin/env bash
# Runs clang-format, ruff, mypy and clang-tidy. With --fix, only rewrites what the first two can.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PWD/.venv/bin:$PATH"
scripts/add_requirements.sh lint
cache=${ONEPASS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/onepass}

files() { git ls-files --cached --others --exclude-standard "$@"; }

if [[ ${1-} == --fix ]]; then
  files '*.h' '*.cpp' '*.cuh' '*.cu' | xargs clang-format -i
  ruff check --fix-only
  ruff format
  exit
fi

files '*.h' '*.cpp' '*.cuh' '*.cu' | xargs clang-format --dry-run --Werror
ruff format --check
ruff check
mypy --cache-dir "$cache/mypy"

# clang cannot read nvcc's command lines, nor some of GCC's, so it gets its own.
read -ra includes < <(python -c '
import importlib.util, pathlib, sysconfig, pybind11
torch_include = pathlib.Path(importlib.util.find_spec("torch").origin).parent / "include"
folders = torch_include, torch_include / "torch/csrc/api/include", pybind11.get_include()
print(*(f"-isystem{folder}" for folder in (*folders, sysconfig.get_path("include"))))')
flags=(-std=c++20 -Isrc -Icuda -Itests/helpers -mavx2 -mfma -mf16c -DONEPASS_ISA=kAvx2 "${includes[@]}")
tidy() { python scripts/tidy.py "$cache/clang-tidy" "${flags[@]}" "$@"; }

if nvcc=$(command -v nvcc); then
  toolkit=${CUDA_HOME:-$(dirname "$(dirname "$(realpath "$nvcc")")")}
  flags+=(-DONEPASS_WITH_CUDA "-isystem$toolkit/include")
  cutlass=${ONEPASS_CUTLASS_INCLUDE_DIR:-$(python -c '
import importlib.util
print(importlib.util.find_spec("cutlass_library").submodule_search_locations[0])')/source/include}
  files '*.cu' | tidy -xcuda --cuda-host-only --cuda-path="$toolkit" -nocudalib \
    -Wno-unknown-cuda-version "-isystem$toolkit/include/cccl" "-isystem$cutlass"
else
  echo "No nvcc, so clang-tidy passes over the CUDA code."
fi

# Parsing torch takes nearly all of the time, so each folder of that layer is one unit, as in the build.
units() {
  local source
  rm -rf build/lint
  mkdir -p build/lint
  for source in $(files 'src/onepass/torch/*.cpp'); do
    echo "#include \"${source#src/}\"  // NOLINT(bugprone-suspicious-include)" \
      >>"build/lint/$(basename "$(dirname "$source")").cpp"
  done
  ls -S build/lint/*.cpp
  files '*.cpp' ':!src/onepass/torch'
}
units | tidy -isystem/usr/include/{eigen3,Imath,opencv4,OpenEXR} -DONEPASS_VERSION='""'
