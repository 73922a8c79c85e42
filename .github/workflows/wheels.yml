# Builds a wheel for each platform, tries it there, and keeps it with the source package.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-14]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup default 1.95
      - run: scripts/wheel
      - run: scripts/try-install dist/*.whl
      - name: A file and a seed give the same batches here
        run: cargo test --locked --package replaydb --test suite -- golden format
      - uses: actions/upload-artifact@v4
        with:
          name: replaydb-${{ matrix.runner }}
          path: dist
