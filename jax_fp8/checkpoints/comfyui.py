"""ComfyUI's record of each layer: a `comfy_quant` tensor of JSON, or an entry in the header."""

import json
from collections.abc import Collection
from typing import Any

from jax_fp8.blocks import Shape
from jax_fp8.checkpoints.config import MX, PER_ROW, Json
from jax_fp8.checkpoints.container import Tensor
from jax_fp8.checkpoints.json_files import MALFORMED
from jax_fp8.checkpoints.layouts import TILED, Layout
from jax_fp8.checkpoints.refusals import LayoutError, unknown_metadata
from jax_fp8.recipes import checked_block

HEADER_KEY = "_quantization_metadata"
RECORD = "comfy_quant"
# A header may name its layers with or without this.
_MODEL_PREFIX = "model.diffusion_model."
# The last two choose how the product is computed, and what the weight was before.
_FIELDS = ("format", "group_size", "orig_shape", "full_precision_matrix_mult", "orig_dtype")
_BY_TENSOR = ("float8_e4m3fn", "float8_e5m2")
_MX_PADDING = 32


def weight_name(record_name: str) -> str | None:
    """The weight that a tensor of this name describes, if it is a record."""
    module, dot, leaf = record_name.rpartition(".")
    return f"{module}{dot}weight" if leaf == RECORD else None


def header_records(text: str, names: Collection[str]) -> dict[str, Json]:
    """The record of each weight, under its name in `names` if it is there."""
    root = json.loads(text)
    version = str(root.get("format_version", "1"))
    if version.partition(".")[0] != "1":
        raise ValueError(f"its format_version is {version}")
    records = {}
    for layer, record in root["layers"].items():
        name = f"{layer}.weight"
        spellings = name, _MODEL_PREFIX + name, name.removeprefix(_MODEL_PREFIX)
        name = next((each for each in spellings if each in names), name)
        records[name] = {"format": record} if isinstance(record, str) else _flat(record)
    return records


def _flat(record: Json) -> Json:
    """Some converters put fields under `params`."""
    return {key: value for key, value in record.items() if key != "params"} | (
        record.get("params") or {}
    )


def read_layout(
    weight: Tensor, in_tensor: Tensor | None, in_header: Json, ignored: Collection[str]
) -> Layout:
    try:
        own = {} if in_tensor is None else _flat(json.loads(in_tensor.read().tobytes()))
        for key in own.keys() & in_header.keys() - set(ignored):
            if own[key] != in_header[key]:
                cause = f"{in_tensor} gives {key!r} as {own[key]!r}, but the header gives "
                raise unknown_metadata(f"{cause}{in_header[key]!r}", HEADER_KEY)
        record = {key: value for key, value in (in_header | own).items() if key not in ignored}
        return _layout(weight, record, ignored)
    except LayoutError:
        raise
    except MALFORMED as error:
        cause = f"ComfyUI's record of {weight} is malformed: {error!r}"
        raise unknown_metadata(cause, HEADER_KEY if in_tensor is None else RECORD) from None


def _layout(weight: Tensor, record: Json, ignored: Collection[str]) -> Layout:
    for field, value in record.items():
        # An option that is switched off, such as `convrot`, changes nothing.
        if field not in _FIELDS and value is not False:
            cause = f"ComfyUI's record of {weight} has the unknown field {field!r}: {value!r}"
            raise unknown_metadata(cause, field)
    kind = _BY_TENSOR[0] if "format" in ignored else record["format"]
    (size,) = checked_block([record.get("group_size")])
    shape = _unpadded_shape(weight, record.get("orig_shape", weight.shape), kind)
    if kind == "mxfp8":
        return Layout((1, size) if size else MX, TILED, shape)
    if kind == "float8_e4m3fn_blockwise" and size:
        return Layout((size, size))
    if kind == "float8_e4m3fn_block3d" and size:
        return Layout((1, size))
    if kind == "float8_e4m3fn_rowwise":
        return Layout(PER_ROW if len(weight.shape) == 2 else None)
    if kind in (*_BY_TENSOR, "float8_e4m3fn_blockwise", "float8_e4m3fn_block3d"):
        return Layout()
    raise unknown_metadata(f"{weight} is in ComfyUI's format {kind!r}, which is unknown", "format")


def _unpadded_shape(weight: Tensor, stated: Any, kind: str) -> Shape:
    shape = tuple(map(int, stated))
    padded = tuple(n + -n % _MX_PADDING for n in shape) if kind == "mxfp8" else shape
    if kind.startswith(("float8", "mxfp8")) and weight.shape not in (shape, padded):
        cause = f"ComfyUI's record of {weight} gives the shape {shape}"
        raise unknown_metadata(cause, "orig_shape")
    return shape
