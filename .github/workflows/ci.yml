name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        part: [main, "3.12", "3.13", "3.14", cross, windows]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.part != 'main'
        uses: mamba-org/setup-micromamba@v2
      - if: matrix.part == 'windows'
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends wine wine64
      - run: bash .ci/run ${{ matrix.part }}

  # The real platforms, each with its own compiler, set up as a student would.
  platforms:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-latest, windows-latest]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python start.py demo
      - run: python start.py test tests/{arrays,autograd,codegen,guards,lowering,nn,tensors,tracer}
