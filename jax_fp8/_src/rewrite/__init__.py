"""Sends the FP8 work in an unchanged JAX function to the kernels."""
