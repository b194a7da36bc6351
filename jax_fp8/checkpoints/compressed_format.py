"""A model in the format of compressed-tensors, which vLLM and transformers read."""

import copy
import re
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_fp8 import formats
from jax_fp8.array import Fp8Array, cache_form, is_fp8_array
from jax_fp8.blocks import broadcast_block
from jax_fp8.checkpoints import comfyui, compressed_config, pairing, trees
from jax_fp8.checkpoints.config import LANGUAGE_MODELS, QUANTIZATION_KEYS, Json, model_types
from jax_fp8.checkpoints.saved_format import checked, on_host

_MX_GROUP = 32
# The readers apply scales in linear layers only, and take any other module's codes for its values.
# A file does not give its modules' classes, so only the names of linear layers are trusted.
_TABLE_OR_ROUTER = re.compile(
    r"(.*\.)?(\w*embed(?!_out)\w*|wte|wpe|shared|relative_attention_bias|\w*gate|router(\..*)?)"
)
_LINEAR = re.compile(
    r"(.*\.)?(\w*(proj|linear|dense)\w*|fc\w*|\w+_fc|lin\d|\w+_lin|lm_head|embed_out|c_attn"
    r"|query|key|value|query_key_value|[qkvo]|qkv|w(\d|[io](_\d)?|[qkv]+|_pack)|to_[qkv])",
    re.IGNORECASE,
)
# These models' layers have such names, but transformers builds them from its own Conv1D.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


def encode(tree: Any, config: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], Json]:
    """The tensors, and `config` with a description of their quantization in place of its own."""
    config = copy.deepcopy(dict(config))
    sections = [config, *(config[key] for key in LANGUAGE_MODELS if config.get(key))]
    if not config.get("model_type"):
        raise ValueError("config must be the model's config.json, which has a 'model_type'")
    if conv1d := set(model_types(sections)) & set(_CONV1D_MODELS):
        raise ValueError(
            f"compressed-tensors cannot hold a {min(conv1d)} model: it scales only Linear layers, "
            "and this model's are Conv1D"
        )

    tensors: dict[str, np.ndarray] = {}
    schemes: dict[str, Json | None] = {}  # Of each matrix's module. None if it is wide.
    arrays, unknown = _dotted(tree), []
    for name, array in arrays.items():
        module = name.removesuffix(".weight")
        if is_fp8_array(array):
            array = checked(name, array)
        if is_fp8_array(array) and not _TABLE_OR_ROUTER.fullmatch(module):
            scheme, scale = _scheme_and_scale(name, array)
            if _LINEAR.fullmatch(module) or f"{module}.bias" in arrays:
                schemes[module] = scheme
                tensors |= {name: on_host(name, array.data), f"{name}_scale": on_host(name, scale)}
                continue
            unknown.append(name)
        tensors[name] = _wide(name, array)
        if module != name and tensors[name].ndim == 2:
            schemes[module] = None
    if unknown:
        warnings.warn(
            f"{len(unknown)} FP8 weights, such as {unknown[0]!r}, are written dequantized: "
            "compressed-tensors scales only linear layers, and their names do not show them to be",
            stacklevel=4,
        )
    if not any(schemes.values()):
        raise ValueError("the tree has no Fp8Array for a linear layer; quantize it first")
    quantization = compressed_config.quantization(schemes)

    for section in sections:
        for key in QUANTIZATION_KEYS:
            section.pop(key, None)
        if compressed_config.head_scheme(schemes):
            section["tie_word_embeddings"] = False  # Or the table would replace this head.
    return tensors, config | {"quantization_config": quantization}


def _dotted(tree: Any) -> dict[str, Any]:
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_fp8_array):
        name = trees.path_name(path, ".")
        if name in arrays:
            raise ValueError(f"two leaves of the tree are both named {name!r}")
        arrays[name] = leaf
    return arrays


def _cannot_hold(name: str, cause: str) -> ValueError:
    return ValueError(f"compressed-tensors cannot hold {name!r}: {cause}")


def _wide(name: str, array: Any) -> np.ndarray:
    values = on_host(name, array.dequantize() if is_fp8_array(array) else array)
    if formats.is_fp8(values.dtype):
        raise _cannot_hold(name, "it is FP8 with no scale. Make it an Fp8Array, or widen it")
    is_scale = pairing.ALWAYS_A_SCALE.search(name) or pairing.ACTIVATION_SCALE.search(name)
    if is_scale or name.endswith("_zero_point") or comfyui.weight_name(name):
        raise _cannot_hold(name, "it belongs to another quantization. Leave it out")
    return values


def _scheme_and_scale(name: str, q: Fp8Array) -> tuple[Json, np.ndarray]:
    if cache_form(q) is not None:
        raise _cannot_hold(name, "it is a cache")
    if q.ndim != 2 or not name.endswith(".weight"):
        raise _cannot_hold(
            name,
            f"it has shape {q.shape}, and only a matrix (out, in) named <module>.weight can be "
            "in FP8. Rename or split it, or dequantize it",
        )
    if q.data.dtype != formats.E4M3FN:
        raise _cannot_hold(name, f"it is {q.data.dtype}. Convert it to float8_e4m3fn")

    scale = np.asarray(q.scale)
    block = broadcast_block(scale.shape) if q.block is None else q.block
    (rows, columns), (height, width) = q.shape, block
    if scale.dtype == formats.E8M0:
        if block == (1, _MX_GROUP) and columns % _MX_GROUP == 0:
            scheme = {"strategy": "group", "group_size": width, "scale_dtype": "torch.uint8"}
            return scheme, scale.view(np.uint8)
        scale = scale.astype(np.float32)
    if height is None and width is None:
        return {"strategy": "tensor"}, scale.reshape(1)
    if height is None:
        raise _cannot_hold(
            name,
            f"its scales, in blocks of {block}, run along its inputs alone. If it is (in, out), "
            "transpose it",
        )
    if width is None or (height == 1 and width >= columns):
        return {"strategy": "channel"}, scale.repeat(height, 0)[:rows]
    if height > 1:
        return {"strategy": "block", "block_structure": [height, width]}, scale
    if columns % width:
        raise _cannot_hold(
            name,
            f"its groups of {width} do not divide its {columns} columns. Quantize it by rows, "
            "or dequantize it",
        )
    return {"strategy": "group", "group_size": width}, scale
