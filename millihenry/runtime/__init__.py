"""Runs an artifact: loads its kernels and launches them, on a GPU or through Triton's interpreter."""
