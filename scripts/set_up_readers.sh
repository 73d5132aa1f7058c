#!/usr/bin/env bash
# Installs the programs with which the photo tool's tests read its files and its report.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh

install_missing_packages chromium chromium-driver ffmpeg libimage-exiftool-perl
