"""For `support.triton_target`: each module's `call(chip, batch, heads, tiling)` launches its kernels on the CPU."""
