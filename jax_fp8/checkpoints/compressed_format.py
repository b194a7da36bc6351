"""A model as the tensors and the config of compressed-tensors, which vLLM and transformers read."""

import copy
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jax_fp8 import formats
from jax_fp8.array import Fp8Array, cache_form, is_fp8_array
from jax_fp8.blocks import broadcast_block
from jax_fp8.checkpoints import comfyui, pairing, trees
from jax_fp8.checkpoints.config import LANGUAGE_MODELS, QUANTIZATION_KEYS, Json, model_types
from jax_fp8.checkpoints.saved_format import checked, on_host

_MX_GROUP = 32
_HEADS = ("lm_head", "embed_out")
# The readers apply scales in linear layers only. Embedding tables and routers are not those.
_NOT_LINEAR = re.compile(r"(.*\.)?(\w*embed(?!_out)\w*|wte|wpe|shared|\w*gate|router)")
# Nor are these models' layers, which transformers builds from its own Conv1D.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
# vLLM joins these into one matrix.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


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
    for name, array in _dotted(tree).items():
        module = name.removesuffix(".weight")
        if is_fp8_array(array):
            array = checked(name, array)
        if is_fp8_array(array) and not _NOT_LINEAR.fullmatch(module):
            schemes[module], scale = _scheme_and_scale(name, array)
            tensors |= {name: on_host(name, array.data), f"{name}_scale": on_host(name, scale)}
            continue
        tensors[name] = _wide(name, array)
        if module != name and tensors[name].ndim == 2:
            schemes[module] = None
    if not any(schemes.values()):
        raise ValueError("the tree has no Fp8Array for a linear layer; quantize it first")
    _warn_of_mixed_fusions(schemes)

    for section in sections:
        for key in QUANTIZATION_KEYS:
            section.pop(key, None)
        if any(schemes[head] for head in _heads(schemes)):
            section["tie_word_embeddings"] = False  # Or the table would replace this head.
    # A tied head has no tensor, but is a linear layer all the same.
    return tensors, config | {"quantization_config": _quantization({"lm_head": None} | schemes)}


def _heads(modules: Iterable[str]) -> list[str]:
    return [module for module in modules if module.rpartition(".")[2] in _HEADS]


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


def _warn_of_mixed_fusions(schemes: Mapping[str, Json | None]) -> None:
    for module, scheme in schemes.items():
        parent, _, leaf = module.rpartition(".")
        for fused in (each for each in _FUSED if leaf == each[0]):
            if any(schemes.get(f"{parent}.{other}", scheme) != scheme for other in fused):
                warnings.warn(
                    f"{', '.join(fused)} of {parent!r} are not quantized alike. transformers can "
                    "serve that, but vLLM joins them into one matrix, and will refuse it.",
                    stacklevel=5,
                )
                return


def _quantization(schemes: Mapping[str, Json | None]) -> Json:
    modules = defaultdict(list)
    for module, scheme in schemes.items():
        if scheme is not None:
            modules[json.dumps(scheme)].append(module)
    groups = []
    for text, targets in modules.items():
        scheme = json.loads(text)
        if len(modules) == 1:
            # A class still matches where a reader renames modules. vLLM's head is not of it.
            targets = ["Linear", *_heads(targets)]
        weights = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, **scheme}
        kind = "mxfp8-quantized" if "scale_dtype" in scheme else "float-quantized"
        groups.append(
            {"targets": targets, "weights": weights, "input_activations": None, "format": kind}
        )
    kinds = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": [module for module, scheme in schemes.items() if scheme is None],
    }
