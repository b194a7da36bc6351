"""A model in the format of compressed-tensors, which vLLM, SGLang and transformers read."""

import copy
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_fp8._src.array.fp8_array import Fp8Array, cache_form, held_by, is_fp8_array
from jax_fp8._src.checkpoints import (
    architectures,
    comfyui,
    compressed_config,
    pairing,
    servers,
    trees,
)
from jax_fp8._src.checkpoints.config import LANGUAGE_MODELS, QUANTIZATION_KEYS, Json, wide_dtype
from jax_fp8._src.checkpoints.metadata import CONFIG_KEY
from jax_fp8._src.checkpoints.saved_format import FRAMEWORK, checked, on_host
from jax_fp8._src.checkpoints.servers import BLOCK, HEAD, MX_GROUP, Layer, Scheme, cannot_hold
from jax_fp8._src.checkpoints.stacked_experts import STACK, unstacked
from jax_fp8._src.core import formats
from jax_fp8._src.core.blocks import broadcast_block

# The readers apply scales in linear layers only, and take any other module's codes for its values.
# A file does not give its modules' classes, so only the names of linear layers are trusted.
_TABLE_OR_ROUTER = re.compile(
    r"(.*\.)?(\w*embed(?!_out)\w*|wte|wpe|shared|relative_attention_bias|\w*gate|router(\..*)?)"
)
_LINEAR = re.compile(
    r"(.*\.)?(\w*(proj|linear|dense)\w*|fc\w*|\w+_fc|lin\d|\w+_lin|lm_head|embed_out|c_attn"
    r"|query|key|value|query_key_value|[qkvo]|qkv|w(\d|[io](_\d)?|[qkv]+|_pack)|to_[qkv]"
    r"|w[qkvo]+_[ab]|reduction)",
    re.IGNORECASE,
)


def encode(
    tree: Any, config: Mapping[str, Any], activations: str
) -> tuple[dict[str, np.ndarray], dict[str, str], Json]:
    """The tensors, their file's metadata, and `config` with their quantization for its own."""
    config = copy.deepcopy(dict(config))
    if not config.get("model_type"):
        raise ValueError("config must be the model's config.json, which has a 'model_type'")
    types = list(architectures.types_in(config))
    for kind in types:
        if cause := architectures.UNSUPPORTED.get(kind):
            raise ValueError(f"compressed-tensors cannot hold a {kind} model: {cause}")

    tensors, layers = _tensors(_dotted(tree), types)
    if all(layer.scheme is Scheme.WIDE for layer in layers.values()):
        raise ValueError("the tree has no Fp8Array for a linear layer; quantize it first")
    servers.check(layers, activations)
    quantization = compressed_config.quantization(layers, types, activations)

    sections = [config, *(config[key] for key in LANGUAGE_MODELS if config.get(key))]
    heads = [layer for module, layer in layers.items() if re.fullmatch(HEAD, module)]
    for section in sections:
        for key in QUANTIZATION_KEYS:
            section.pop(key, None)
        if any(head.scheme is not Scheme.WIDE for head in heads):
            section["tie_word_embeddings"] = False  # Or the table would replace this head.
    # Two files cannot be replaced at once, so the weights' own says all that `load` needs.
    own = quantization | {"dtype": (wide_dtype(sections) or formats.BF16).name}
    return tensors, FRAMEWORK | {CONFIG_KEY: json.dumps(own)}, config | {CONFIG_KEY: quantization}


