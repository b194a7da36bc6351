"""A quantized weight on the host, while calibration rounds its matrices again."""

import jax
import numpy as np

from jax_fp8._src.array.fp8_array import Fp8Array
from jax_fp8._src.core.blocks import inverse, permuted
from jax_fp8._src.core.formats import BYTE, F32
from jax_fp8._src.quantizing import on_host
from jax_fp8._src.quantizing.rounding import Rounder
from jax_fp8._src.quantizing.statistics import Gram
from jax_fp8._src.quantizing.weights import Weight, placed_like

# FP8's values repeat with each doubling, so these scales lose no precision and round differently.
# A head's error comes from a few huge inputs, and the best of eight tries halves it. In a
# layer the error is spread over many inputs, and every try costs about the same.
_HEAD_FACTORS = tuple(np.float32(2 ** (i / 8)) for i in range(8))
_UNCHANGED = (np.float32(1),)


class Draft:
    """Its arrays have the stacks' axes first, then the columns', then the rows'."""

    def __init__(self, weight: Weight, nearest: Fp8Array) -> None:
        self._weight, self._nearest, self._is_changed = weight, nearest, False
        self._order = (*weight.stacks, *weight.kept, *weight.contracting)
        self._codes, self._scales = (
            leaf.transpose(self._order).copy() for leaf in on_host.codes_and_scales(nearest)
        )
        self._block = permuted(nearest.block or (), self._order)[len(weight.stacks) :]
        has_own_scales = set(self._block[: len(weight.kept)]) == {1} and self._scales.dtype == F32
        self._factors = _HEAD_FACTORS if weight.is_head and has_own_scales else _UNCHANGED

    def improve(self, entry: int, gram: Gram) -> None:
        """Rounds the columns of one entry that met these inputs."""
        depth, stacks = len(gram.sums), self._codes.shape[: len(self._weight.stacks)]
        index = np.unravel_index(entry, stacks) if stacks else ()
        wide = np.asarray(self._weight.value).transpose(self._order)[index]
        if self._nearest.offset is not None:
            offset = np.asarray(self._nearest.offset).transpose(self._order)[index]
            wide = wide.astype(F32) - offset
        scales = np.broadcast_to(
            on_host.spread(self._scales[index], self._block, wide.shape), wide.shape
        )
        wide, scales = wide.reshape(-1, depth), scales.reshape(-1, depth)
        # A column with a NaN or an infinity has a NaN for a scale, and stays as it is.
        columns = gram.columns[np.isfinite(scales.max(axis=1))[gram.columns]]
        codes, factors = Rounder(gram, self._codes.dtype).round(
            wide, scales, columns, self._factors
        )
        self._codes[index].reshape(-1, depth)[columns] = codes
        if self._factors is not _UNCHANGED:
            self._scales[index].reshape(len(wide), -1)[columns] *= factors[:, None]
        self._is_changed = True

    def result(self) -> Fp8Array:
        if not self._is_changed:
            return self._nearest
        leaves, tree = jax.tree.flatten(self._nearest)
        arrays = [x.transpose(inverse(self._order)) for x in (self._codes.view(BYTE), self._scales)]
        return jax.tree.unflatten(tree, [*map(placed_like, arrays, leaves), *leaves[2:]])
