#!/usr/bin/env bash
# Installs the system packages that onepass-isp needs. With --missing, only lists those it lacks.
# With --libraries, only lists the libraries among them.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh

libraries=(libavcodec-dev libavformat-dev libavif-dev libcli11-dev libeigen3-dev libexiv2-dev
  libgtest-dev libheif-dev libjpeg-dev liblcms2-dev libopencv-imgproc-dev libopenexr-dev libpng-dev
  libraw-dev libswscale-dev libtiff-dev libwebp-dev nlohmann-json3-dev)
if [[ ${1-} == --libraries ]]; then
  echo "${libraries[*]}"
  exit
fi

missing=()
for package in g++ cmake ffmpeg ninja-build pkg-config "${libraries[@]}"; do
  [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
    missing+=("$package")
done
if [[ ${1-} == --missing ]]; then
  echo "${missing[*]}"
else
  install_packages "${missing[@]}"
fi
