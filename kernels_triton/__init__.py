"""The Triton kernels, one to a file. Importing any module of this package imports Triton."""
