"""What calibration learns of a product's inputs: the sum of their outer products."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jax_fp8._src.core.blocks import permuted
from jax_fp8._src.quantizing.weights import Weight

# A sample is massive if its norm is so many times the median of at least so many samples.
_MASSIVE, _LEAST_SAMPLES = 4, 128


class Matrix(NamedTuple):
    """A weight, or one entry of a stack of them."""

    weight: Weight
    entry: int

    @property
    def depth(self) -> int:
        return math.prod(permuted(self.weight.shape, self.weight.contracting))

    @property
    def width(self) -> int:
        return math.prod(permuted(self.weight.shape, self.weight.kept))


@dataclass
class Gram:
    """Of the inputs that met some of a matrix's columns."""

    columns: np.ndarray
    sums: np.ndarray
    samples: int = 0
    # Samples wait here until there are enough to tell the massive ones from the ordinary.
    waiting: list[np.ndarray] = field(default_factory=list)

    def add(self, samples: np.ndarray) -> None:
        self.waiting.append(samples)
        if sum(map(len, self.waiting)) >= _LEAST_SAMPLES:
            self.finish()

    def finish(self) -> None:
        """A few tokens can be thousands of times the size of the rest, as a sequence's first is.

        Rounding would cancel their errors at any cost to the others. So they add only to the
        diagonal, which keeps the weights that they meet from taking up other errors.
        """
        if not self.waiting:
            return
        x, self.waiting = np.concatenate(self.waiting), []
        norms = np.linalg.norm(x, axis=1)
        limit = _MASSIVE * np.median(norms)
        is_massive = norms > limit
        ordinary, massive = x[~is_massive], x[is_massive] * (limit / norms[is_massive, None])
        self.sums += ordinary.T @ ordinary
        self.sums[np.diag_indices_from(self.sums)] += np.square(massive).sum(axis=0)
        self.samples += len(ordinary)


class Statistics:
    """Gathers them for some matrices. Devices may report at the same time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._grams: dict[Matrix, dict[bytes, Gram]] = {}
        self.met_non_finite: set[Weight] = set()

    def watch(self, matrices: Sequence[Matrix]) -> None:
        self._grams = {matrix: {} for matrix in matrices}

    def observe(self, weight: Weight, inputs: Any, rows: Any, columns: Any, sizes: Any) -> None:
        """See `observing.Observer`."""
        if not any(matrix.weight is weight for matrix in self._grams):
            return
        inputs, rows, columns = np.asarray(inputs), np.asarray(rows), np.asarray(columns)
        if sizes is not None:
            ends = np.cumsum(np.maximum(np.asarray(sizes), 0), dtype=np.int64)
            inputs = np.split(inputs[0], ends)[:-1]
        # With an expert picked for each token there are many batches, and few that differ.
        alike = defaultdict(list)
        for batch in range(len(rows)):
            alike[rows[batch].tobytes(), columns[batch].tobytes()].append(batch)
        with self._lock:
            for batches in alike.values():
                samples = [inputs[batch] for batch in batches]
                self._add(weight, samples, rows[batches[0]], columns[batches[0]])

    def _add(
        self, weight: Weight, samples: Sequence[np.ndarray], rows: np.ndarray, columns: np.ndarray
    ) -> None:
        entries, places = np.divmod(np.unique(columns[columns >= 0]), Matrix(weight, 0).width)
        matrices = [Matrix(weight, int(entry)) for entry in np.unique(entries)]
        matrices = [matrix for matrix in matrices if matrix in self._grams]
        if not matrices:
            return
        x = _by_row(np.concatenate(samples), rows, matrices[0].depth)
        # A sample whose square overflows would spoil the sums as surely as a NaN.
        with np.errstate(over="ignore"):
            is_finite = np.isfinite(np.einsum("sk,sk->s", x, x) * len(x))
        if not is_finite.all():
            self.met_non_finite.add(weight)
            x = x[is_finite]
        x = x[np.einsum("sk,sk->s", x, x) > 0]
        for matrix in matrices:
            met = places[entries == matrix.entry]
            grams = self._grams[matrix]
            if met.tobytes() not in grams:
                grams[met.tobytes()] = Gram(met, np.zeros((matrix.depth,) * 2, np.float32))
            if len(x):
                grams[met.tobytes()].add(x)

    def take(self, matrix: Matrix) -> Iterator[Gram]:
        """A Gram for each set of columns that met the same inputs, and no column in two."""
        grams = list(self._grams.pop(matrix).values())
        for gram in grams:
            gram.finish()
        grams = [gram for gram in grams if 0 < gram.sums.trace() < np.inf]
        if len(grams) <= 1:
            yield from grams
            return
        met = np.zeros((matrix.width, len(grams)), bool)
        for i, gram in enumerate(grams):
            met[gram.columns, i] = True
        patterns, pattern_of = np.unique(met, axis=0, return_inverse=True)
        for i, pattern in enumerate(patterns):
            if parts := [gram for gram, is_met in zip(grams, pattern, strict=True) if is_met]:
                sums = np.sum([part.sums for part in parts], axis=0)
                samples = sum(part.samples for part in parts)
                yield Gram(np.flatnonzero(pattern_of == i), sums, samples)


def _by_row(samples: np.ndarray, rows: np.ndarray, depth: int) -> np.ndarray:
    """What each of the weight's own rows is multiplied by."""
    if np.array_equal(rows, np.arange(depth)):
        return samples
    by_row = np.zeros((depth, len(samples)), np.float32)
    np.add.at(by_row, rows[rows >= 0], samples.T[rows >= 0])
    return by_row.T
