name: gpu

on:
  workflow_dispatch:
    inputs:
      runner:
        description: The label of a runner with an NVIDIA GPU, python3, make, a C compiler and compute-sanitizer
        required: true
        default: self-hosted
      torch:
        description: A torch that the runner's driver can run
        required: true
        default: torch==2.13.0

permissions:
  contents: read

jobs:
  test:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 180
    env:
      TORCH: ${{ inputs.torch }}
    steps:
      - uses: actions/checkout@v5
      - run: make cubins
      - name: Check that torch sees the GPU, or its tests would be skipped
        id: gpu
        run: .venv/bin/python -c 'import torch; print(torch.cuda.get_device_name())'
      - run: .venv/bin/tileway info
      - run: make pytest
      - run: make sanitize
        if: ${{ !cancelled() && steps.gpu.outcome == 'success' }}
