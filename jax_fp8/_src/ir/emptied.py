"""Finds the results that are `zeros_like` a cache, which keeps no link to its array."""

from typing import Any, NamedTuple

import jax

from jax_fp8._src.array.fp8_array import cache_form, is_fp8_array, to_operand
from jax_fp8._src.core.operand import Operand


class Emptied(NamedTuple):
    """Stands for zeros in the form of this cache."""

    cache: Any

    def operand(self) -> Operand:
        form, x = cache_form(self.cache), to_operand(self.cache)
        assert form is not None
        return form.typed_as(form.zeros(x.shape, x.dtype, x.offset), x.aval())


class Places:
    """Each array of a function's arguments, by its type and its path within its argument."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self._arrays: dict[Any, list[Any]] = {}
        for argument in (*args, *kwargs.values()):
            for path, x in jax.tree.leaves_with_path(argument, is_leaf=is_fp8_array):
                if hasattr(x, "shape") and hasattr(x, "dtype"):
                    self._arrays.setdefault((x.shape, x.dtype, path), []).append(x)

    def cache_at(self, path: tuple[Any, ...], result: Any) -> Any:
        """The one argument whose path ends this result's, if that is a cache. Otherwise None."""
        for start in range(len(path) + 1):
            if found := self._arrays.get((result.shape, result.dtype, path[start:])):
                is_cache = len(found) == 1 and is_fp8_array(found[0]) and cache_form(found[0])
                return found[0] if is_cache else None
        return None
