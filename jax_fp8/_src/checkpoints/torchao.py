"""torchao's tensor subclasses: `m._weight_qdata`, `m._weight_scale`, and a record in the header."""

from collections.abc import Collection, Mapping

import numpy as np

from jax_fp8._src.checkpoints.config import Json
from jax_fp8._src.checkpoints.container import Tensor
from jax_fp8._src.checkpoints.json_files import MALFORMED, parse_settings
from jax_fp8._src.checkpoints.layouts import TILED, Layout
from jax_fp8._src.checkpoints.refusals import LayoutError, unknown_metadata
from jax_fp8._src.core import formats
from jax_fp8._src.core.recipes import checked_block

# These choose a kernel and the activations' format, and leave the weight's values alone.
_OF_THE_PRODUCT = ("mm_config", "act_quant_kwargs", "kernel_preference")
_FIELDS = {
    "Float8Tensor": ("block_size", "dtype", *_OF_THE_PRODUCT),
    "MXTensor": ("block_size", "orig_dtype", "elem_dtype", "is_swizzled_scales", *_OF_THE_PRODUCT),
}


def records(metadata: Mapping[str, str]) -> dict[str, str]:
    """The JSON that describes each tensor, under the name that the model gives it."""
    if "tensor_names" not in metadata:
        return {}
    return {name: text for name, text in metadata.items() if '"_type"' in text}


def usual_name(name: str, described: Collection[str]) -> str | None:
    """`m.weight` or `m.weight_scale`, for a part of a subclass."""
    module, _, leaf = name.rpartition("._")
    parameter, _, part = leaf.rpartition("_")
    if (weight := f"{module}.{parameter}") not in described:
        return None
    return {"qdata": weight, "scale": f"{weight}_scale"}.get(part)


def read_layout(weight: Tensor, text: str, ignored: Collection[str]) -> Layout:
    try:
        return _layout(weight, parse_settings(text), ignored)
    except LayoutError:
        raise
    except MALFORMED as error:
        raise LayoutError(f"torchao's record of {weight} is malformed: {error!r}") from None


def _layout(weight: Tensor, record: Json, ignored: Collection[str]) -> Layout:
    kind = record["_type"]
    if kind == "Tensor":
        return Layout()
    if kind not in _FIELDS:
        raise LayoutError(f"{weight} is a torchao {kind}, which jax_fp8 does not read")
    if sorted(record["_tensor_data_names"]) != ["qdata", "scale"]:
        raise LayoutError(
            f"{weight} is not data times scale: it has {record['_tensor_data_names']}"
        )
    fields = record["_data"]
    for field, value in fields.items():
        if field not in _FIELDS[kind] and field not in ignored and value is not None:
            cause = f"torchao's record of {weight} has the unknown field {field!r}: {value!r}"
            raise unknown_metadata(cause, field)
    if kind == "MXTensor":
        order = TILED if fields["is_swizzled_scales"] else None
        block = checked_block([1, fields["block_size"]])
        return Layout(block, order, dtype=_wide_dtype(fields["orig_dtype"]), is_scaled=True)
    sizes = zip(checked_block(fields["block_size"]), weight.shape, strict=True)
    block = tuple(None if size == length else size for size, length in sizes)
    return Layout(block, dtype=_wide_dtype(fields.get("dtype")), is_scaled=True)


def _wide_dtype(field: Json | None) -> np.dtype | None:
    return next((dtype for dtype in formats.WIDE if field and dtype.name == field["_data"]), None)
