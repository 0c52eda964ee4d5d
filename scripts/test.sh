#!/usr/bin/env bash
# Installs what the tests lack, and runs them.
#
# Usage: scripts/test.sh [DEVICE...]    the suite's devices; by default flex and wgpu
#
# With FUSED_OPS_QUICK set, the devices after the first leave out the tests that compile longest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

devices=("$@")
((${#devices[@]})) || devices=(flex wgpu)

# The gate runs the first two rows on CubeCL's CPU runtime or an emulated chip.
slowest=(
  all_stages_match sampler::rejection sampler::lookup room_for_a_long_history every_cube_dim quantize::views a_view_gives
  softmax::every_plan ten_times_the_largest the_mask_holds attention_holds prefill_holds any_batch::windowed replayed_steps_give
  ::F16 model_vocabularies any_batch::latent latent::any_sizes
)
[[ -n ${FUSED_OPS_QUICK:-} ]] || slowest=()

install_missing

FUSED_OPS_MODEL=$(small_model)
export FUSED_OPS_MODEL

FUSED_OPS_DEVICE=${devices[0]} cargo_workspace test
cargo_workspace test --test examples -- --ignored real_model
for device in "${devices[@]:1}"; do
  FUSED_OPS_DEVICE=$device cargo_workspace test --test suite -- "${slowest[@]/#/--skip=}"
done
