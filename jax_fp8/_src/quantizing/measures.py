"""How far a quantized model's outputs are from the wide one's."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_fp8._src.array.fp8_array import is_fp8_array
from jax_fp8._src.ir.tracing import is_array
from jax_fp8._src.quantizing import on_host

# Models mask a logit with -10000 or less, which bf16 rounds to this.
_MASKED = -9984

# Parts of the wide model's output and of the quantized one's.
_Pairs = Iterable[tuple[np.ndarray, np.ndarray]]


class Cost(NamedTuple):
    error: float
    # Means over the rows of logits, if there are any.
    kl: float | None = None
    top1: float | None = None


class Output(NamedTuple):
    """What is known of one leaf of a model's result."""

    # The vocabulary's axis, if it holds a head's logits.
    logits_axis: int | None = None
    # Whether it is a cache, or other state that the model takes and gives back.
    is_state: bool = False


def cost_of(outputs: Sequence[Output], expected: Sequence[Any], actual: Sequence[Any]) -> Cost:
    """State is large, and would hide the error of what is computed from it. So it counts last."""
    leaves = [each for each in zip(outputs, expected, actual, strict=True) if _has_numbers(each[1])]
    if not leaves:
        raise ValueError("the function has no floating output to compare; pass a metric")
    leaves = [each for each in leaves if not each[0].is_state] or leaves
    logits = [(a, b, out.logits_axis) for out, a, b in leaves if out.logits_axis is not None]
    others = [(a, b) for out, a, b in leaves if out.logits_axis is None]
    error = _relative_error(
        _unmasked(*pieces)
        for pair in others
        for pieces in zip(*map(on_host.in_pieces, pair), strict=True)
    )
    if not logits:
        return Cost(error)

    def rows() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for a, b, axis in logits:
            yield from zip(on_host.in_rows(a, axis), on_host.in_rows(b, axis), strict=True)

    with np.errstate(invalid="ignore", divide="ignore"):
        centred = _relative_error(_centred(a, b) for a, b in rows())
        by_row = [(_kl(a, b), a.argmax(-1) == b.argmax(-1)) for a, b in rows()]
    kl, top1 = (float(np.concatenate(each).mean()) for each in zip(*by_row, strict=True))
    return Cost(float(np.max([error, centred])), kl, top1)


def _has_numbers(x: Any) -> bool:
    return (is_array(x) or is_fp8_array(x)) and jnp.issubdtype(x.dtype, jnp.inexact) and x.size > 0


def _is_masked(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """An infinity or a masked logit that both have would hide all else."""
    return (a == b) & (np.isinf(a) | (a.real <= _MASKED))


def _unmasked(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kept = ~_is_masked(a, b)
    return a[kept], b[kept]


def _centred(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Softmax ignores what a row's logits share, and that can be nearly all of their size."""
    kept = ~_is_masked(a, b)
    count = np.maximum(kept.sum(-1, keepdims=True), 1)
    a, b = (x - x.sum(-1, keepdims=True, where=kept) / count for x in (a, b))
    return a[kept], b[kept]


def _relative_error(pairs: _Pairs) -> float:
    difference = size = 0.0
    for a, b in pairs:
        with np.errstate(invalid="ignore"):
            difference += float(np.linalg.norm(a - b)) ** 2
        size += float(np.linalg.norm(a)) ** 2
    if difference == 0:
        return 0.0
    return math.sqrt(difference / size) if size else math.inf * difference


def _kl(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of each row, in nats."""
    log_p, log_q = map(_log_softmax, (a, b))
    p = np.exp(log_p)
    return np.sum(p * (log_p - log_q), -1, where=p > 0)


def _log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
