"""Traces a user's function, whose arguments and results may be any pytrees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp8 import compat
from jax_fp8.array import is_fp8_array, to_operand
from jax_fp8.primitives.quantize import dequantize
from jax_fp8.rewriter import state
from jax_fp8.rewriter.graph import Graph
from jax_fp8.stand_ins import standing_in

_NEEDS_A_VALUE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def is_array(x: Any) -> bool:
    """A NumPy scalar is not, just as a Python number is not: it may be a static argument."""
    return isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _may_be_static(x: Any) -> bool:
    """Whether it is a mask or an index whose value is known."""
    is_known = isinstance(x, np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_known and (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer))


class _Output(NamedTuple):
    """Stands for the jaxpr's output at this position."""

    position: int


class _Watched(NamedTuple):
    """An argument's object, and its copy as that was before the call."""

    original: Any
    copy: Any
    leaves: dict[Any, Any]  # By path.
    tree: Any

    @classmethod
    def of(cls, original: Any, copy: Any) -> "_Watched":
        return cls(original, copy, state.leaves_by_path(copy), jax.tree.structure(copy))


class _Changed(NamedTuple):
    """An argument's object as the function left it. Leaves are `_Output`s or known values."""

    original: Any
    tree: Any
    leaves: dict[Any, Any]  # By path.
    # For each path whose change must be kept, whether its value is also a bare result.
    unsaved: dict[Any, bool]
    is_returned: bool


@dataclass(frozen=True)
class Traced:
    jaxpr: Any
    # The arguments' leaves that are the jaxpr's inputs, by position among all of their leaves.
    inputs: dict[int, Any]
    _tree: Any
    _results: list[Any]
    _changed: list[_Changed]
    # The entries of plain containers that were set, and not returned.
    _lost_entries: list[str]

    @property
    def args(self) -> list[Any]:
        """The jaxpr's inputs. An Fp8Array is two: its data and its scale."""
        return jax.tree.leaves(self.inputs)

    def finish(self, outputs: Sequence[Any]) -> Any:
        """The function's result from the jaxpr's outputs. Changed arguments are updated."""

        def filled(leaf: Any) -> Any:
            return outputs[leaf.position] if isinstance(leaf, _Output) else leaf

        changes = [
            state.Change(each.original, path, filled(each.leaves[path]), is_returned)
            for each in self._changed
            for path, is_returned in each.unsaved.items()
        ]
        if changes:
            updated = [
                (each.original, each.tree.unflatten(map(filled, each.leaves.values())))
                for each in self._changed
            ]
            state.keep_changes(changes, updated)
        if not any(isinstance(x, jax.core.Tracer) for x in outputs):
            self._warn_of_other_changes()
        return self._tree.unflatten(map(filled, self._results))

    def _warn_of_other_changes(self) -> None:
        """`jit` loses these too, but the function by itself would not have."""
        for name in self._lost_entries[:1]:
            state.warn_of_loss(name)
        for each in self._changed:
            now = state.leaves_by_path(each.original)
            settings = {p: x for p, x in each.leaves.items() if not isinstance(x, _Output)}
            is_same = jax.tree.structure(each.original, is_leaf=is_fp8_array) == each.tree
            if not is_same or any(now[path] is not x for path, x in settings.items()):
                state.warn_of_loss(f"an attribute of {type(each.original).__name__}")


