"""The operators that give a wide array."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

_ARRAY_LIKE = (jax.Array, np.ndarray, np.generic, int, float, complex)


def _unary(function: Callable[[Any], Any]) -> Callable[["WideArithmetic"], Array]:
    return lambda self: function(self.dequantize())


def _binary(function: Callable[[Any, Any], Any]) -> Callable[["WideArithmetic", Any], Array]:
    def method(self: "WideArithmetic", other: Any) -> Array:
        if isinstance(other, WideArithmetic):
            return function(self.dequantize(), other.dequantize())
        if isinstance(other, np.ndarray | np.generic):
            # On the left, NumPy would take the step itself, and by its own rules.
            other = jax.numpy.asarray(other)
        if not isinstance(other, _ARRAY_LIKE):
            return NotImplemented
        return function(self.dequantize(), other)

    return method


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[["WideArithmetic", Any], Array]:
    return _binary(lambda a, b: function(b, a))


class WideArithmetic:
    """Each operator is the same one on `self.dequantize()`."""

    __slots__ = ()
    # NumPy's operators then defer to ours.
    __array_ufunc__ = None

    def dequantize(self) -> Array:
        raise NotImplementedError

    __neg__, __pos__, __abs__ = _unary(operator.neg), _unary(operator.pos), _unary(operator.abs)
    __add__, __radd__ = _binary(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _binary(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod), _reflected(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow), _reflected(operator.pow)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)

    # Between two of these, == is identity, so that they can be keys and members of lists.

    def __eq__(self, other: object) -> Any:
        return self.dequantize() == other if isinstance(other, _ARRAY_LIKE) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return self.dequantize() != other if isinstance(other, _ARRAY_LIKE) else NotImplemented

    __hash__ = object.__hash__
