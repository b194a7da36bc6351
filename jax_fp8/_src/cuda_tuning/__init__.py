"""`python -m jax_fp8 tune`, which checks and times the CUDA kernels on the GPU at hand."""
