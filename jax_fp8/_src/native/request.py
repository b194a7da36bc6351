"""A call to an FFI target without its data, which is all that a planner needs."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jax_fp8 import _native
from jax_fp8._src.core.formats import short_name
from jax_fp8._src.native import cuda


class Request(NamedTuple):
    target: str
    operands: tuple[jax.ShapeDtypeStruct, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]
    attributes: dict[str, Any]

    def describe(self) -> tuple[Any, ...]:
        """The form that the native planners take."""
        operands, results = (
            [(short_name(each.dtype), each.shape) for each in arrays]
            for arrays in (self.operands, self.results)
        )
        attributes = {
            name: value.tolist() if isinstance(value, np.ndarray) else value
            for name, value in self.attributes.items()
        }
        return self.target, operands, results, attributes

    def fits(self) -> bool:
        return all(each.ndim <= _native.MAX_RANK for each in (*self.operands, *self.results))

    def kernel(self, platform: str | None) -> str | None:
        """The kernel that would run on `platform`, or None if it has none for this call."""
        if not self.fits():
            return None
        if platform == "cpu":
            return _native.cpu_kernel_for(self.describe())
        has_kernels = platform == "cuda" and self.target in cuda.TARGETS
        return cuda.kernel_for(self.describe()) if has_kernels else None

    def pinned(self) -> "Request":
        """For one that has a CUDA kernel: with its family, and a last result for its workspace.

        A compiled program then runs the same kernel whatever becomes of `JAX_FP8_CUDA`.
        """
        family, workspace_bytes = cuda.family_for(self.describe())
        workspace = [jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)] if workspace_bytes else []
        attributes = {**self.attributes, "family": family}
        return self._replace(results=(*self.results, *workspace), attributes=attributes)
