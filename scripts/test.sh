#!/usr/bin/env bash
# Installs what the tests lack, and runs them.
#
# Usage: scripts/test.sh [DEVICE...]    the suite's devices; by default flex, wgpu and cpu
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

devices=("$@")
((${#devices[@]})) || devices=(flex wgpu cpu)

install_missing

cargo_test() { cargo test --workspace --features "$FEATURES" --locked "$@"; }

FUSED_OPS_DEVICE=${devices[0]} cargo_test
# One at a time, as hf-hub removes a cached file's link for a moment at every lookup.
cargo_test --test examples -- --ignored --test-threads 1
for device in "${devices[@]:1}"; do
  FUSED_OPS_DEVICE=$device cargo_test --test suite
done
