#!/usr/bin/env bash
# Installs the system packages and fills .venv. It uses the network only for what is missing.
# Usage: set_up.sh PYTHON TORCH, where TORCH is a version or "system".
set -euo pipefail
cd "$(dirname "$0")/.."
export PIP_DISABLE_PIP_VERSION_CHECK=1
source scripts/apt.sh
python=$1 torch=$2

missing=()
command -v g++ >/dev/null || missing+=(g++)
g++ -E -x c++ - <<<'#include <gtest/gtest.h>' >/dev/null 2>&1 || missing+=(libgtest-dev)
"$python" - 2>/dev/null <<'PYTHON' || missing+=(python3-dev python3-venv)
import ensurepip, pathlib, sysconfig
assert pathlib.Path(sysconfig.get_path("include"), "Python.h").exists()
PYTHON
install_packages "${missing[@]}"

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
  [[ ! -d build ]] || find build -mindepth 1 -maxdepth 1 ! -name tool -exec rm -r {} +
  "$python" -m venv --clear .venv
  if [[ $torch == system ]]; then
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
