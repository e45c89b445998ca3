name: Targets

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: targets-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # Without this, a runner whose Docker is down would fall back to zig and pass.
  HOLDFAST_CROSS: cross
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  target:
    name: ${{ matrix.target }}
    # Its qemu-user is linked dynamically, which the test of 2038 needs.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target:
          - aarch64-unknown-linux-musl
          - armv7-unknown-linux-musleabihf
          - x86_64-unknown-linux-musl
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install --profile minimal "$RUSTUP_TOOLCHAIN"
      - run: cross/build "$TARGET"
      - run: cross/test "$TARGET"
      - run: packaging/build "$TARGET"
      - run: packaging/test "$TARGET"
      - run: cross/build "$TARGET" controller
      - name: Build and run the controller's image
        if: startsWith(matrix.target, 'x86_64-')
        run: |
          docker build -f packaging/Containerfile -t holdfast-controller "target/$TARGET/release"
          docker run --rm --read-only --network none holdfast-controller --version
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          if-no-files-found: error
          path: |
            dist/
            target/${{ matrix.target }}/release/holdfast
            target/${{ matrix.target }}/release/holdfast-controller

  stores:
    needs: target
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install --profile minimal "$RUSTUP_TOOLCHAIN"
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      # Artifacts lose their modes.
      - run: chmod +x target/*/release/holdfast
      - run: cross/test stores
