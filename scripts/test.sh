#!/usr/bin/env bash
# Installs what the tests lack, and runs them.
#
# Usage: scripts/test.sh [DEVICE...]    the suite's devices; by default flex and wgpu
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

devices=("$@")
((${#devices[@]})) || devices=(flex wgpu)

install_missing

FUSED_OPS_MODEL=$(small_model)
export FUSED_OPS_MODEL

FUSED_OPS_DEVICE=${devices[0]} cargo_workspace test
cargo_workspace test --test examples -- --ignored real_model
for device in "${devices[@]:1}"; do
  FUSED_OPS_DEVICE=$device cargo_workspace test --test suite
done
