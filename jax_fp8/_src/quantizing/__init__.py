"""Choosing which weights to quantize, rounding them well, and measuring what that costs."""
