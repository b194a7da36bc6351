"""While `rewrite` traces a function, a wide tracer stands in for each Fp8Array argument."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

from jax import Array

# By the tracer's id. The tracer is kept too, so that its id is not used again.
_pairs: contextvars.ContextVar[dict[int, tuple[Array, Any]]] = contextvars.ContextVar("stand_ins")


@contextlib.contextmanager
def standing_in(pairs: Sequence[tuple[Array, Any]]) -> Iterator[None]:
    """Within this, `original` knows each dequantized tracer as the array that it came from."""
    token = _pairs.set(_pairs.get({}) | {id(pair[0]): pair for pair in pairs})
    try:
        yield
    finally:
        _pairs.reset(token)


def is_rewriting() -> bool:
    return _pairs.get(None) is not None


def original(x: Any) -> Any:
    pair = _pairs.get({}).get(id(x))
    return x if pair is None else pair[1]
