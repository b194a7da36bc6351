"""`load`: plan from the headers alone, so that errors come early, and then read."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import jax
from jax.typing import DTypeLike

from jax_fp8._src.checkpoints import placement, planning, saved_format, trees
from jax_fp8._src.checkpoints.entries import Entry, Scaled, Value
from jax_fp8._src.checkpoints.extras import require
from jax_fp8._src.checkpoints.hub import local_path
from jax_fp8._src.checkpoints.patterns import Names
from jax_fp8._src.checkpoints.shards import read_headers
from jax_fp8._src.core import formats

Transform = Callable[[str, Any], Any]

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
    transform: Transform | None = None,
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

    `transform(name, array)` replaces each array once it is read and placed, and before the next is
    read. So a model that fits only in FP8 can be quantized on the way in.
    """
    wide = None if dtype is None else formats.checked(dtype, formats.WIDE, "dtype")
    if not (transform is None or callable(transform)):
        raise TypeError(f"transform must be a function of a name and an array; got {transform!r}")
    overrides = planning.checked_overrides(blocks, scale_order, ignore_metadata)
    selection = planning.Selection(include, exclude, raw)
    source = local_path(path)
    folder = source if source.is_dir() else source.parent
    with ExitStack() as open_files:
        headers = read_headers(source, open_files)
        entries = planning.plan(headers, folder, selection, overrides)
        if wide is not None:
            scaled = {name: entry for name, entry in entries.items() if isinstance(entry, Scaled)}
            entries |= {name: replace(entry, dtype=wide) for name, entry in scaled.items()}

        def assembled(leaves: Mapping[str, Any]) -> Any:
            if like is not None and like is not dict:
                return trees.filled(like, leaves)
            if like is None and not raw and saved_format.holds_tree(headers[0]):
                return trees.rebuilt(saved_format.description(headers[0]), leaves)
            return leaves

        # A structure that does not fit fails before anything is read. A transform may reshape.
        assembled(entries if transform is None else dict.fromkeys(entries))
        return assembled(_read(entries, placement.plan(shardings, entries), transform))


def _read(
    entries: Mapping[str, Entry], placements: Mapping[str, Any], transform: Transform | None
) -> dict[str, Any]:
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
            if transform is not None and not isinstance(entry, Value):
                arrays[name] = _transformed(transform, name, arrays[name])
            progress.update(entry.nbytes)
    return arrays


def _transformed(transform: Transform, name: str, array: Any) -> Any:
    try:
        # Without the wait, reading would run ahead and pile up the arrays to be replaced.
        result = jax.block_until_ready(transform(name, array))
    except Exception as error:
        error.add_note(f"load's transform was given {name!r}")
        raise
    if result is None:
        raise TypeError(f"transform returned None for {name!r}; leave arrays out with exclude=")
    return result
