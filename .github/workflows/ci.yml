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
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        part: [main, "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - if: matrix.part == 'main'
        uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.part != 'main'
        uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run ${{ matrix.part }}
