# Tests, and builds the wheels. It publishes nothing.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        stages:
          - quick lint tidy
          - release standin package interop clang sass
          - torch python frameworks
          - sanitized fuzz aarch64 windows
          - wheels
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: scripts/test ${{ matrix.stages }}

  wheels:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - runner: ubuntu-24.04
            kinds: sdist linux windows
          - runner: ubuntu-24.04-arm
            kinds: linux
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: scripts/wheels ${{ matrix.kinds }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.runner }}
          path: dist/
          if-no-files-found: error
