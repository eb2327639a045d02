"""The kernel of `attention` with `sparsity`."""
