# Sourced by the scripts that need system packages.

install_packages() {
  (($#)) || return 0
  echo "Installing system packages: $*"
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq ca-certificates "$@"
}
