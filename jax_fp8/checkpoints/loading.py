"""`load`: plan from the headers alone, so that errors come early, and then read."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax.typing import DTypeLike

from jax_fp8 import formats
from jax_fp8.checkpoints import placement, planning, saved_format, trees
from jax_fp8.checkpoints.entries import Entry, Scaled
from jax_fp8.checkpoints.extras import require
from jax_fp8.checkpoints.hub import local_path
from jax_fp8.checkpoints.patterns import Names
from jax_fp8.checkpoints.shards import read_headers

_SECONDS_BEFORE_PROGRESS_BAR = 2.0


def load(
    path: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
    *,
    include: Names | None = None,
    exclude: Names | None = None,
    raw: Names | bool = False,
    blocks: Mapping[str, Sequence[int | Sequence[int] | None]] | None = None,
    scale_order: Mapping[str, str] | None = None,
    ignore_metadata: str | Iterable[str] = (),
    shardings: Any = None,
    like: Any = None,
) -> Any:
    """Reads a safetensors file, an index, a folder or a Hugging Face name.

    The result is a flat dict, or the tree that `save` was given, or has the structure of `like`.
    An FP8 weight and its scale become one `Fp8Array` under the weight's name. It stands for
    `dtype`, else the dtype that the file or the config gives, else bf16. Every other tensor keeps
    its name and its dtype; 64-bit ones are NumPy arrays unless JAX has 64-bit types enabled.

    `include`, `exclude` and `raw` take a name or a shell pattern, several, or a function of a name.
    Raw arrays come as the tensors that the file holds; with `raw=True`, all do.

    `blocks` and `scale_order` map names or patterns to what the file does not settle: a block, and
    "row-major", "column-major" or "tiled". `ignore_metadata` names keys that do not matter.

    `shardings` is one sharding, the wide model's tree of them, a dict of patterns, or a function of
    a name and a shape. Each piece goes straight to its device.
    """
    wide = None if dtype is None else formats.checked(dtype, formats.WIDE, "dtype")
    overrides = planning.checked_overrides(blocks, scale_order, ignore_metadata)
    source = local_path(path)
    headers = read_headers(source)
    folder = source if source.is_dir() else source.parent
    entries = planning.plan(headers, folder, planning.Selection(include, exclude, raw), overrides)
    if wide is not None:
        entries |= {n: replace(e, dtype=wide) for n, e in entries.items() if isinstance(e, Scaled)}

    def assembled(leaves: Mapping[str, Any]) -> Any:
        if like is not None and like is not dict:
            return trees.filled(like, leaves)
        if like is None and not raw and saved_format.holds_tree(headers[0]):
            return trees.rebuilt(saved_format.description(headers[0]), leaves)
        return leaves

    assembled(entries)  # A structure that does not fit fails before anything is read.
    return assembled(_read(entries, placement.plan(shardings, entries)))


def _read(entries: Mapping[str, Entry], placements: Mapping[str, Any]) -> dict[str, Any]:
    arrays = {}
    with require("tqdm.auto").tqdm(
        desc="Loading",
        total=sum(entry.nbytes for entry in entries.values()),
        unit="B",
        unit_scale=True,
        delay=_SECONDS_BEFORE_PROGRESS_BAR,
    ) as progress:
        for name, entry in entries.items():
            arrays[name] = placement.read(entry, placements.get(name))
            progress.update(entry.nbytes)
    return arrays
