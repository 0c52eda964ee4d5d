#!/usr/bin/env bash
# Runs the suite and then the benchmark on this machine's card. The results go to benches/results.
#
# Usage: scripts/run-on-gpu.sh rocm|hiprtc|cuda|nvrtc [BENCHMARK FLAGS...]
set -euo pipefail
cd "$(dirname "$0")/.."

case ${1:-} in
  rocm | hiprtc) export FUSED_OPS_DEVICE=rocm ;;
  cuda | nvrtc) export FUSED_OPS_DEVICE=cuda ;;
  *)
    echo "error: name one of rocm, hiprtc, cuda and nvrtc" >&2
    exit 2
    ;;
esac

cargo test --release --locked --features "$1,cpu" --test suite
cargo bench --locked --features "$1,burn/autotune" --bench bench -- "${@:2}"
