"""What both vLLM and SGLang can run, by the source of vLLM 0.36 and SGLang 1.0."""

import enum
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jax_fp8._src.core.blocks import Shape

BLOCK, MX_GROUP = 128, 32
HEAD = r"(.*\.)?(lm_head|embed_out)"
EXPERT = re.compile(r"(.*\.experts)\.\d+\..*")
# The servers join these neighbours into one matrix, under the last name.
_FUSED = (
    ("q_proj", "k_proj", "v_proj", "qkv_proj"),
    ("query", "key", "value", "qkv_proj"),
    ("gate_proj", "up_proj", "gate_up_proj"),
    ("w1", "w3", "gate_up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa", "fused_qkv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z", "in_proj_qkvz"),
    ("in_proj_b", "in_proj_a", "in_proj_ba"),
)
_BY_ROWS = "Quantize it by rows"
_DYNAMIC = "Pass activations='dynamic'"


class Scheme(enum.Enum):
    WIDE = "wide"
    ROWS = "scaled by rows"
    BLOCKS = "scaled in blocks"
    MX = "MXFP8"


class Layer(NamedTuple):
    scheme: Scheme
    shape: Shape
    # Whether its name shows it to be a linear layer, which alone can be written in FP8.
    is_linear: bool


# Each matrix, by the name of its module.
Layers = Mapping[str, Layer]


def cannot_hold(name: str, cause: str) -> ValueError:
    return ValueError(f"compressed-tensors cannot hold {name!r}: {cause}")


def fusions(layers: Layers) -> Iterator[tuple[str, list[str]]]:
    """The name of each matrix that the servers make of several, and its parts in order."""
    for module in layers:
        parent, dot, leaf = module.rpartition(".")
        for *leaves, fused in (each for each in _FUSED if leaf in each[:-1]):
            parts = [part for each in leaves if (part := parent + dot + each) in layers]
            if len(parts) > 1 and module == parts[0]:
                yield parent + dot + fused, parts


def check(layers: Layers, activations: str) -> None:
    first_expert: dict[str, str] = {}
    for module, layer in layers.items():
        if cause := _fault(module, layer, activations):
            raise cannot_hold(f"{module}.weight", cause)
        if expert := EXPERT.fullmatch(module):
            first = first_expert.setdefault(expert[1], module)
            _check_alike(layers, first, module, "its readers stack a layer's experts")
    for _, parts in fusions(layers):
        for module in parts:
            _check_alike(layers, parts[0], module, "vLLM and SGLang join it with its neighbours")
        for module in parts[:-1]:
            scheme, (rows, _), _ = layers[module]
            if scheme is Scheme.BLOCKS and rows % BLOCK:
                raise cannot_hold(
                    f"{module}.weight",
                    f"vLLM and SGLang join it with {parts[-1]!r}, so its {rows} rows must be whole "
                    f"blocks of {BLOCK}. Quantize them by rows",
                )


def _check_alike(layers: Layers, first: str, module: str, why: str) -> None:
    ours, theirs = layers[module].scheme, layers[first].scheme
    if ours is not theirs:
        raise cannot_hold(
            f"{module}.weight",
            f"{why}, but it is {ours.value} and '{first}.weight' is {theirs.value}. Quantize "
            "them alike, or dequantize them",
        )


def _fault(module: str, layer: Layer, activations: str) -> str | None:
    scheme, (_, columns), _ = layer
    is_expert = EXPERT.fullmatch(module) is not None
    if scheme is Scheme.MX and is_expert:
        return f"SGLang and transformers have no MXFP8 experts. {_BY_ROWS}, or in blocks"
    if activations == "wide" and scheme is not Scheme.WIDE and is_expert:
        return f"vLLM and SGLang run FP8 experts only on FP8 activations. {_DYNAMIC}"
    if activations == "wide" and scheme in (Scheme.BLOCKS, Scheme.MX):
        return (
            f"it is {scheme.value}, which SGLang runs only on FP8 activations. {_DYNAMIC}, or "
            "quantize it by rows"
        )
    if scheme is Scheme.BLOCKS and re.fullmatch(HEAD, module):
        return f"vLLM and SGLang take no head in blocks. {_BY_ROWS}, or dequantize it"
    if scheme is Scheme.BLOCKS and columns % BLOCK:
        return (
            f"its inputs are quantized in groups of {BLOCK}, which do not divide its {columns} "
            f"columns. {_BY_ROWS}"
        )
    return None
