"""Changes that a traced function makes to its arguments, of which it sees only copies."""

import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_fp8.array import is_fp8_array
from jax_fp8.rewriter.settings import RewriteError

_ADVICE = (
    "Return the changed object. With Flax NNX, you can also use nnx.jit in place of jax.jit, or "
    "nnx.split and nnx.merge around the function."
)


def objects_in(tree: Any) -> list[Any]:
    """The leaves, with each node that is not a plain container as one. Only those hold state."""
    return jax.tree.leaves(tree, is_leaf=_is_not_container)


def objects_by_path(tree: Any) -> dict[Any, Any]:
    return dict(jax.tree.leaves_with_path(tree, is_leaf=_is_not_container))


def _is_not_container(x: Any) -> bool:
    return not isinstance(x, dict | list | tuple | None)


def leaves_by_path(tree: Any) -> dict[Any, Any]:
    return dict(jax.tree.leaves_with_path(tree, is_leaf=is_fp8_array))


@dataclass(frozen=True)
class Change:
    """An argument's leaf that the function replaced or added, and did not return in its object."""

    original: Any  # The caller's object.
    path: Any
    value: Any
    # Whether the value is among the results as a bare array, which may or may not be meant.
    is_returned: bool

    def __str__(self) -> str:
        return f"{type(self.original).__name__}{jax.tree_util.keystr(self.path)}"


def keep_changes(changes: Sequence[Change], updated: Sequence[tuple[Any, Any]]) -> None:
    """Writes each updated copy into its original where that lasts, and is loud elsewhere."""
    nnx = sys.modules.get("flax.nnx")
    lost = [change for change in changes if not _can_write(nnx, change)]
    for change in lost:
        if not change.is_returned:
            raise RewriteError(
                f"the function changes {change} in place, and that change would be lost. {_ADVICE}"
            )
    if lost:
        warn_of_loss(str(lost[0]))
    elif nnx is not None:
        for original, copy in updated:
            nnx.update(original, nnx.state(copy))


def warn_of_loss(what: str) -> None:
    message = f"the function changes {what} in place, and the caller's argument does not"
    warnings.warn(f"{message} see that change. {_ADVICE}", stacklevel=5)


def _can_write(nnx: Any, change: Change) -> bool:
    if nnx is None or not isinstance(change.original, nnx.Pytree | nnx.Variable | nnx.State):
        return False
    # A wide array in an FP8 weight's place would undo its quantization for good.
    if is_fp8_array(leaves_by_path(change.original).get(change.path)):
        return False
    # Under a plain JAX transformation the original is itself a copy, which nobody reads again.
    is_traced = isinstance(change.value, jax.core.Tracer)
    return not is_traced or _within_nnx_transform(nnx)


def _within_nnx_transform(nnx: Any) -> bool:
    context = sys.modules[nnx.update_context.__module__].GRAPH_CONTEXT
    return any(context.update_context_stacks.values())


def refuse_shared_variables(original: Any, changed: Sequence[Any], arguments: Any) -> None:
    """Each use of a shared NNX variable had a copy of its own, and missed the others' changes."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not changed:
        return

    def is_variable(x: Any) -> bool:
        return isinstance(x, nnx.Variable)

    counts = Counter(map(id, jax.tree.leaves(arguments, is_leaf=is_variable)))
    for path, each in jax.tree.leaves_with_path(original, is_leaf=is_variable):
        is_shared = is_variable(each) and counts[id(each)] > 1
        if is_shared and any(leaf[: len(path)] == path for leaf in changed):
            raise RewriteError(
                f"the function changes {type(original).__name__}{jax.tree_util.keystr(path)}, "
                "which its arguments hold more than once. Use nnx.split and nnx.merge around it."
            )
