"""Which tensors make up each array, going by the exporters' names."""

import bisect
import itertools
import math
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from jax_fp8._src.checkpoints.container import Tensor
from jax_fp8._src.core import formats

# These scale activations or the KV cache, and load under their own names.
ACTIVATION_SCALE = re.compile(
    r"(^|[._])((input|input_global|output|activation|pre_quant|k|v|q|kv|prob)_scale(_inv|_ub)?"
    r"|qscale_act|scale_input)$"
)
# Other names can be parameters: `norm.scale`, `layer_scale`.
ALWAYS_A_SCALE = re.compile(r"(weight_scale|_scale_inv|(^|\.)q?scale_weight)$")
# Second-level scales, reordered groups and offsets, which `data * scale` cannot express.
_EXTRA_PART = re.compile(r"(.*)_(scale_2|global_scale|g_idx|zero_point)")
# The parts of GPTQ's, AWQ's and bitsandbytes' integer weights.
_INTEGER_PART = re.compile(r"\.(qzeros|g_idx|SCB|weight\.(nested_)?(absmax|quant_\w+(\.\w+)?))$")
# Beside a scaled weight, whose module's name they share.
_OFFSET = re.compile(r"(weight_)?(zero_points?|zeros|offsets?)")
_TABLE_SHARD = re.compile(r"(.*)\.shard_(\d{1,9})\.weight")
# No exporter adds more words than this to a weight's name.
_MOST_SUFFIXES = 16


@dataclass(frozen=True)
class Group:
    """A tensor, and those that say how to read it."""

    stored: tuple[Tensor, ...]
    scale: Tensor | None
    # Why they are not data times scale.
    fault: str | None
    # NVFP4's scale of its scales.
    second_scale: Tensor | None


def scale_names(weight: str) -> Iterator[str]:
    """Every name under which an exporter writes this weight's scale."""
    yield from (weight + suffix for suffix in ("_scale_inv", "_scale", "_weight_scale"))
    if weight.rpartition(".")[2] == "weight":
        module = weight.removesuffix("weight")
        yield from (module + leaf for leaf in ("scale", "qscale_weight", "scale_weight"))
    if shard := _TABLE_SHARD.fullmatch(weight):
        yield from (f"{shard[1]}.{leaf}" for leaf in ("weight_scale", "weight_scale_inv"))


def grouped(tensors: Mapping[str, Tensor], fp4: Collection[str]) -> dict[str, Group]:
    """Every tensor is in a group, and no scale is in a sound group but its weight's.

    `fp4` names the tensors whose bytes are pairs of FP4 codes.
    """
    members: dict[str, list[str]] = defaultdict(list)
    scale_of: dict[str, Tensor] = {}
    second_scale_of: dict[str, Tensor] = {}
    faults: dict[str, str] = {}
    tables = _Tables(tensors)
    for name, weight in tensors.items():
        if weight.packed_type is not None and name not in fp4:
            faults[name] = (
                f"{weight.name!r} in {weight.file} has dtype {weight.packed_type}, "
                "which jax_fp8 does not read"
            )
        if not (found := [each for each in scale_names(name) if each in tensors]):
            continue
        if not (formats.is_fp8(weight.dtype) or weight.dtype.kind in "iu"):
            # Some converters give every layer a scale, which is 1 where they left it wide.
            if ones := [n for n in found if ALWAYS_A_SCALE.search(n) and _is_all(1, tensors[n])]:
                members[name] = ones
            continue
        members[name], scale = list(found), tensors[found[0]]
        if not (formats.is_fp8(weight.dtype) or name in fp4):
            faults[name] = (
                f"the scale {scale} belongs to {weight}, which is not FP8, and no config says "
                "that it is FP4"
            )
        elif len(found) > 1:
            faults[name] = f"{weight} has two scales: {scale} and {tensors[found[1]]}"
        elif (own := tables.own_part(name, found[0])) is None:
            faults[name] = (
                f"the scale {scale} serves several shards such as {weight}, but it is neither "
                "one value nor one for each of their rows"
            )
        else:
            scale_of[name] = own
            seconds = (f"{found[0]}_2", f"{name}_global_scale") if name in fp4 else ()
            if second := next((each for each in seconds if each in tensors), None):
                members[name].append(second)
                second_scale_of[name] = tensors[second]

    scales = {each for found in members.values() for each in found}
    strays = dict(_strays(tensors, scales, scaled=set(members)))
    owners = tensors.keys() - scales - strays.keys()
    for name, (fault, owner) in strays.items():
        owner = owner if owner in owners else _nearest_weight(name, owners)
        faults.setdefault(owner or name, fault)
        if owner is not None:
            members[owner].append(name)

    def stored(name: str) -> tuple[Tensor, ...]:
        return (tensors[name], *(t for each in members.get(name, ()) for t in stored(each)))

    taken = {each for found in members.values() for each in found}
    return {
        name: Group(stored(name), scale_of.get(name), faults.get(name), second_scale_of.get(name))
        for name in tensors
        if name not in taken
    }


