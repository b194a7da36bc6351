"""Changes that a traced function makes to its arguments, of which it sees only copies."""

import enum
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jax_fp8._src.array.fp8_array import is_fp8_array
from jax_fp8._src.core.errors import RewriteError

_ADVICE = (
    "Return the changed object. With Flax NNX, you can also pass the module as an argument of "
    "nnx.jit, or use nnx.split and nnx.merge around the function."
)


class Returned(enum.Enum):
    """How a changed array is among the function's results."""

    IN_ITS_OBJECT = enum.auto()
    # The caller may store it, or may think that the object has it.
    BY_ITSELF = enum.auto()
    NOT = enum.auto()


def _nnx() -> Any:
    """None unless the program uses it."""
    return sys.modules.get("flax.nnx")


def _is_not_container(x: Any) -> bool:
    return not isinstance(x, dict | list | tuple | None)


def entries(tree: Any) -> list[Any]:
    """What the tree's plain containers hold: arrays, other values, and objects."""
    return jax.tree.leaves(tree, is_leaf=_is_not_container)


def leaves_by_path(tree: Any) -> dict[Any, Any]:
    return dict(jax.tree.leaves_with_path(tree, is_leaf=is_fp8_array))


def new_entries(args: Any, kwargs: Any, accounted_for: set[int]) -> list[str]:
    """Names the entries of plain containers whose ids are not among these."""
    if set(map(id, entries((args, kwargs)))) <= accounted_for:
        return []
    return [
        f"argument {jax.tree_util.keystr(path)}"
        for tree in (args, kwargs)
        for path, x in jax.tree.leaves_with_path(tree, is_leaf=_is_not_container)
        if id(x) not in accounted_for
    ]


def holders_in(result: Any, kind: type) -> list[Any]:
    """The objects in a result that would carry the state of an argument of this type."""
    kinds = (kind,) if _nnx() is None else (kind, _nnx().Variable)
    found = jax.tree.leaves(result, is_leaf=lambda x: isinstance(x, kinds))
    return [each for each in found if isinstance(each, kinds)]


def keep(original: Any, updated: Any, changes: Mapping[Any, Returned], is_traced: bool) -> None:
    """Writes the updated copy into the caller's object where that lasts, and is loud elsewhere."""
    if _can_write(original, updated, changes, is_traced):
        nnx = _nnx()
        nnx.update(original, nnx.state(updated) if isinstance(updated, nnx.Pytree) else updated)
        return
    for path, returned in changes.items():
        name = f"{type(original).__name__}{jax.tree_util.keystr(path)}"
        if returned is Returned.NOT:
            raise RewriteError(
                f"the function changes {name} in place, and that change would be lost. {_ADVICE}"
            )
        if returned is Returned.BY_ITSELF:
            warn_of_loss(name)


def warn_of_loss(name: str) -> None:
    message = f"the function changes {name} in place, and the caller's argument does not"
    warnings.warn(f"{message} see that change. {_ADVICE}", stacklevel=2)


def _can_write(original: Any, updated: Any, changed: Iterable[Any], is_traced: bool) -> bool:
    nnx = _nnx()
    if nnx is None or not isinstance(original, nnx.Pytree | nnx.Variable | nnx.State):
        return False
    # A wide array in an FP8 weight's place would undo its quantization for good.
    old, new = leaves_by_path(original), leaves_by_path(updated)
    if any(is_fp8_array(old.get(path)) and not is_fp8_array(new.get(path)) for path in changed):
        return False
    # Under a transformation the caller's object is itself a copy, which that reads again or drops,
    # as it would with no rewriting. An object from outside must not be given a tracer.
    return not is_traced or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(original))


def refuse_shared_variables(original: Any, changed: Iterable[Any], arguments: Any) -> None:
    """Each use of a shared NNX variable had a copy of its own, and missed the others' changes."""
    if _nnx() is None:
        return

    def is_variable(x: Any) -> bool:
        return isinstance(x, _nnx().Variable)

    counts = Counter(map(id, jax.tree.leaves(arguments, is_leaf=is_variable)))
    for path, each in jax.tree.leaves_with_path(original, is_leaf=is_variable):
        is_shared = is_variable(each) and counts[id(each)] > 1
        if is_shared and any(leaf[: len(path)] == path for leaf in changed):
            raise RewriteError(
                f"the function changes {type(original).__name__}{jax.tree_util.keystr(path)}, "
                "which its arguments hold more than once. Use nnx.split and nnx.merge around it."
            )
