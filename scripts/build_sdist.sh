#!/usr/bin/env bash
# Packs the last commit's source into dist/. Usage: build_sdist.sh PYTHON
set -euo pipefail
cd "$(dirname "$0")/.."
export PIP_DISABLE_PIP_VERSION_CHECK=1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The build would also pack any stray file that lies in the checkout.
git archive --prefix=source/ HEAD | tar -x -C "$scratch"
"$1" -m venv "$scratch/tools"
"$scratch/tools/bin/pip" install --quiet build
"$scratch/tools/bin/python" -m build --sdist --outdir dist "$scratch/source"