def _tensors(
    given: Mapping[str, Any], model_types: list[str]
) -> tuple[dict[str, np.ndarray], dict[str, Layer]]:
    arrays = {name: checked(name, x) if is_fp8_array(x) else x for name, x in given.items()}
    experts = next(filter(None, map(architectures.EXPERTS.get, model_types)), None)
    tensors: dict[str, np.ndarray] = {}
    layers: dict[str, Layer] = {}
    unknown, stacks = [], []
    for name, array in unstacked(arrays, experts):
        if name in tensors:
            raise cannot_hold(name, "the tree has it both alone and in a stack of experts")
        module = name.removesuffix(".weight")
        is_table_or_router = _TABLE_OR_ROUTER.fullmatch(module) is not None
        is_linear = not is_table_or_router and (
            _LINEAR.fullmatch(module) is not None or f"{module}.bias" in arrays
        )
        if is_fp8_array(array) and array.offset is not None and cache_form(array) is None:
            pass  # The format has no offsets. A head has one, and the servers keep theirs wide.
        elif is_fp8_array(array) and STACK.fullmatch(name):
            stacks.append(name)
        elif is_fp8_array(array) and not is_table_or_router:
            _check_is_matrix(name, array)
            if is_linear:
                scheme, scale = _scheme_and_scale(name, array)
                layers[module] = Layer(scheme, array.shape, is_linear)
                tensors |= {name: on_host(name, array.data), f"{name}_scale": on_host(name, scale)}
                continue
            unknown.append(name)
        tensors[name] = _wide(name, array)
        if module != name and tensors[name].ndim == 2:
            layers[module] = Layer(Scheme.WIDE, tensors[name].shape, is_linear)
    _warn(unknown, "it scales only linear layers, and their names do not show them to be")
    _warn(stacks, f"its readers are not known to scale the experts of a {model_types[0]} model")
    return tensors, layers


def _warn(dequantized: list[str], cause: str) -> None:
    if dequantized:
        warnings.warn(
            f"{len(dequantized)} FP8 weights, such as {dequantized[0]!r}, are written dequantized "
            f"for compressed-tensors: {cause}",
            stacklevel=6,
        )


def _dotted(tree: Any) -> dict[str, Any]:
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_fp8_array):
        name = trees.path_name(path, ".")
        if name in arrays:
            raise ValueError(f"two leaves of the tree are both named {name!r}")
        arrays[name] = leaf
    return arrays


def _wide(name: str, array: Any) -> np.ndarray:
    values = on_host(name, array.dequantize() if is_fp8_array(array) else array)
    if formats.is_fp8(values.dtype):
        raise cannot_hold(name, "it is FP8 with no scale. Make it an Fp8Array, or widen it")
    is_scale = pairing.ALWAYS_A_SCALE.search(name) or pairing.ACTIVATION_SCALE.search(name)
    if is_scale or name.endswith("_zero_point") or comfyui.weight_name(name):
        raise cannot_hold(name, "it belongs to another quantization. Leave it out")
    return values


def _check_is_matrix(name: str, q: Fp8Array) -> None:
    if cache_form(q) is not None:
        raise cannot_hold(name, "it is a cache")
    if q.ndim != 2 or not name.endswith(".weight"):
        raise cannot_hold(
            name,
            f"it has shape {q.shape}, and only a matrix (out, in) named <module>.weight, or a "
            "stack of experts, can be in FP8. Rename or split it, or dequantize it",
        )


def _scheme_and_scale(name: str, q: Fp8Array) -> tuple[Scheme, np.ndarray]:
    if (format := held_by(q).encoding.format) == formats.E3M4:
        raise cannot_hold(
            name, 'it is e3m4, which no GPU multiplies. Quantize the model with recipe="rowwise"'
        )
    if format != formats.E4M3FN:
        raise cannot_hold(name, f"it is {format}. Convert it to float8_e4m3fn")
    scale = np.asarray(q.scale)
    block = broadcast_block(scale.shape) if q.block is None else q.block
    (rows, columns), (height, width) = q.shape, block
    if scale.dtype == formats.E8M0:
        if block == (1, MX_GROUP) and columns % MX_GROUP == 0:
            return Scheme.MX, scale.view(np.uint8)
        scale = scale.astype(np.float32)
    if block == (BLOCK, BLOCK) and columns >= BLOCK:
        return Scheme.BLOCKS, scale
    # One scale is repeated too. The servers would round q, k and v again to share theirs, and they
    # take experts with one scale only beside static activations.
    if width is None or width >= columns:
        return Scheme.ROWS, scale.repeat(height or rows, 0)[:rows]
    if height is None:
        raise cannot_hold(
            name,
            f"its scales, in blocks of {block}, run along its inputs alone. If it is (in, out), "
            "transpose it",
        )
    raise cannot_hold(
        name,
        f"it has {columns} columns and {q.scale.dtype} scales in blocks of {block}. vLLM and "
        f"SGLang take rows, blocks of {BLOCK} by {BLOCK}, or MXFP8 in whole groups of {MX_GROUP}. "
        "Quantize it in one of those ways, or dequantize it",
    )
