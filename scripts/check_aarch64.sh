#!/usr/bin/env bash
# Cross-compiles for aarch64 on Debian, and runs the C++ tests under qemu-user. `tool` also corrects
# the sample photos. Emulation checks the results, and says nothing about speed.
# Usage: check_aarch64.sh kernels|tool
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh
part=${1-}
folder=$PWD/build/aarch64
root=$folder/root

# apt gets a state of its own, so the system gains no second architecture and no package changes.
unpack_arm_packages() {
  local wanted=$folder/unpacked-for-$part state=$folder/apt package link
  [[ $(cat "$wanted" 2>/dev/null) != "$*" ]] || return 0
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" -o Dir::Cache="$state"
    -o Dir::State::Lists="$state/lists" -o Dir::State::Status="$state/status")
  echo "Unpacking arm64 packages: $*"
  mkdir -p "$state"/{lists,archives}/partial "$root"
  touch "$state/status"
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends "$@"
  for package in "$state"/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
  done
  # An absolute link would lead out of the folder, to this system's libraries.
  find "$root" -type l -lname '/*' | while read -r link; do
    ln -sfnr "$root$(readlink "$link")" "$link"
  done
  # Installing would have linked these, through update-alternatives.
  for link in "$root"/usr/lib/aarch64-linux-gnu/{blas/libblas,lapack/liblapack}.so.3; do
    [[ ! -e $link ]] || ln -sfr "$link" "$root/usr/lib/aarch64-linux-gnu"
  done
  echo "$*" >"$wanted"
}

# The first argument is the targets, and the rest are for CMake.
build() {
  cmake -S . -B "$folder/$part" -G Ninja --toolchain "$PWD/cmake/aarch64_toolchain.cmake" \
    -DCMAKE_SYSROOT="$root" -DONEPASS_TESTS=ON -DONEPASS_WERROR=ON "${@:2}"
  cmake --build "$folder/$part" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target $1
}

# The oldest kind of 64-bit core, so that an instruction which only newer ones have is an error.
emulate() { qemu-aarch64 -cpu cortex-a53 -L "$root" "$@"; }

check_kernels() {
  unpack_arm_packages libc6-dev libstdc++6 libgtest-dev nlohmann-json3-dev
  build kernel_tests -DONEPASS_TOOL=OFF -DONEPASS_KERNELS=ON -DONEPASS_CUDA=OFF
  local tests=$folder/kernels/tests/kernel_tests trace=$folder/kernels/instructions.log pattern
  emulate "$tests" --gtest_brief=1 --gtest_filter='-CpuKernels.*/neon_*'

  # Lanes that had become scalar code would pass too, so look at what the kernels execute.
  emulate -d in_asm -D "$trace" "$tests" --gtest_brief=1 --gtest_filter='CpuKernels.*/neon_*'
  for pattern in 'fmla +v[0-9]+\.4s' 'fsqrt +v[0-9]+\.4s' 'fcvtl +v[0-9]+\.4s' \
    'fcvtn +v[0-9]+\.4h' 'umaxv +s[0-9]+' 'tbl +v[0-9]+\.8b'; do
    if ! grep -Eq "$pattern" "$trace"; then
      echo "The kernels ran no NEON instruction like '$pattern'; see $trace." >&2
      exit 1
    fi
  done
  echo "The kernels ran on NEON lanes."
}

check_tool() {
  unpack_arm_packages libc6-dev $(scripts/set_up_tool.sh --libraries)
  build "onepass-isp fit_tests"
  emulate "$folder/tool/tests/calibration/fit/fit_tests" --gtest_brief=1
  # The tool fails if its correction makes the photos disagree more.
  emulate "$folder/tool/onepass-isp" correct assets/photo_set/images -o "$folder/corrected" --force
}

if [[ ! $part =~ ^(kernels|tool)$ ]]; then
  echo "Usage: $0 kernels|tool" >&2
  exit 2
fi
install_missing_packages cmake g++-aarch64-linux-gnu ninja-build pkg-config qemu-user
"check_$part"
