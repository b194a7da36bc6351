"""optimum-quanto's weights: `m.weight._data`, and `m.weight._scale`, which broadcasts."""

from jax_fp8._src.checkpoints.container import Tensor
from jax_fp8._src.checkpoints.layouts import Layout
from jax_fp8._src.core import formats
from jax_fp8._src.core.blocks import broadcast_block


def is_data(name: str) -> bool:
    return name.split(".")[-2:] == ["weight", "_data"]


def usual_name(name: str) -> str | None:
    if is_data(name):
        return name.removesuffix("._data")
    if name.split(".")[-2:] == ["weight", "_scale"]:
        return name.removesuffix("._scale") + "_scale"
    return None


def layout(weight: Tensor, scale: Tensor | None) -> Layout:
    """The scale has the dtype of the weight that was quantized."""
    if scale is None or not formats.is_wide(scale.dtype):
        return Layout(is_scaled=True)
    block = broadcast_block(scale.shape) if len(scale.shape) == len(weight.shape) else None
    return Layout(block, dtype=scale.dtype, is_scaled=True)
