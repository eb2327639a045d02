"""The block-sparse engine, on which `vsa`, QAT and window attention run. docs/kernels.md explains its schedule."""
