#!/usr/bin/env bash
# Installs the last commit into a new environment outside the checkout, as a user would, and runs
# the self-check there. Each run downloads a torch and compiles everything, so CI leaves it out.
# Usage: check_install.sh git|sdist|wheel|uv [TORCH [FOLDER]]
#   TORCH   a version that the environment has beforehand, or "" for an empty environment
#   FOLDER  where to make the environment and keep it; by default a temporary one
set -euo pipefail
export PIP_DISABLE_PIP_VERSION_CHECK=1
checkout=$(realpath "$(dirname "$0")/..")
route=${1-} torch=${2-}
if [[ ! $route =~ ^(git|sdist|wheel|uv)$ || ($route != git && -z $torch) ]]; then
  echo "Usage: $0 git|sdist|wheel|uv [TORCH [FOLDER]]; only git works without TORCH" >&2
  exit 2
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
environment=$(realpath -m "${3:-$scratch/environment}")
cd "$scratch"

python3 -m venv "$environment"
source "$environment/bin/activate"
[[ -z $torch ]] || pip install --quiet "torch==$torch"
build_tools=("cmake>=3.26" ninja nlohmann-json==3.12.0 nvidia-cutlass==4.2.0.0 pybind11 scikit-build-core)

case $route in
  git) pip install --no-cache-dir "git+file://$checkout" ;;
  uv)
    pip install --quiet uv
    uv pip install "${build_tools[@]}"
    uv pip install --no-build-isolation "git+file://$checkout"
    ;;
  sdist | wheel)
    git clone --quiet "$checkout" source
    pip install --quiet build "${build_tools[@]}"
    python -m build --no-isolation "--$route" --outdir "$environment/dist" source
    rm -rf source
    pip install --no-cache-dir "$environment"/dist/onepass-*
    ;;
esac

python -m onepass
python - "$torch" <<'PYTHON'
import sys
from importlib import metadata, resources

installed = metadata.version("torch").partition("+")[0]
assert sys.argv[1] in ("", installed), f"torch was replaced by {installed}"
requirement = f"torch=={installed.rpartition('.')[0]}.*"
assert requirement in metadata.requires("onepass"), metadata.requires("onepass")
for name in "py.typed", "_C.pyi":
    assert (resources.files("onepass") / name).is_file(), f"{name} is missing"
print(f"\nInstalled; it requires {requirement}")
PYTHON
