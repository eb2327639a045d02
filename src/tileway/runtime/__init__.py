"""Loads and launches precompiled kernels through the CUDA driver, with no compiled extension."""
