# Sourced by the scripts that need system packages.

install_packages() {
  (($#)) || return 0
  echo "Installing system packages: $*"
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends ca-certificates "$@"
}

install_missing_packages() {
  local package missing=()
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  install_packages "${missing[@]}"
}

has_header() { g++ -E -x c++ - <<<"#include <$1>" >/dev/null 2>&1; }

# What the package and its tests need to compile for the Python $1, however they were installed.
install_compiler_packages() {
  local missing=()
  command -v g++ >/dev/null || missing+=(g++)
  has_header gtest/gtest.h || missing+=(libgtest-dev)
  "$1" - 2>/dev/null <<'PYTHON' || missing+=(python3-dev python3-venv)
import ensurepip, pathlib, sysconfig
assert pathlib.Path(sysconfig.get_path("include"), "Python.h").exists()
PYTHON
  install_packages "${missing[@]}"
}
