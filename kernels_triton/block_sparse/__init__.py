"""The block-sparse engine: the forward, dq, and dk with dv."""
