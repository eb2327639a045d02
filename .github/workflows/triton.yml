name: triton

# Triton compiles on the user's machine, so each release of it can break a kernel on a chip that no test runs on.
on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: triton-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compile:
    name: ${{ matrix.triton }} Triton
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { triton: oldest, torch: "torch==2.8.0 triton==3.4.0" }
          - { triton: pinned, torch: "torch==2.13.0 triton==3.7.1" }
          - { triton: newest, torch: "torch 'triton>=3.9'" } # the inner quotes are for make's shell
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make triton-chips
        env:
          TORCH: ${{ matrix.torch }}
          PIP_NO_CACHE_DIR: "1" # torch's CUDA libraries take much of the runner's disk
