#!/usr/bin/env bash
# Builds and runs an application as a user would, with Burn's default features and no lock file of
# ours: first on what `cargo package` makes, and then on the last commit by a git URL.
set -euo pipefail
cd "$(dirname "$0")/.."

source scripts/common.sh

model=$(small_model)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$folder/target}

run_application() {
  local name=$1 source=$2 patch=${3:-}
  mkdir -p "$folder/$name/src"
  cp tests/application/application.rs "$folder/$name/src/main.rs"
  cat >"$folder/$name/Cargo.toml" <<TOML
[package]
name = "$name"
edition = "2024"

[dependencies]
burn = { version = "0.22", features = ["flex", "wgpu"] }
burn-fused-models = { $source, features = ["text"] }

[profile.dev]
debug = false

[patch.crates-io]
$patch
TOML
  cargo run --manifest-path "$folder/$name/Cargo.toml" -- "$model" | grep Paris
}

crates=(fused-ops-kernels burn-fused-ops burn-fused-models)
cargo package --no-verify "${crates[@]/#/--package=}" --target-dir "$folder"
for crate in "${crates[@]}"; do
  mkdir "$folder/$crate"
  tar -xf "$folder/package/$crate"-*.crate -C "$folder/$crate" --strip-components 1
  ls "$folder/$crate"/{README.md,LICENSE-MIT,LICENSE-APACHE} >/dev/null
done
run_application from-package 'path = "../burn-fused-models"' \
  'burn-fused-ops = { path = "../burn-fused-ops" }
fused-ops-kernels = { path = "../fused-ops-kernels" }'
run_application from-git "git = \"file://$PWD\", rev = \"$(git rev-parse HEAD)\""
