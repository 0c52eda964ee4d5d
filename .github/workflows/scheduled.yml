# What takes too long for every push.
name: Scheduled

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    container: rust:1.95-bookworm
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: every chip under LLVM
            run: scripts/check-kernels.sh
          - name: every NVIDIA chip under NVRTC
            run: FUSED_OPS_FEATURES=nvrtc scripts/check-kernels.sh --chips sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120
          - name: the suite on emulated AMD chips
            run: scripts/test-amd.sh
          - name: the whole suite on wgpu
            run: scripts/test.sh
          - name: the whole suite without Fusion
            run: FUSED_OPS_FEATURES=cpu scripts/test.sh cpu
          - name: gfx950, with CubeCL patched
            run: scripts/check-gfx950.sh
          - name: default features and the hub
            # One at a time, as hf-hub removes a cached file's link for a moment at every lookup.
            run: |
              cargo test --locked
              cargo test --locked --test examples -- --ignored --test-threads 1
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: ${{ matrix.run }}
