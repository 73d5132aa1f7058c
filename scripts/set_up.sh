#!/usr/bin/env bash
# Installs the system packages and fills .venv. It uses the network only for what is missing.
# Usage: set_up.sh PYTHON TORCH, where TORCH is a version or "system".
# With "system" or ONEPASS_BORROW_PACKAGES=ON, .venv also sees the packages that PYTHON has.
set -euo pipefail
cd "$(dirname "$0")/.."
export PIP_DISABLE_PIP_VERSION_CHECK=1
source scripts/apt.sh
python=$1 torch=$2

install_compiler_packages "$python"

interpreter=$("$python" -c 'import sys; print(sys.prefix, sys.version)')
wanted="$torch $(cksum <requirements-dev.txt)"
# An activated .venv is its own $PYTHON, and must not be rebuilt for that.
if [[ $interpreter != "$PWD/.venv "* && $(cat .venv/made-from 2>/dev/null) != "$interpreter $torch" ]]; then
  if [[ $torch == system ]] && ! "$python" -c 'import torch' 2>/dev/null; then
    echo "TORCH=system, but $python has no torch. Name one that does with PYTHON=path." >&2
    exit 1
  fi
  if [[ -e .venv && ! -e .venv/made-from ]]; then
    echo "make did not create .venv, so it will not replace it. Activate it, or remove it." >&2
    exit 1
  fi
  echo "Creating .venv"
  [[ ! -d build ]] || find build -mindepth 1 -maxdepth 1 ! -name tool ! -name wheel -exec rm -r {} +
  "$python" -m venv --clear .venv
  if [[ $torch == system || ${ONEPASS_BORROW_PACKAGES-} == ON ]]; then
    # --system-site-packages would miss a torch that itself lives in a virtual environment.
    "$python" - >"$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/outer.pth" <<'PYTHON'
import site
user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
print(*user, *site.getsitepackages(), sep="\n")
PYTHON
  fi
  echo "$interpreter $torch" >.venv/made-from
fi

if [[ $(cat .venv/filled-with 2>/dev/null) != "$wanted" ]]; then
  echo "Installing Python packages"
  [[ $torch == system ]] && torch_requirement=torch || torch_requirement="torch==$torch"
  .venv/bin/python -m pip install --quiet "$torch_requirement" -r requirements-dev.txt
  echo "$wanted" >.venv/filled-with
fi

# The JSON headers come from the system or from pip. Either will do, so that no network is needed.
has_header nlohmann/json.hpp ||
  .venv/bin/python -c 'import importlib.util as u; assert u.find_spec("nlohmann_json")' 2>/dev/null ||
  .venv/bin/python -m pip install --quiet --no-deps nlohmann-json==3.12.0

# nvcc, for a GPU that has none. It has to lie beside torch's libraries, so that torch must be ours.
if [[ ${ONEPASS_CUDA-} != OFF && ($(command -v nvidia-smi) || ${ONEPASS_CUDA-} == ON) ]] &&
  ! PATH=${CUDA_HOME-}/bin:$PATH:/usr/local/cuda/bin command -v nvcc >/dev/null &&
  compgen -G '.venv/lib/*/site-packages/cuda_toolkit-13.*' >/dev/null &&
  ! compgen -G '.venv/lib/*/site-packages/nvidia_cuda_nvcc-*' >/dev/null; then
  echo "Installing nvcc"
  .venv/bin/python -m pip install --quiet --retries 0 'cuda-toolkit[nvcc,nvvm,crt,cccl]' ||
    echo "nvcc could not be fetched."
fi

# Without CUTLASS's headers the build goes on, and says what it lacks.
[[ ${ONEPASS_CUDA-} == OFF || -n ${ONEPASS_CUTLASS_INCLUDE_DIR-} ]] ||
  .venv/bin/python -c 'import importlib.util as u; assert u.find_spec("cutlass_library")' 2>/dev/null ||
  .venv/bin/python -m pip install --quiet --no-deps --retries 0 nvidia-cutlass==4.2.0.0 ||
  echo "CUTLASS's headers could not be fetched."
