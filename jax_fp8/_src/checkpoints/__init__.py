"""safetensors checkpoints: the published FP8 families, and a format of our own."""

from jax_fp8._src.checkpoints.loading import load
from jax_fp8._src.checkpoints.saving import save

__all__ = ["load", "save"]
