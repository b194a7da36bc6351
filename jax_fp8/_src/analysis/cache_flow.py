"""Which steps leave a cache a cache: writes of whole vectors, and moves that keep them whole."""

from collections.abc import Sequence

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import removed
from jax_fp8._src.core.formats import is_wide
from jax_fp8._src.core.primitive_moves import MOVEMENTS, data_count, move_lineage
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.ir.windows import is_write, window_shape
from jax_fp8._src.primitives.cache_form import CacheForm


def form_after(
    node: Node, forms: Sequence[CacheForm | None], zeros: Sequence[bool], output: Var
) -> CacheForm | None:
    """For each of the node's inputs, `forms` has its form as a cache, and `zeros` if it is zero."""
    if not is_wide(output.dtype):
        return None
    if is_write(node) or (node.name == "pad" and zeros[1]):
        form = forms[0]
        written = output.shape if node.name == "pad" else window_shape(node)
        is_whole = form is not None and written[form.axis] == node.inputs[0].shape[form.axis]
        return form if is_whole else None
    if node.name == "select_n":
        kept = {form for form, is_zero in zip(forms[1:], zeros[1:], strict=True) if not is_zero}
        return kept.pop() if len(kept) == 1 else None
    if node.name not in MOVEMENTS:
        return None
    data = zip(node.inputs[: data_count(node.eqn)], forms, strict=False)
    return next((_moved(node, var, form, output) for var, form in data if form), None)


def _moved(node: Node, source: Var, form: CacheForm, output: Var) -> CacheForm | None:
    marked = tuple(frozenset([axis]) for axis in range(len(source.shape)))
    lineage = move_lineage(node.eqn, marked)
    places = [axis for axis, origins in enumerate(lineage) if form.axis in origins]
    if len(places) != 1 or lineage[places[0]] != {form.axis}:
        return None
    is_whole = output.shape[places[0]] == source.shape[form.axis]
    return form.along(places[0]) if is_whole else None


def form_across(form: CacheForm | None, outer: Var, inner: Var) -> CacheForm | None:
    """The form of `inner`, which is `outer` on the other side of a body's edge."""
    if form is None:
        return None
    # A scan takes away a leading axis, or adds one. A shard_map may split the vectors.
    axis = form.axis + len(inner.shape) - len(outer.shape)
    is_whole = axis >= 0 and inner.shape[axis] == outer.shape[form.axis]
    return form.along(axis) if is_whole else None


def takes_positions(source: Var, before: CacheForm, output: Var, after: CacheForm) -> bool:
    """Whether a step shortens a cache's longest axis, as a look at some of its tokens does."""
    old, new = removed(source.shape, before.axis), removed(output.shape, after.axis)
    return not compat.is_symbolic(old, new) and max(new, default=1) < max(old, default=1)
