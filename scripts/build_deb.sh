#!/usr/bin/env bash
# Packs the tool that build_tool.sh has built as a Debian package, in dist/.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh

install_missing_packages dpkg-dev file # CPack finds the dependencies with these
umask 022 # the package's folders get their permissions from this
# CPack's working files stay in the build's folder.
cpack --config build/tool/CPackConfig.cmake -B build/tool -D CPACK_OUTPUT_FILE_PREFIX="$PWD/dist"
