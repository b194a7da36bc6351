"""What `load` plans from the headers: arrays that are still on disk."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jax_fp8._src.checkpoints.container import Tensor
from jax_fp8._src.core.blocks import Block, Shape, inverse, permuted


@dataclass(frozen=True)
class Derived:
    """An array that the file holds in another form: reordered, padded, or in fewer bits."""

    source: "Readable"
    shape: Shape
    dtype: np.dtype
    derive: Callable[[np.ndarray], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return str(self.source)

    def read(self) -> np.ndarray:
        return np.ascontiguousarray(self.derive(self.source.read()))


Readable = Tensor | Derived


@dataclass(frozen=True)
class Scaled:
    """An `Fp8Array` with its axis `order[i]` at axis i. The scale fits the data, at its rank."""

    stored: tuple[Tensor, ...]  # As the file has them.
    data: Readable
    scale: Readable
    block: Block | None
    order: tuple[int, ...]
    dtype: np.dtype
    is_cache: bool = False
    offset: Tensor | None = None

    @property
    def leaves(self) -> list[Readable]:
        return [self.data, self.scale, *([] if self.offset is None else [self.offset])]

    @property
    def shape(self) -> Shape:
        return permuted(self.data.shape, inverse(self.order))

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)


@dataclass(frozen=True)
class Value:
    """A number or a string of a saved tree."""

    value: bool | int | float | str
    nbytes = 0


Entry = Tensor | Scaled | Value
