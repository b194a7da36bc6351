"""How the tensors of another tool's checkpoint become arrays."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jax_fp8._src.checkpoints import four_bit, layouts, patterns, shards
from jax_fp8._src.checkpoints.config import METHODS, TRANSFORMS, Config, read_config
from jax_fp8._src.checkpoints.container import Header, Tensor, read_header
from jax_fp8._src.checkpoints.entries import Entry, Scaled
from jax_fp8._src.checkpoints.layouts import Layout, UnevenBlock
from jax_fp8._src.checkpoints.metadata import Metadata, holds_codes
from jax_fp8._src.checkpoints.pairing import Group, grouped, scale_names
from jax_fp8._src.checkpoints.refusals import LayoutError, Refused, Remedy, unknown_metadata
from jax_fp8._src.checkpoints.scale_shapes import fit_scale
from jax_fp8._src.core import formats


@dataclass(frozen=True)
class Overrides:
    """What the user states in place of the file."""

    blocks: Mapping[str, UnevenBlock]
    scale_order: Mapping[str, str]
    ignore_metadata: Collection[str]


def plan(
    headers: Sequence[Header], folder: Path, overrides: Overrides
) -> dict[str, Entry | Refused]:
    ignored = overrides.ignore_metadata
    metadata = Metadata(headers, read_config(folder, ignored), ignored)
    fp4 = {n for n, t in metadata.tensors.items() if four_bit.is_fp4(t, metadata.configs[t.file])}
    groups = grouped(metadata.tensors, fp4)
    scaled = {name for name, group in groups.items() if group.scale is not None}
    blocks = patterns.assigned(overrides.blocks, scaled, "blocks")
    orders = patterns.assigned(overrides.scale_order, scaled, "scale_order")
    bare = [
        group.stored[0]
        for group in groups.values()
        if len(group.stored) == 1 and formats.is_fp8(group.stored[0].dtype)
    ]
    parted = dict(_scales_elsewhere(bare, sorted(metadata.configs), folder)) if bare else {}
    has_codes = any(map(holds_codes, metadata.tensors.values()))

    entries: dict[str, Entry | Refused] = {}
    for name, group in groups.items():
        first = group.stored[0]
        config = metadata.configs[first.file]
        try:
            # A method that made no codes has changed the wide tensors.
            if holds_codes(first) or not has_codes:
                _check_method(first, config)
                _check_rotations(first, config)
            if fault := group.fault or parted.get(name):
                raise LayoutError(fault)
            stated = metadata.layout(name)
            layout = replace(
                stated,
                block=blocks.get(name, stated.block),
                scale_order=orders.get(name, stated.scale_order),
            )
            entries[name] = _entry(name, group, config, layout, name in fp4)
        except LayoutError as error:
            entries[name] = Refused(group.stored, str(error), error.remedies)
    return entries


def _entry(name: str, group: Group, config: Config, layout: Layout, is_fp4: bool) -> Entry:
    stored = group.stored[0]
    if group.scale is None:
        _check_needs_no_scale(name, stored, config, layout, is_fp4)
        return stored
    dtype = layout.dtype or config.dtype or formats.BF16
    if is_fp4:
        return four_bit.entry(group, layout, dtype)
    weight = layouts.unpadded(stored, layout.shape)
    scale, block = fit_scale(name, weight, group.scale, config, layout)
    order = tuple(range(len(weight.shape)))
    return Scaled(group.stored, weight, scale, block, order, dtype)


def _check_needs_no_scale(
    name: str, tensor: Tensor, config: Config, layout: Layout, is_fp4: bool
) -> None:
    if layout.is_scaled and holds_codes(tensor):
        raise LayoutError(f"{tensor} is recorded as scaled, but has no scale")
    if is_fp4:
        raise LayoutError(f"{tensor} is in FP4, but has no scale")
    if formats.is_fp8(tensor.dtype) and len(tensor.shape) >= 2 and config.scales(name):
        raise LayoutError(f"{tensor} has no scale, but {config.file} says that the weights do")


def _check_method(tensor: Tensor, config: Config) -> None:
    if config.method not in (None, *METHODS):
        raise unknown_metadata(
            f"cannot load {tensor}: {config.file} gives the unknown quantization method "
            f"{config.method!r}. The known ones are {', '.join(METHODS)}",
            "quant_method",
        )


def _check_rotations(tensor: Tensor, config: Config) -> None:
    if config.rotated:
        raise LayoutError(
            f"cannot load {tensor}: by the {TRANSFORMS} in {config.file}, the weights are rotated, "
            f"and a model must rotate its activations too, at {', '.join(config.rotated)}",
            Remedy("your model does so", "ignore_metadata", repr([TRANSFORMS])),
        )


def _scales_elsewhere(
    bare: list[Tensor], loaded: list[Path], folder: Path
) -> Iterator[tuple[str, str]]:
    """Part of a checkpoint can hold a weight without its scale. Yields the surest cause last."""
    weights_of = defaultdict(list)  # The shards of a table share their scale.
    for weight in bare:
        for scale in scale_names(weight.name):
            weights_of[scale].append(weight)
    for index in shards.files_in(folder, shards.ANY_INDEX):
        shard_of = shards.read_index(index)
        for scale, shard in shard_of.items():
            for weight in weights_of.get(scale, ()):
                if shard_of.get(weight.name) == weight.file.name:
                    yield weight.name, f"the scale of {weight} is in {shard}; load {index}"
    missing = (name for name in shards.missing_shards(loaded) if not (folder / name).exists())
    if absent := next(missing, None):
        for weight in bare:
            yield weight.name, f"{weight} has no scale, which may be in the missing shard {absent}"
    for file in set(shards.files_in(folder, shards.ANY_FILE)) - set(loaded):
        names: Mapping[str, Tensor] = {}
        with contextlib.suppress(OSError, ValueError):  # A broken neighbour is not this load's.
            names = read_header(file).tensors
        for weight in (each for scale in names for each in weights_of.get(scale, ())):
            # A file that has the weight too is another model.
            if weight.name not in names:
                cause = f"the scale of {weight} is in {file}"
                yield weight.name, f"{cause}; load an index or a folder that has both"
