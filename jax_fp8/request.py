"""A call to an FFI target without its data, which is all that a planner needs."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jax_fp8.formats import short_name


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
