"""`Fp8Array`, the scaled FP8 array."""
