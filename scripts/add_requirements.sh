#!/usr/bin/env bash
# Installs requirements-NAME.txt into .venv, unless that version of the file is installed already.
set -euo pipefail
cd "$(dirname "$0")/.."

list=requirements-$1.txt
cmp -s "$list" ".venv/$list" && exit
.venv/bin/python -m pip install --quiet --disable-pip-version-check -r "$list"
cp "$list" .venv/
