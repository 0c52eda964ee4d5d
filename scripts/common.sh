# shellcheck shell=bash
# What the other scripts share.

# Where CubeCL 0.11 looks for its LLVM on Linux.
export LLVM_FOLDER=${XDG_DATA_HOME:-$HOME/.local/share}/tracel/tracel-llvm-23.1.0-4

apt_install() {
  if ! command -v apt-get >/dev/null; then
    echo "error: this system has no apt-get; install its equivalent of: $*" >&2
    exit 1
  fi
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@"
}
