name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: tests
            run: .ci/run
          - name: nvrtc
            run: FUSED_OPS_FEATURES=nvrtc scripts/check-kernels.sh --chips sm_80 sm_89 sm_90 sm_100
          - name: features
            run: scripts/check-features.sh
          - name: package
            run: scripts/check-package.sh
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq mesa-vulkan-drivers
      # The minimum version that the crates state.
      - run: |
          rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
          rustup default 1.95
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            ~/.cache/burn-fused-ops
            ~/.cache/huggingface
            ~/.local/share/tracel
          key: ${{ matrix.name }}-${{ hashFiles('Cargo.lock') }}
      - run: ${{ matrix.run }}
