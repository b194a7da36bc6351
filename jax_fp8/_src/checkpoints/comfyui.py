"""ComfyUI's record of each layer: a `comfy_quant` tensor of JSON, or an entry in the header."""

from collections.abc import Collection
from dataclasses import replace

from jax_fp8._src.checkpoints.config import MX, PER_ROW, Json
from jax_fp8._src.checkpoints.container import Tensor
from jax_fp8._src.checkpoints.json_files import MALFORMED, parse_settings
from jax_fp8._src.checkpoints.layouts import TILED, Layout
from jax_fp8._src.checkpoints.refusals import LayoutError, unknown_metadata
from jax_fp8._src.core.recipes import checked_block

HEADER_KEY = "_quantization_metadata"
RECORD = "comfy_quant"
# A header may name its layers with or without this.
_MODEL_PREFIX = "model.diffusion_model."
# The last two choose how the product is computed, and what the weight was before.
_FIELDS = ("format", "group_size", "orig_shape", "full_precision_matrix_mult", "orig_dtype")
_MXFP8 = "mxfp8"
_BY_ROW = "float8_e4m3fn_rowwise"
_BY_BLOCK = "float8_e4m3fn_blockwise"
_BY_GROUP = "float8_e4m3fn_block3d"
_FORMATS = ("float8_e4m3fn", "float8_e5m2", _BY_ROW, _BY_BLOCK, _BY_GROUP, _MXFP8)
_MX_PADDING = 32


def weight_name(record_name: str) -> str | None:
    """The weight that a tensor of this name describes, if it is a record."""
    module, dot, leaf = record_name.rpartition(".")
    return f"{module}{dot}weight" if leaf == RECORD else None


def header_records(text: str, names: Collection[str]) -> dict[str, Json]:
    """The record of each weight, under its name in `names` if it is there."""
    root = parse_settings(text)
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
    fields = {key: value for key, value in record.items() if key != "params"}
    return fields | (record.get("params") or {})


def read_layout(
    weight: Tensor, in_tensor: Tensor | None, in_header: Json, ignored: Collection[str]
) -> Layout:
    try:
        own = {} if in_tensor is None else _flat(parse_settings(in_tensor.read().tobytes()))
        for key in own.keys() & in_header.keys():
            if own[key] != in_header[key]:
                cause = f"{in_tensor} gives {key!r} as {own[key]!r}, but the header gives "
                raise unknown_metadata(f"{cause}{in_header[key]!r}", HEADER_KEY)
        return replace(_layout(weight, in_header | own, ignored), is_scaled=True)
    except LayoutError:
        raise
    except MALFORMED as error:
        cause = f"ComfyUI's record of {weight} is malformed: {error!r}"
        raise unknown_metadata(cause, HEADER_KEY if in_tensor is None else RECORD) from None


def _layout(weight: Tensor, record: Json, ignored: Collection[str]) -> Layout:
    """`ignored` only excuses what is not understood, since it applies to every layer."""
    for field, value in record.items():
        # An option that is switched off, such as `convrot`, changes nothing.
        if field not in _FIELDS and field not in ignored and value is not False:
            cause = f"ComfyUI's record of {weight} has the unknown field {field!r}: {value!r}"
            raise unknown_metadata(cause, field)
    kind = record["format"]
    if kind not in _FORMATS and "format" not in ignored:
        cause = f"{weight} is in ComfyUI's format {kind!r}, which is unknown"
        raise unknown_metadata(cause, "format")
    (size,) = checked_block([record.get("group_size")])

    shape = tuple(map(int, record.get("orig_shape", weight.shape)))
    padded = tuple(n + -n % _MX_PADDING for n in shape) if kind == _MXFP8 else shape
    if weight.shape not in (shape, padded):
        if "orig_shape" not in ignored:
            cause = f"ComfyUI's record of {weight} gives the shape {shape}"
            raise unknown_metadata(cause, "orig_shape")
        shape = weight.shape

    if kind == _MXFP8:
        return Layout((1, size) if size else MX, TILED, shape)
    if kind == _BY_BLOCK and size:
        return Layout((size, size))
    if kind == _BY_GROUP and size:
        return Layout((1, size))
    if kind == _BY_ROW and len(shape) == 2:
        return Layout(PER_ROW)
    return Layout()
