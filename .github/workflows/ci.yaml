name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  rust:
    name: Format, lint and test
    # The same environment as a contributor's: no root, and only the Rust toolchain.
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.100 --profile minimal --component clippy,rustfmt
      - run: rustup default 1.100
      - run: .ci/run rust

  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      # Debian 12, as root.
      image: rust:1.100-bookworm
      # buildah, debootstrap and .ci/checks/package.sh require permission to mount filesystems.
      options: --privileged --init
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          # .ci/checks/crate.sh installs from this clone, and cargo cannot fetch from a shallow clone.
          fetch-depth: 0
      # The checks call git as root, but the runner's user owns the checkout.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      # Installs micromamba on PATH. The checks use it to install Node.js 26 and other tools.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
