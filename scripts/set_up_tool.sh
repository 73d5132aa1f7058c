#!/usr/bin/env bash
# Installs the system packages that onepass-isp needs. With --missing, only lists those it lacks.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh

missing=()
for package in g++ cmake ffmpeg ninja-build pkg-config libavcodec-dev libavformat-dev libavif-dev \
  libcli11-dev libeigen3-dev libexiv2-dev libgtest-dev libheif-dev libjpeg-dev liblcms2-dev \
  libopencv-imgproc-dev libopenexr-dev libpng-dev libraw-dev libswscale-dev \
  libtiff-dev libwebp-dev nlohmann-json3-dev; do
  [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
    missing+=("$package")
done
if [[ ${1-} == --missing ]]; then
  echo "${missing[*]}"
else
  install_packages "${missing[@]}"
fi
