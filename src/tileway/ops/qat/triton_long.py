"""The `triton_long` route: the `triton` route, except that the forward masks only its last tile of keys."""

from functools import partial

from tileway.ops.qat import triton

prepare_forward = partial(triton.prepare_forward, long=True)
prepare_backward = triton.prepare_backward
