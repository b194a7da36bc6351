"""Traces a user's function, whose arguments and results may be any pytrees."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp8._src.array.fp8_array import (
    cache_form,
    from_held,
    from_operand,
    held_by,
    is_fp8_array,
    stand_in,
)
from jax_fp8._src.array.held import Held
from jax_fp8._src.core import compat
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.stand_ins import standing_in
from jax_fp8._src.ir import state
from jax_fp8._src.ir.emptied import Emptied, Places
from jax_fp8._src.ir.graph import Graph
from jax_fp8._src.ir.state import Returned
from jax_fp8._src.ir.traits import WRITES
from jax_fp8._src.ir.unchanged import are_zeros, first_equals

_NEEDS_A_VALUE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_CLOSED_OVER = (
    "If that is an Fp8Array which the function closes over, pass it as an argument of the "
    "rewritten function instead."
)


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _is_object(x: Any) -> bool:
    """Whether it has leaves of its own."""
    return not is_array(x) and not jax.tree_util.all_leaves([x])


class _Output(NamedTuple):
    """Stands for the jaxpr's output at this position."""

    position: int


def _filled(leaves: Iterable[Any], outputs: Sequence[Any]) -> list[Any]:
    found = [outputs[x.position] if isinstance(x, _Output) else x for x in leaves]
    found = [x.operand() if isinstance(x, Emptied) else x for x in found]
    return [
        from_operand(x, has_block=True, is_cache=True) if isinstance(x, Operand) else x
        for x in found
    ]


class _Watched(NamedTuple):
    """An argument's object, and its copy as that was before the call."""

    original: Any
    copy: Any
    leaves: dict[Any, Any]  # By path.
    tree: Any


class _Changed(NamedTuple):
    """An argument's object as the function left it."""

    original: Any
    tree: Any
    leaves: dict[Any, Any]  # By path: `_Output`s, or known values.
    new_arrays: dict[Any, Returned]  # By path.
    is_returned: bool


class _Replacement(NamedTuple):
    """An object's leaf and the one that took its place, as outputs of the jaxpr."""

    old: int
    new: int
    callers: Any


@dataclass
class Traced:
    # The arguments' leaves that are the jaxpr's inputs, by position among all of their leaves.
    inputs: dict[int, Any]
    jaxpr: Any = None
    result_tree: Any = None
    result_leaves: list[Any] = field(default_factory=list)
    changed: list[_Changed] = field(default_factory=list)
    # The entries of plain containers that were set, and not returned.
    lost_entries: list[str] = field(default_factory=list)

    @functools.cached_property
    def held(self) -> dict[int, Any]:
        """The inputs, with each Fp8Array as it lies. Flattening a transposed one copies it."""
        return {i: held_by(x) if is_fp8_array(x) else x for i, x in self.inputs.items()}

    @property
    def args(self) -> list[Any]:
        """The jaxpr's inputs. An Fp8Array is its data, its scale and any offset."""
        return jax.tree.leaves(self.held)

    @property
    def cache_types(self) -> frozenset[Any]:
        caches = (x for x in self.inputs.values() if is_fp8_array(x) and cache_form(x))
        return frozenset((x.shape, x.dtype) for x in caches)

    @property
    def has_refs(self) -> bool:
        """Whether the function uses a `jax.Ref` that outlives it."""
        jaxpr = compat.open_jaxpr(self.jaxpr)[0]
        variables = (*jaxpr.constvars, *jaxpr.invars)
        return any(isinstance(var.aval, jax.ref.AbstractRef) for var in variables)

    def result(self, outputs: Sequence[Any]) -> Any:
        """The function's result from the jaxpr's outputs."""
        return self.result_tree.unflatten(_filled(self.result_leaves, outputs))

    def result_positions(self) -> list[int | None]:
        """For each leaf of the result, which of the jaxpr's outputs it is."""
        return [x.position if isinstance(x, _Output) else None for x in self.result_leaves]

    def finish(self, outputs: Sequence[Any]) -> Any:
        """The same, after updating the arguments that the function changed."""
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(outputs))
        for each in self.changed:
            updated = each.tree.unflatten(_filled(each.leaves.values(), outputs))
            state.keep(each.original, updated, each.new_arrays, is_traced)
        # `jit` loses these changes too, but the function by itself would not have.
        for name in [] if is_traced else self._other_losses():
            state.warn_of_loss(name)
        return self.result(outputs)

    def _other_losses(self) -> list[str]:
        names = list(self.lost_entries)
        for each in self.changed:
            now = state.leaves_by_path(each.original)
            known = {p: x for p, x in each.leaves.items() if not isinstance(x, _Output)}
            has_tree = jax.tree.structure(each.original, is_leaf=is_fp8_array) == each.tree
            is_kept = has_tree and all(now[path] is x for path, x in known.items())
            if not (is_kept or each.is_returned):
                names.append(f"an attribute of {type(each.original).__name__}")
        return names


