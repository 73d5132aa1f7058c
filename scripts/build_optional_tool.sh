#!/usr/bin/env bash
# Builds the photo tool for make demo and make test, or says why they go on without it. A compiler's
# error still stops them. With --offline, it installs nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

leave_out() {
  echo "The optional photo tool is left out, because $1"
  echo "Everything else works without it. docs/building.md lists what it needs."
  rm -f build/tool/onepass-isp # an earlier build would be run as if it were of this source
  exit
}

if [[ ${1-} == --offline ]]; then
  missing=$(scripts/set_up_tool.sh --missing)
  [[ -z $missing ]] || leave_out "TORCH=system installs none of its packages: $missing"
else
  scripts/set_up_tool.sh || leave_out "its system packages could not be installed."
fi
# make has just brought the package up to date, so its camera kernels need no second compile.
[[ ! -e build/camera_kernels.cmake ]] || export ONEPASS_CAMERA_KERNELS=$PWD/build/camera_kernels.cmake
errors=$(scripts/build_tool.sh --configure 2>&1) || leave_out "CMake reports:"$'\n'"$errors"
scripts/build_tool.sh
