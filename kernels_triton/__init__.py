"""The Triton kernels, in a folder for each family. Importing a kernel's module imports Triton."""
