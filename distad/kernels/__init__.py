"""Compiled kernels, their SIMD lanes and tiles, and the threads that run them."""