def trace(function: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
    """Fp8Array leaves reach `function` dequantized. Leaves that are not arrays stay as they are."""
    leaves = jax.tree.leaves((args, kwargs), is_leaf=is_fp8_array)
    inputs = {i: x for i, x in enumerate(leaves) if is_array(x) or is_fp8_array(x)}
    try:
        return _Tracing(function, (args, kwargs), inputs).run()
    except _NEEDS_A_VALUE:
        # Without jit, the function itself could have read a mask's or an index's value.
        fewer = {i: x for i, x in inputs.items() if not _may_be_static(x)}
        if len(fewer) == len(inputs):
            raise
    return _Tracing(function, (args, kwargs), fewer).run()


class _Tracing:
    def __init__(
        self, function: Callable[..., Any], arguments: Any, inputs: dict[int, Any]
    ) -> None:
        self.function, self.arguments, self.inputs = function, arguments, inputs
        # The tracers that the jaxpr returns, and the position of each by its id.
        self.outputs: list[Any] = []
        self.positions: dict[int, int] = {}
        # For each leaf that was replaced: its output, that of its earlier value, and the caller's.
        self.replacements: list[tuple[int, int, Any]] = []

    def run(self) -> Traced:
        jaxpr = jax.make_jaxpr(self._call)(self.inputs)
        if self.replacements:
            jaxpr = self._without_idle_replacements(jaxpr)
        for each in self.changed:
            paths = [path for path, leaf in each.leaves.items() if isinstance(leaf, _Output)]
            state.refuse_shared_variables(each.original, paths, self.arguments)
        changed = [each for each in self.changed if not each.is_returned]
        return Traced(jaxpr, self.inputs, self.tree, self.results, changed, self.lost_entries)

    def _call(self, inputs: dict[int, Any]) -> list[Any]:
        leaves, tree = jax.tree.flatten(self.arguments, is_leaf=is_fp8_array)
        wide = {i: dequantize(to_operand(x)) for i, x in inputs.items() if is_fp8_array(x)}
        # An Fp8Array that is returned as it came stays one.
        self.fp8_arrays = {id(x): leaves[i] for i, x in wide.items()}
        seen = [wide.get(i, inputs.get(i, leaf)) for i, leaf in enumerate(leaves)]
        args, kwargs = copies = jax.tree.unflatten(tree, seen)
        entries = state.objects_in(copies)
        pairs = zip(state.objects_in(self.arguments), entries, strict=True)
        watched = [_Watched.of(original, copy) for original, copy in pairs if _is_node(copy)]

        with standing_in([(x, inputs[i]) for i, x in wide.items()]):
            result = self.function(*args, **kwargs)

        results, self.tree = jax.tree.flatten(result)
        self.results = [self._refer_to(x) for x in results]
        nodes = [each for each in state.objects_in(result) if _is_node(each)]
        in_objects = set(map(id, (*nodes, *jax.tree.leaves(nodes))))
        returned = set(map(id, results))
        self.lost_entries = _new_entries(copies, {*map(id, entries), *returned, *in_objects})
        changed = [self._compare(each, in_objects, returned) for each in watched]
        self.changed = [each for each in changed if each is not None]
        # A tracer must not outlive its trace.
        outputs, self.outputs = self.outputs, []
        return outputs

    def _refer_to(self, x: Any) -> Any:
        if id(x) in self.fp8_arrays or not is_array(x):
            return self.fp8_arrays.get(id(x), x)
        return _Output(self._position_of(x))

    def _position_of(self, x: Any) -> int:
        if id(x) not in self.positions:
            self.positions[id(x)] = len(self.outputs)
            self.outputs.append(x)
        return self.positions[id(x)]

    def _compare(
        self, watched: _Watched, in_objects: set[int], returned: set[int]
    ) -> _Changed | None:
        original, copy, before, old_tree = watched
        after, tree = state.leaves_by_path(copy), jax.tree.structure(copy, is_leaf=is_fp8_array)
        differing = [path for path, x in after.items() if x is not before.get(path)]
        if not differing and tree == old_tree:
            return None
        replaced = [path for path in differing if is_array(after[path])]
        callers = state.leaves_by_path(original)
        leaves = {p: callers[p] if x is before.get(p) else x for p, x in after.items()}
        for path in replaced:
            position = self._position_of(after[path])
            leaves[path] = _Output(position)
            if is_array(before.get(path)):
                self.replacements.append((position, self._position_of(before[path]), callers[path]))
        unsaved = {p: id(after[p]) in returned for p in replaced if id(after[p]) not in in_objects}
        is_returned = id(copy) in in_objects or (bool(replaced) and not unsaved)
        return _Changed(original, tree, leaves, unsaved, is_returned)

    def _without_idle_replacements(self, closed: Any) -> Any:
        """`nnx.jit` and its like put a new tracer in every variable, changed or not."""
        variables = Graph(closed, keeps_derivatives=False).outputs
        idle = {
            new: callers
            for new, old, callers in self.replacements
            if variables[new] is variables[old]
        }
        kept: dict[int, int] = {}

        def renumbered(leaf: Any) -> Any:
            if not isinstance(leaf, _Output):
                return leaf
            if leaf.position in idle:
                return idle[leaf.position]
            return _Output(kept.setdefault(leaf.position, len(kept)))

        self.results = [renumbered(leaf) for leaf in self.results]
        for each in self.changed:
            for path, leaf in each.leaves.items():
                each.leaves[path] = renumbered(leaf)
                if not isinstance(each.leaves[path], _Output):
                    each.unsaved.pop(path, None)

        def fewer_outputs(inputs: dict[int, Any]) -> list[Any]:
            outputs = jax.core.eval_jaxpr(*compat.open_jaxpr(closed), *jax.tree.leaves(inputs))
            return [outputs[position] for position in kept]

        return jax.make_jaxpr(fewer_outputs)(self.inputs)


def _is_node(x: Any) -> bool:
    """Whether it is an object with leaves of its own."""
    return not is_array(x) and not is_fp8_array(x) and not jax.tree_util.all_leaves([x])


def _new_entries(copies: Any, accounted_for: set[int]) -> list[str]:
    """Names the entries of plain containers whose ids are not among these."""
    if set(map(id, state.objects_in(copies))) <= accounted_for:
        return []
    # A path's first key only tells positional arguments from named ones.
    return [
        f"argument {jax.tree_util.keystr(path[1:])}"
        for path, x in state.objects_by_path(copies).items()
        if id(x) not in accounted_for
    ]
