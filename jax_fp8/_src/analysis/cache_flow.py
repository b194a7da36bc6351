"""Which steps leave a cache a cache: writes of whole vectors, and moves that keep them whole."""

from collections.abc import Sequence
from fractions import Fraction

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import removed
from jax_fp8._src.core.formats import is_wide
from jax_fp8._src.core.primitive_moves import MOVEMENTS, RESHAPES, data_count, move_lineage
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.ir.windows import is_write, window_shape
from jax_fp8._src.primitives.cache_form import CacheForm


def form_of_stand_in(dequantize: Node) -> CacheForm | None:
    axis = dequantize.params["op"].cache_axis
    if axis is None:
        return None
    return CacheForm(axis, dequantize.params["tree"].unflatten(dequantize.inputs).format)


def form_after(
    node: Node,
    forms: Sequence[CacheForm | None],
    zeros: Sequence[bool],
    repeated: Sequence[Sequence[int]],
    output: Var,
) -> CacheForm | None:
    """For each of the node's inputs: its form as a cache, whether it is zero, and the axes along
    which it is known not to vary."""
    if not is_wide(output.dtype):
        return None
    if is_write(node) or (node.name == "pad" and zeros[1]):
        form = forms[0]
        written = output.shape if node.name == "pad" else window_shape(node)
        is_whole = form is not None and written[form.axis] == node.inputs[0].shape[form.axis]
        return form if is_whole else None
    if node.name == "select_n":
        kept = {form for form, is_zero in zip(forms[1:], zeros[1:], strict=True) if not is_zero}
        caches = list(filter(None, kept))
        if len(caches) != 1:
            return None
        # A mask that takes whole vectors from a wide array writes them. A fill is no vector.
        are_flat = [caches[0].axis in axes for axes in repeated]
        return caches[0] if len(kept) == 1 or are_flat == [True, False, False] else None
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


def growth(node: Node, source: Var, before: CacheForm, output: Var, after: CacheForm) -> Fraction:
    """Of a cache's positions through a step. They are taken to be its longest axis."""
    old, new = removed(source.shape, before.axis), removed(output.shape, after.axis)
    if node.name in RESHAPES or compat.is_symbolic(old, new):
        return Fraction(1)
    return Fraction(max(new, default=1), max((*old, 1)))
