#!/usr/bin/env bash
# Checks that each library builds with no feature, and with each one alone.
set -euo pipefail
cd "$(dirname "$0")/.."

for feature in '' flex fusion autodiff kernel-cache wgpu cuda nvrtc rocm hiprtc cpu; do
  echo "feature: ${feature:-none}"
  cargo check --quiet --locked --package burn-fused-ops --no-default-features --features "$feature"
done
for feature in '' text hub; do
  echo "feature of the models: ${feature:-none}"
  cargo check --quiet --locked --package burn-fused-models --no-default-features --features "$feature"
done
