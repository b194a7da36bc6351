"""Runs the calibration batches through a model, and rounds its weights to suit them."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_fp8._src.array.fp8_array import Fp8Array, is_fp8_array
from jax_fp8._src.core.blocks import permuted
from jax_fp8._src.ir.tracing import is_array
from jax_fp8._src.quantizing.draft import Draft
from jax_fp8._src.quantizing.observing import observed
from jax_fp8._src.quantizing.progress import progress
from jax_fp8._src.quantizing.running import require_values, trace_to_repeat
from jax_fp8._src.quantizing.statistics import Matrix, Statistics
from jax_fp8._src.quantizing.weights import Weight, roles_of

# One pass over the batches gathers this many bytes of statistics, or four of the largest matrix's.
_STATISTICS_BYTES = 1 << 28
# A deeper matrix's statistics would pass 4 GiB.
_MAX_DEPTH = 1 << 15


def calibrated(
    fn: Callable[..., Any],
    params: Any,
    nearest: Mapping[Weight, Fp8Array],
    batches: Iterable[tuple[Any, ...]],
    arity: int,
    kwargs: Mapping[str, Any],
) -> dict[Weight, Fp8Array]:
    """With the weights of dots rounded again. A batch is a tuple of `arity` arguments."""
    if not isinstance(batches, Iterable) or is_array(batches) or isinstance(batches, Mapping | str):
        raise TypeError(
            "calibration must be an iterable of tuples of arguments, such as [(x,) for x in xs]; "
            f"got {type(batches).__name__}"
        )
    weights = [weight for weight in nearest if "dot" in weight.uses and 0 not in weight.shape]
    matrices = [Matrix(w, i) for w in weights for i in range(_entries(w))]
    passes = _passes([matrix for matrix in matrices if matrix.depth <= _MAX_DEPTH])
    if len(passes) > 1 and isinstance(batches, Iterator):
        # A loader may fill one NumPy array again for each batch.
        batches = [jax.tree.map(_own_copy, batch) for batch in batches]

    statistics = Statistics()
    model = _Model(fn, params, weights, statistics, arity, kwargs)
    results, unfinished = dict(nearest), dict[Weight, Draft]()
    with progress("Calibrating matrices", sum(map(len, passes))) as advance:
        for watched in passes:
            statistics.watch(watched)
            model.run(batches, advance)
            for matrix in watched:
                weight = matrix.weight
                if weight not in unfinished:
                    unfinished[weight] = Draft(weight, nearest[weight])
                for gram in statistics.take(matrix):
                    unfinished[weight].improve(matrix.entry, gram)
                if matrix.entry == _entries(weight) - 1:
                    results[weight] = unfinished.pop(weight).result()
                advance(1)
    if statistics.met_non_finite:
        names = _names([weight for weight in weights if weight in statistics.met_non_finite])
        warnings.warn(f"calibration left out inputs of {names} that are not finite", stacklevel=3)
    if missed := [weight for weight in weights if results[weight] is nearest[weight]]:
        warnings.warn(
            f"calibration rounded {_names(missed)} to nearest: no input but zeros reached it, or "
            f"it has more than {_MAX_DEPTH} rows, or one axis holds both its rows and its columns",
            stacklevel=3,
        )
    return results


def _own_copy(x: Any) -> Any:
    return x.copy() if isinstance(x, np.ndarray) else x


def _names(weights: Sequence[Weight]) -> str:
    return weights[0].path + (f" and {len(weights) - 1} more" if len(weights) > 1 else "")


def _entries(weight: Weight) -> int:
    return math.prod(permuted(weight.shape, weight.stacks))


def _passes(matrices: Sequence[Matrix]) -> list[list[Matrix]]:
    sizes = [4 * matrix.depth**2 for matrix in matrices]
    budget = max(_STATISTICS_BYTES, 4 * max(sizes, default=0))
    passes, free = list[list[Matrix]](), 0
    for matrix, size in zip(matrices, sizes, strict=True):
        if size > free:
            passes.append([])
            free = budget
        passes[-1].append(matrix)
        free -= size
    return passes


class _Model:
    """Is traced and compiled once for each kind of batch."""

    def __init__(
        self,
        fn: Callable[..., Any],
        params: Any,
        weights: Sequence[Weight],
        statistics: Statistics,
        arity: int,
        kwargs: Mapping[str, Any],
    ) -> None:
        self._fn, self._params, self._arity, self._kwargs = fn, params, arity, kwargs
        self._weights, self._statistics = weights, statistics
        self._programs: list[tuple[Any, list[int], Callable[..., None]]] = []

    def run(self, batches: Iterable[Any], advance: Callable[[int], None]) -> None:
        count = 0
        for count, batch in enumerate(batches, 1):
            if not isinstance(batch, tuple | list) or len(batch) != self._arity:
                found = f"{len(batch)}" if isinstance(batch, tuple) else type(batch).__name__
                raise TypeError(
                    f"calibration batch {count} must be a tuple like the {self._arity} arguments "
                    f"that follow the parameters; got {found}"
                )
            require_values((batch, self._kwargs), "calibration=")
            self._run_batch((self._params, *batch))
            advance(0)
        if count == 0:
            raise ValueError(
                "calibration gave no batches. If it is an object that can be read only once, pass "
                "a list of them."
            )

    def _run_batch(self, args: tuple[Any, ...]) -> None:
        leaves, tree = jax.tree.flatten((args, self._kwargs), is_leaf=is_fp8_array)
        for signature, positions, program in self._programs:  # noqa: B007
            if signature == _signature(leaves, tree, positions):
                break
        else:
            traced = trace_to_repeat(self._fn, args, self._kwargs)
            positions = sorted(traced.inputs)
            roles = roles_of(traced, args, self._kwargs)
            program = observed(roles, self._weights, self._statistics.observe)
            self._programs.append((_signature(leaves, tree, positions), positions, program))
        program(jax.tree.leaves([leaves[i] for i in positions]))
        jax.effects_barrier()


def _signature(leaves: Sequence[Any], tree: Any, traced: Sequence[int]) -> Any:
    """Equal for arguments that trace alike: the types of traced leaves, and the others' values."""

    def describe(position: int, x: Any) -> Any:
        if not (is_array(x) or is_fp8_array(x)):
            return type(x), x
        types = jax.tree.structure(x), [jax.typeof(leaf) for leaf in jax.tree.leaves(x)]
        return types if position in inputs else (types, np.asarray(x).tobytes())

    inputs = set(traced)
    return tree, [describe(position, x) for position, x in enumerate(leaves)]