class _Tables:
    """Tables that are stored as `t.shard_0.weight` and so on, under one scale."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._edges: dict[str, list[int]] = {}

    def own_part(self, weight: str, scale_name: str) -> Tensor | None:
        """The scale, or of a table's, the part for this shard. None if that is not settled."""
        scale, shard = self._tensors[scale_name], _TABLE_SHARD.fullmatch(weight)
        if shard is None or scale_name.startswith(weight.removesuffix("weight")):
            return scale
        if math.prod(scale.shape) == 1:
            return replace(scale, shape=())
        table, number = shard[1], int(shard[2])
        if table not in self._edges:
            self._edges[table] = list(itertools.accumulate(self._rows(table), initial=0))
        edges = self._edges[table]
        if number + 1 >= len(edges) or scale.shape[0] != edges[-1]:
            return None
        start = scale.offset + edges[number] * math.prod(scale.shape[1:]) * scale.dtype.itemsize
        rows = edges[number + 1] - edges[number]
        return replace(scale, offset=start, shape=(rows, *scale.shape[1:]))

    def _rows(self, table: str) -> Iterator[int]:
        for number in itertools.count():
            shard = self._tensors.get(f"{table}.shard_{number}.weight")
            if shard is None or not shard.shape:
                return
            yield shard.shape[0]


def _strays(
    tensors: Mapping[str, Tensor], scales: set[str], scaled: set[str]
) -> Iterator[tuple[str, tuple[str, str | None]]]:
    """Each unpaired part of a quantization, with its fault and its weight, if that is known."""
    paired_leaves = {name.rpartition(".")[2] for name in scales}
    weights = {name for name, tensor in tensors.items() if formats.is_fp8(tensor.dtype)} - scales
    bare = weights - scaled
    matrices = defaultdict(list)
    for name in sorted(name for name in bare if len(tensors[name].shape) >= 2):
        matrices[name.rpartition(".")[0]].append(name)
    for name, tensor in tensors.items():
        if name in scales or name in scaled or ACTIVATION_SCALE.search(name):
            continue
        if _is_unsupported(name, tensor, weights, scaled):
            yield name, (f"{tensor} belongs to a quantization that is not data times scale", None)
        elif _is_weight_scale(name, tensor, paired_leaves):
            yield name, (f"the scale {tensor} pairs with no FP8 weight", None)
        elif owner := _bare_owner(name, bare, matrices):
            fault = (
                f"{tensor} looks like the scale of {owner!r}, under a name that no known "
                "exporter uses"
            )
            yield name, (fault, owner)
        elif _is_unknown_record(name, tensor):
            yield name, (f"{tensor} looks like quantization metadata of an unknown kind", None)


def _is_unsupported(name: str, tensor: Tensor, weights: set[str], scaled: set[str]) -> bool:
    module, dot, leaf = name.rpartition(".")
    if _INTEGER_PART.search(name):
        return True
    if f"{module}{dot}weight" in scaled:
        if ("weight" in leaf and "scal" in leaf) or leaf == "scale_2":
            return True
        if _OFFSET.fullmatch(leaf):
            return not _is_all(0, tensor)
    part = _EXTRA_PART.fullmatch(name)
    if not part or not (part[1].endswith("weight") or part[1] in weights):
        return False
    return part[2] != "zero_point" or not _is_all(0, tensor)


def _is_all(value: int, tensor: Tensor) -> bool:
    return bool((tensor.read() == value).all())


def _is_weight_scale(name: str, tensor: Tensor, paired_leaves: set[str]) -> bool:
    leaf = name.rpartition(".")[2]
    if ALWAYS_A_SCALE.search(name):
        return True
    if leaf.endswith(("scale", "scales")) and tensor.dtype in (formats.E8M0, np.uint8):
        return True
    # A parameter called `scale` is a vector. `scales` is GPTQ's, AWQ's and MLX's name.
    return len(tensor.shape) >= 2 and (leaf in paired_leaves or leaf == "scales")


def _is_unknown_record(name: str, tensor: Tensor) -> bool:
    """Exporters store text as a vector of bytes. ComfyUI's is read with the other metadata."""
    leaf = name.rpartition(".")[2]
    is_text = tensor.dtype in (np.uint8, np.int8) and len(tensor.shape) == 1
    return is_text and "quant" in leaf.lower() and leaf != "comfy_quant"


def _prefixes(name: str) -> list[str]:
    ends = deque((match.start() for match in re.finditer(r"[._]", name)), _MOST_SUFFIXES)
    return [name[:end] for end in ends]


def _bare_owner(name: str, bare: set[str], matrices: Mapping[str, list[str]]) -> str | None:
    """The unscaled FP8 tensor that `name` seems to scale. `matrices` are sorted, by module."""
    module, dot, leaf = name.rpartition(".")
    if name in bare or "scale" not in leaf.lower():
        return None
    # `scale` may be any neighbour's, `w13_scale` is `w13_weight`'s, and `logit_scale` is nobody's.
    stem = module + dot + leaf[: leaf.lower().index("scale")].lstrip("_")
    ordered = matrices.get(module, [])
    first = bisect.bisect_left(ordered, stem)
    neighbours = [each for each in ordered[first : first + 1] if each.startswith(stem)]
    owners = [f"{module}{dot}weight", *_prefixes(name), *neighbours]
    return next((owner for owner in owners if owner in bare), None)


def _nearest_weight(name: str, names: Collection[str]) -> str | None:
    """The weight that must not load without this tensor, under any exporter's name for it."""
    module, dot, _ = name.rpartition(".")
    suffixes = "", "_packed", "_blocks", "_qdata"
    candidates = itertools.chain(
        (prefix + suffix for prefix in reversed(_prefixes(name)) for suffix in suffixes),
        (module + dot + leaf for leaf in ("weight", "qweight")),
    )
    return next((each for each in candidates if each in names), None)
