#!/usr/bin/env bash
# Installs what the tests lack, and runs them.
#
# Usage: scripts/test.sh [DEVICE...]    the suite's devices; by default flex, wgpu and cpu
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

devices=("$@")
((${#devices[@]})) || devices=(flex wgpu cpu)

if [[ $(uname) == Linux ]]; then
  command -v c++ >/dev/null || apt_install build-essential
  command -v curl >/dev/null || apt_install curl ca-certificates
  compgen -G '/usr/share/vulkan/icd.d/lvp_icd*' >/dev/null || apt_install mesa-vulkan-drivers libvulkan1
  if [[ ! -e $LLVM_FOLDER/.tracel-llvm-installed ]] &&
    ! curl --silent --fail --head --max-time 20 --output /dev/null https://github.com/tracel-ai/tracel-llvm/releases; then
    scripts/install-llvm.sh
  fi
fi

cargo_test() { cargo test --workspace --features "$FEATURES" --locked "$@"; }

FUSED_OPS_DEVICE=${devices[0]} cargo_test
cargo_test --test examples -- --ignored
for device in "${devices[@]:1}"; do
  FUSED_OPS_DEVICE=$device cargo_test --test suite
done
