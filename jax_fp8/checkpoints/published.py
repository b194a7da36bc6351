"""How the tensors of another tool's checkpoint become arrays."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jax_fp8 import formats
from jax_fp8.checkpoints import layouts, patterns, shards
from jax_fp8.checkpoints.config import METHODS, TRANSFORMS, Config, read_config
from jax_fp8.checkpoints.container import Header, Tensor, read_header
from jax_fp8.checkpoints.entries import Entry, Scaled
from jax_fp8.checkpoints.layouts import Layout, UnevenBlock
from jax_fp8.checkpoints.metadata import Metadata, holds_codes
from jax_fp8.checkpoints.pairing import Group, grouped, scale_names
from jax_fp8.checkpoints.refusals import LayoutError, Refused, Remedy, unknown_metadata
from jax_fp8.checkpoints.scale_shapes import fit_scale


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
    groups = grouped(metadata.tensors)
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
            entries[name] = _entry(name, group, config, layout)
        except LayoutError as error:
            entries[name] = Refused(group.stored, str(error), error.remedies)
    return entries


def _entry(name: str, group: Group, config: Config, layout: Layout) -> Entry:
    stored = group.stored[0]
    if group.scale is None:
        if layout.block is not None and holds_codes(stored):
            raise LayoutError(f"{stored} is recorded as scaled in blocks, but has no scale")
        return stored
    weight = layouts.unpadded(stored, layout.shape)
    scale, block = fit_scale(name, weight, group.scale, config, layout)
    order = tuple(range(len(weight.shape)))
    dtype = layout.dtype or config.dtype or formats.BF16
    return Scaled(group.stored, weight, scale, block, order, dtype)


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
    for index in shards.files_in(folder, shards.ANY_INDEX):
        shard_of = shards.read_index(index)
        for weight in (each for each in bare if shard_of.get(each.name) == each.file.name):
            if scale := next((n for n in scale_names(weight.name) if n in shard_of), None):
                yield weight.name, f"the scale of {weight} is in {shard_of[scale]}; load {index}"
    missing = (name for name in shards.missing_shards(loaded) if not (folder / name).exists())
    if shard := next(missing, None):
        for weight in bare:
            yield weight.name, f"{weight} has no scale, which may be in the missing shard {shard}"
    for file in set(shards.files_in(folder, shards.ANY_FILE)) - set(loaded):
        names: Mapping[str, Tensor] = {}
        with contextlib.suppress(OSError, ValueError):  # A broken neighbour is not this load's.
            names = read_header(file).tensors
        for weight in bare:
            # A file that has the weight too is another model.
            if weight.name not in names and any(n in names for n in scale_names(weight.name)):
                cause = f"the scale of {weight} is in {file}"
                yield weight.name, f"{cause}; load an index or a folder that has both"
