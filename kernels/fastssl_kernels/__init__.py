"""Torch operators (`ops`), and their kernels in Triton for CUDA (`gpu`) and in Numba for the CPU (`cpu`)."""