def trace(function: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
    """Fp8Array leaves reach `function` dequantized. Leaves that are not arrays stay as they are."""
    leaves = jax.tree.leaves((args, kwargs), is_leaf=is_fp8_array)
    inputs = {i: x for i, x in enumerate(leaves) if is_array(x) or is_fp8_array(x)}
    while True:
        try:
            return _Tracing(function, (args, kwargs), inputs).run()
        except (TypeError, ValueError, IndexError) as error:
            fewer = {i: x for i, x in inputs.items() if not _may_be_static(x, error)}
            if len(fewer) == len(inputs):
                if "__jax_array__" in str(error):
                    error.add_note(_CLOSED_OVER)
                raise
            inputs = fewer


def _may_be_static(x: Any, error: Exception) -> bool:
    """Whether the function, by itself, could have read a value that tracing hid from it."""
    if isinstance(x, np.generic):
        return True
    is_known = isinstance(x, np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer)
    is_index = is_known and (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer))
    return is_index and isinstance(error, _NEEDS_A_VALUE)


class _Tracing:
    def __init__(
        self, function: Callable[..., Any], arguments: Any, inputs: dict[int, Any]
    ) -> None:
        self.function, self.arguments, self.traced = function, arguments, Traced(inputs)
        # The tracers that the jaxpr returns, and the position of each by its id.
        self.outputs: list[Any] = []
        self.positions: dict[int, int] = {}
        self.result_paths: list[Any] = []
        self.replacements: list[_Replacement] = []
        # The Fp8Arrays that a result may equal, by the position of their stand-ins as outputs.
        self.stand_ins: dict[int, Any] = {}

    def run(self) -> Traced:
        traced = self.traced
        traced.jaxpr = jax.make_jaxpr(self._call)(traced.held)
        if self.replacements or self.stand_ins:
            self._drop_unchanged()
        if traced.cache_types:
            self._keep_emptied_caches()
        for each in traced.changed:
            state.refuse_shared_variables(each.original, each.new_arrays, self.arguments)
        return traced

    def _call(self, held: dict[int, Any]) -> list[Any]:
        inputs = {i: from_held(x) if isinstance(x, Held) else x for i, x in held.items()}
        leaves, tree = jax.tree.flatten(self.arguments, is_leaf=is_fp8_array)
        wide = {i: stand_in(x) for i, x in inputs.items() if is_fp8_array(x)}
        seen = [wide.get(i, inputs.get(i, leaf)) for i, leaf in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(tree, seen)
        entries = state.entries((args, kwargs))
        watched = [
            _Watched(original, copy, state.leaves_by_path(copy), jax.tree.structure(copy))
            for original, copy in zip(state.entries(self.arguments), entries, strict=True)
            if _is_object(copy)
        ]

        with standing_in([(x, inputs[i]) for i, x in wide.items()]):
            result = self.function(*args, **kwargs)

        traced = self.traced
        pairs, traced.result_tree = jax.tree.flatten_with_path(result)
        self.result_paths, results = [path for path, _ in pairs], [x for _, x in pairs]
        # An Fp8Array that is returned as it came stays one.
        fp8_arrays = {id(x): leaves[i] for i, x in wide.items()}
        traced.result_leaves = [fp8_arrays.get(id(x)) or self._refer_to(x) for x in results]
        accounted_for = set(map(id, (*entries, *results, *state.entries(result))))
        traced.lost_entries = state.new_entries(args, kwargs, accounted_for)
        traced.changed = [change for each in watched if (change := self._compare(each, result))]
        types = {(x.shape, x.dtype) for x in self.outputs}
        for i, x in wide.items():
            if (x.shape, x.dtype) in types and cache_form(leaves[i]) is None:
                self.stand_ins[self._position_of(x)] = leaves[i]
        # A tracer must not outlive its trace.
        outputs, self.outputs = self.outputs, []
        return outputs

    def _refer_to(self, x: Any) -> Any:
        return _Output(self._position_of(x)) if is_array(x) else x

    def _position_of(self, x: Any) -> int:
        if id(x) not in self.positions:
            self.positions[id(x)] = len(self.outputs)
            self.outputs.append(x)
        return self.positions[id(x)]

    def _compare(self, watched: _Watched, result: Any) -> _Changed | None:
        original, copy, before, old_tree = watched
        after, tree = state.leaves_by_path(copy), jax.tree.structure(copy, is_leaf=is_fp8_array)
        differing = {path: x for path, x in after.items() if x is not before.get(path)}
        if not differing and tree == old_tree:
            return None
        holders, callers = state.holders_in(result, type(copy)), state.leaves_by_path(original)
        how_returned = dict.fromkeys(map(id, jax.tree.leaves(result)), Returned.BY_ITSELF)
        how_returned |= dict.fromkeys(map(id, jax.tree.leaves(holders)), Returned.IN_ITS_OBJECT)

        leaves = {p: self._refer_to(x) if p in differing else callers[p] for p, x in after.items()}
        new_arrays = {}
        for path, x in differing.items():
            if is_array(x):
                new_arrays[path] = how_returned.get(id(x), Returned.NOT)
            if is_array(x) and is_array(before.get(path)):
                old, new = self._position_of(before[path]), self._position_of(x)
                self.replacements.append(_Replacement(old, new, callers[path]))
        is_returned = Returned.IN_ITS_OBJECT in new_arrays.values()
        is_returned |= any(each is copy for each in holders)
        return _Changed(original, tree, leaves, new_arrays, is_returned)

    def _keep_emptied_caches(self) -> None:
        traced, places = self.traced, Places(*self.arguments)
        jaxpr, leaves = compat.open_jaxpr(traced.jaxpr)[0], traced.result_leaves
        # Most steps end in writes, and need no graph.
        written = {id(x) for eqn in jaxpr.eqns if eqn.primitive.name in WRITES for x in eqn.outvars}
        caches = {}
        for i, (path, leaf) in enumerate(zip(self.result_paths, leaves, strict=True)):
            if isinstance(leaf, _Output) and id(var := jaxpr.outvars[leaf.position]) not in written:
                caches[i] = places.cache_at(path, var.aval)
        if not any(caches.values()):
            return
        zeros = are_zeros(Graph(traced.jaxpr, keeps_derivatives=False))
        emptied = [i for i, cache in caches.items() if cache and zeros[leaves[i].position]]
        for i in emptied:
            leaves[i] = Emptied(caches[i])
        if emptied:
            self._keep_outputs({})

    def _drop_unchanged(self) -> None:
        """A result that only equals an Fp8Array, or a variable's old value, is that very object."""
        graph = Graph(self.traced.jaxpr, keeps_derivatives=False)
        given = {each.old: each.callers for each in self.replacements} | self.stand_ins
        callers = {graph.outputs[position]: x for position, x in given.items()}
        equals = first_equals(graph, list(callers))
        idle = {
            r.new: r.callers for r in self.replacements if equals[r.new] is graph.outputs[r.old]
        }
        for position, var in enumerate(equals):
            if var is not None and is_fp8_array(callers[var]):
                idle[position] = callers[var]
        self._keep_outputs(idle)

    def _keep_outputs(self, idle: dict[int, Any]) -> None:
        """Only those that a leaf still stands for, and that `idle` has no value for."""
        traced = self.traced
        kept: dict[int, int] = {}

        def renumbered(leaf: Any) -> Any:
            if not isinstance(leaf, _Output):
                return leaf
            if leaf.position in idle:
                return idle[leaf.position]
            return _Output(kept.setdefault(leaf.position, len(kept)))

        traced.result_leaves = [renumbered(leaf) for leaf in traced.result_leaves]
        for each in traced.changed:
            for path, leaf in each.leaves.items():
                each.leaves[path] = renumbered(leaf)
                if not isinstance(each.leaves[path], _Output):
                    each.new_arrays.pop(path, None)

        traced.jaxpr = compat.with_outputs(traced.jaxpr, list(kept))
