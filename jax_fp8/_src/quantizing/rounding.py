"""Rounds a weight's columns so that their products with the calibration inputs change least.

With G the inputs' Gram matrix, a column's rounding errors e cost e^T G e. If G = L L^T, that is the
sum over i of (L^T e)_i^2, whose term i involves only the errors from i on. So the elements are
rounded from last to first, each making up for those already rounded. This is the method of GPTQ
(Frantar et al., 2022), in the form that needs no inverse.
"""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jax_fp8._src.quantizing.statistics import Gram

# Added to G's diagonal, in units of its median, so that inputs unlike the samples still count.
# The second part is for as many samples as rows. It grows with fewer, towards plain rounding.
_DAMPING, _DAMPING_FOR_FEW_SAMPLES = 0.05, 0.5
# Of each diagonal element: more than summing in f32 can take from G's eigenvalues.
_ROUNDOFF = 1e-3
# How many times what chance gives the inputs' squared correlations must be, to count.
_CHANCE = 1.25
# The rows whose corrections are one matrix product, and the columns that stay in cache for them.
_PANEL, _COLUMNS = 64, 4096


def _is_correlated(sums: np.ndarray, samples: int) -> bool:
    """Beyond chance. Making up for errors along chance correlations harms every other input."""
    energy = np.diagonal(sums)
    inverse, live = 1 / np.where(energy > 0, energy, np.inf), np.count_nonzero(energy)
    squared_correlations = inverse @ np.square(sums) @ inverse - live
    # Between unrelated inputs each has a mean of 1 / samples.
    return squared_correlations * samples > _CHANCE * live * (live - 1)


class Rounder:
    def __init__(self, gram: Gram, dtype: np.dtype) -> None:
        self._format = ml_dtypes.finfo(dtype)
        energy = np.diagonal(gram.sums).astype(np.float64)
        # The largest inputs come last, so that all of the others can make up for them.
        self._order = np.argsort(energy, kind="stable")
        damping = _DAMPING + _DAMPING_FOR_FEW_SAMPLES * len(energy) / gram.samples
        damped = gram.sums[np.ix_(self._order, self._order)].astype(np.float64)
        if not _is_correlated(damped, gram.samples):
            damped[:] = 0
        diagonal = energy[self._order] * (1 + _ROUNDOFF) + damping * np.median(energy[energy > 0])
        np.fill_diagonal(damped, diagonal)
        lower = np.linalg.cholesky(damped)
        pivots = np.diagonal(lower).copy()
        self._weights = np.square(pivots)
        lower /= pivots
        self._feedback = lower.T.astype(np.float32, order="C")

    def round(
        self, wide: np.ndarray, scales: np.ndarray, columns: np.ndarray, factors: Sequence[Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Some columns' codes, and which of the factors on its scales suited each best.

        The arrays are (columns, rows).
        """
        codes = np.empty((len(columns), wide.shape[1]), self._format.dtype)
        chosen = np.empty(len(columns), np.float32)
        for start in range(0, len(columns), _COLUMNS):
            part = slice(start, start + _COLUMNS)
            w, s = (self._by_rows(x[columns[part]]) for x in (wide, scales))
            tries, costs = zip(*(self._round(w, s * factor) for factor in factors), strict=True)
            best = np.argmin(costs, axis=0)
            codes[part].T[self._order] = np.choose(best, tries).astype(codes.dtype)
            chosen[part] = np.take(factors, best)
        return codes, chosen

    def _by_rows(self, columns: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(columns.T[self._order], np.float32)

    def _round(self, wide: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For arrays of (rows, columns): the codes' values, and each column's cost."""
        values, errors, terms = np.empty_like(wide), np.empty_like(wide), np.empty_like(wide)
        for stop in range(len(wide), 0, -_PANEL):
            start = max(stop - _PANEL, 0)
            targets = wide[start:stop] + self._feedback[start:stop, stop:] @ errors[stop:]
            for i in reversed(range(start, stop)):
                target = targets[i - start] + self._feedback[i, i + 1 : stop] @ errors[i + 1 : stop]
                values[i] = self._nearest(target / scales[i])
                rounded = values[i] * scales[i]
                errors[i], terms[i] = wide[i] - rounded, target - rounded
        return values, self._weights @ np.square(terms, dtype=np.float64)

    def _nearest(self, x: np.ndarray) -> np.ndarray:
        """Several times as fast as a cast to FP8 and back."""
        largest, smallest_normal = np.float32(self._format.max), np.float32(self._format.tiny)
        x = np.minimum(np.maximum(x, -largest), largest)
        binade = np.maximum((x.view(np.uint32) & 0x7F800000).view(np.float32), smallest_normal)
        # An f32 of this size has the spacing that the format has in that binade.
        shift = binade * np.float32(1.5 * 2 ** (23 - self._format.nmant))
        return (x + shift) - shift
