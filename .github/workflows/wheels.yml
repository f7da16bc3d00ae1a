name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ${{ matrix.runner }}
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - run: pipx run cibuildwheel --output-dir dist
        env:
          CIBW_BUILD: cp31[1-5]-manylinux_*64
          CIBW_TEST_COMMAND: python {project}/examples/pipelines.py
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ matrix.runner }}
          path: dist
