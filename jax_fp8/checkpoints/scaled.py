"""An `Fp8Array` that is still on disk."""

from dataclasses import dataclass

import numpy as np

from jax_fp8.blocks import Block
from jax_fp8.checkpoints.container import Tensor


@dataclass(frozen=True)
class Scaled:
    """The arguments of `from_stored`. The scale has the data's rank."""

    data: Tensor
    scale: Tensor
    block: Block | None
    order: tuple[int, ...]
    dtype: np.dtype
    is_cache: bool = False

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes
