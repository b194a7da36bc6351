"""What the config files beside a checkpoint say about its quantization."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp8._src.checkpoints import limits
from jax_fp8._src.checkpoints.json_files import MALFORMED, read_object, whole_as_int
from jax_fp8._src.core import formats
from jax_fp8._src.core.blocks import Block
from jax_fp8._src.core.recipes import checked_block

# Hugging Face's, ModelOpt's and Mistral's.
FILES = ("config.json", "hf_quant_config.json", "params.json")
METHODS = (
    "fp8",
    "mxfp8",
    "mxfp4",
    "compressed-tensors",
    "modelopt",
    "quark",
    "fbgemm_fp8",
    "torchao",
    "quanto",
)
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
# Each exporter's key for the modules that it did not quantize.
_LEFT_OUT_KEYS = (
    "ignore",
    "ignored_layers",
    "modules_to_not_convert",
    "exclude_modules",
    "exclude",
)
# Where a multimodal model keeps its language model's settings.
LANGUAGE_MODELS = ("text_config", "llm_config", "language_config")
# compressed-tensors' rotations, and those of their locations that the exporter merges into weights.
TRANSFORMS = "transform_config"
MERGED = ("weight_input", "weight_output")

# Blocks of a weight's last two axes, (out, in).
PER_TENSOR: Block = (None, None)
PER_ROW: Block = (1, None)
PER_COLUMN: Block = (None, 1)
MX: Block = (1, 32)

Json = dict[str, Any]


@dataclass(frozen=True)
class Config:
    dtype: np.dtype | None = None
    model_types: tuple[str, ...] = ()
    # The rows of an attention layer's query, key and value matrices.
    qkv_rows: tuple[int, ...] | None = None
    # The file that describes the quantization, if any does.
    file: Path | None = None
    method: str | None = None
    # The blocks that the model's layers use. None stands for layers whose block is not given.
    blocks: tuple[Block | None, ...] = (None,)
    # Where the model must rotate its activations as it runs, to match its rotated weights.
    rotated: tuple[str, ...] = ()
    # Whether some layers are in FP4, which files hold as plain bytes.
    has_fp4: bool = False
    # The modules that the quantization left out.
    left_out: frozenset[str] = frozenset()

    def quantized(self, file: Path, settings: Json, ignored: Collection[str]) -> "Config":
        method = None if "quant_method" in ignored else _method(settings)
        rotated = () if TRANSFORMS in ignored else _rotated_activations(settings)
        left_out = (str(name) for key in _LEFT_OUT_KEYS for name in settings.get(key) or ())
        return replace(
            self,
            file=file,
            method=method,
            blocks=_blocks(method, settings),
            rotated=rotated,
            has_fp4=self.has_fp4 or _has_fp4(method, settings),
            left_out=frozenset(left_out),
        )

    def scales(self, weight: str) -> bool:
        """Whether the quantization covers a matrix. A pattern for what it omits is not trusted."""
        module = weight.removesuffix(".weight")
        is_left_out = module in self.left_out or module.rpartition(".")[2] in self.left_out
        return self.file is not None and not is_left_out


def read_config(folder: Path, ignored: Collection[str]) -> Config:
    config = Config()
    for file in (folder / name for name in FILES):
        # A broken link is read too, so that it fails and the block size is not guessed.
        if not (file.exists() or file.is_symlink()):
            continue
        root = read_object(file, whole_as_int)
        try:
            sections = [root, *(root.get(key) or {} for key in LANGUAGE_MODELS)]
            config = replace(
                config,
                dtype=config.dtype or wide_dtype(sections),
                model_types=config.model_types or model_types(sections),
                qkv_rows=config.qkv_rows or next(_qkv_rows(sections), None),
                has_fp4=config.has_fp4 or any(map(_has_fp4_experts, sections)),
            )
            if quantization := next(_quantizations(sections), None):
                config = config.quantized(file, quantization, ignored)
                # ModelOpt may give only the method here, and the blocks in its own file.
                if config.method != "modelopt" or config.blocks != (None,):
                    break
        except MALFORMED as error:
            raise ValueError(f"{file} has malformed quantization settings: {error!r}") from None
    return config


def model_types(sections: list[Json]) -> tuple[str, ...]:
    return tuple(str(section["model_type"]) for section in sections if section.get("model_type"))


def _qkv_rows(sections: list[Json]) -> Iterator[tuple[int, ...]]:
    for section in sections:
        heads, width = section.get("num_attention_heads"), section.get("hidden_size")
        # Some models give a list, with an entry a layer or a stage.
        if not (isinstance(heads, int) and isinstance(width, int) and heads > 0):
            continue
        kv_heads = section.get("num_key_value_heads") or heads
        size = section.get("head_dim") or width // heads
        value_size = section.get("v_head_dim") or size
        if all(isinstance(each, int) for each in (kv_heads, size, value_size)):
            yield heads * size, kv_heads * size, kv_heads * value_size


def wide_dtype(sections: list[Json]) -> np.dtype | None:
    given = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    names = (str(name).removeprefix("torch.") for name in given)
    return next((dtype for name in names for dtype in formats.WIDE if dtype.name == name), None)


def _quantizations(sections: list[Json]) -> Iterator[Json]:
    for section in sections:
        for key in QUANTIZATION_KEYS:
            if section.get(key):
                yield section[key]


def _method(quantization: Json) -> str | None:
    if method := quantization.get("quant_method"):
        return method.lower().replace("compressed_tensors", "compressed-tensors")
    if "quant_algo" in quantization:
        return "modelopt"
    if mistral_format := quantization.get("qformat_weight"):
        return "fp8" if mistral_format.startswith("fp8") else mistral_format
    return None


def _rotated_activations(quantization: Json) -> tuple[str, ...]:
    schemes = (quantization.get(TRANSFORMS) or {"config_groups": {}})["config_groups"].values()
    locations = {use["location"] for scheme in schemes for use in scheme.get("apply", ())}
    return tuple(sorted(locations.difference(MERGED)))


def _has_fp4_experts(section: Json) -> bool:
    """DeepSeek V4 says so beside its quantization, or not at all."""
    default = "fp4" if section.get("model_type") == "deepseek_v4" else None
    return section.get("expert_dtype", default) == "fp4"


def _has_fp4(method: str | None, quantization: Json) -> bool:
    if method == "compressed-tensors":
        groups = (quantization.get("config_groups") or {}).values()
        weights = (group.get("weights") or {} for group in groups if not isinstance(group, list))
        return any((each.get("type"), each.get("num_bits")) == ("float", 4) for each in weights)
    if method == "modelopt":
        layers = (quantization.get("quantized_layers") or {"*": quantization}).values()
        return any("FP4" in str(layer.get("quant_algo")).upper() for layer in layers)
    return method == "mxfp4" or _has_fp4_experts(quantization)


def _blocks(method: str | None, quantization: Json) -> tuple[Block | None, ...]:
    blocks: list[Any] = []
    if method not in (None, *METHODS):
        return (None,)
    if quantization.get("weight_block_size"):
        blocks = [quantization["weight_block_size"]]
    elif quantization.get("block_size_out"):
        blocks = [(quantization["block_size_out"], quantization["block_size_in"])]
    elif method == "mxfp8":
        blocks = [MX]
    elif method == "quark":
        groups = [
            quantization.get("global_quant_config") or {},
            *(quantization.get("layer_quant_config") or {}).values(),
            *(quantization.get("layer_type_quant_config") or {}).values(),
        ]
        blocks = [_quark_block(group["weight"]) for group in groups if group.get("weight")]
    elif quantization.get("quant_algo"):
        per_layer = (quantization.get("quantized_layers") or {"*": quantization}).values()
        blocks = [_modelopt_block(layer) for layer in per_layer]
    elif named_groups := quantization.get("config_groups"):
        blocks = [_group_block(group) for group in named_groups.values()]
    distinct = tuple(dict.fromkeys(map(_checked, blocks)))
    if len(distinct) > limits.BLOCKS:
        raise ValueError(f"it has {len(distinct)} different blocks; the limit is {limits.BLOCKS}")
    return distinct or (None,)


def _checked(block: Any) -> Block | None:
    if block is None:
        return None
    if len(sizes := checked_block(block)) != 2:
        raise ValueError(f"a weight's block has two sizes; got {block}")
    return sizes


def _modelopt_block(layer: Json) -> Any:
    """The other algorithms have a scale a tensor, an expert or a channel, as its shape shows."""
    size = layer.get("group_size")
    match layer["quant_algo"].upper():
        case "FP8_PB_WO" if size:
            return (size, size)
        case "MXFP8":
            return (1, size) if size else MX
    return None


def _group_block(group: Any) -> Any:
    """One of compressed-tensors' `config_groups`. A list stands for a preset's targets."""
    weights = {} if isinstance(group, list) else group.get("weights") or {}
    match weights.get("strategy"):
        case None | "group" | "tensor_group" if size := weights.get("group_size"):
            return PER_ROW if size == -1 else (1, size)
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_ROW
        case "group" | "tensor_group":
            raise KeyError("group_size")
        case "block":
            sizes = weights["block_structure"]
            return tuple(map(int, sizes.split("x"))) if isinstance(sizes, str) else sizes
    return None


def _quark_block(weight: Any) -> Any:
    """Quark gives a list for a weight that is quantized in several stages."""
    match None if isinstance(weight, list) else weight.get("qscheme"):
        case "per_tensor":
            return PER_TENSOR
        case "per_channel":
            return PER_COLUMN if weight.get("ch_axis") in (1, -1) else PER_ROW
        case "per_group":
            size = weight["group_size"]
            return (size, 1) if weight.get("ch_axis") == 0 else (1, size)
        case "per_block":
            return weight.get("block_size")
    return None
