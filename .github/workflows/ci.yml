name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal --component clippy,rustfmt
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            ~/.cache/burn-fused-ops
            ~/.cache/huggingface
            ~/.local/share/tracel
          key: ci-${{ hashFiles('Cargo.lock') }}
      - run: .ci/run
