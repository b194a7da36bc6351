"""Arithmetic with zeros and ones, as the selection or the lookup that it stands for.

Zero times a NaN is then zero, so a slot that is cleared or overwritten forgets one.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.analysis.axes import Seen, flattened, made_by, new_view, origin, unsplit
from jax_fp8._src.core.blocks import other_axes
from jax_fp8._src.core.formats import BOOL
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.primitives.contraction import LHS, RHS, Contraction
from jax_fp8._src.rewrite.respelling.site import Site, Spelling


def _truth(site: Site, given: Seen) -> tuple[Seen, bool] | None:
    """The booleans that the zeros and ones come from, and whether a one stands for true."""
    node, seen = made_by(site.makers, given, "convert_element_type", "not", "sub")
    if node is None:
        return (seen, True) if seen.var.dtype == BOOL else None
    if node.name == "sub" and not _is_one(site, seen.input(node, 0)):
        return None
    if node.name == "not" and seen.var.dtype != BOOL:
        return None
    inner = _truth(site, seen.input(node, len(node.inputs) - 1))
    return inner and (inner[0], inner[1] == (node.name == "convert_element_type"))


def _is_one(site: Site, seen: Seen) -> bool:
    seen = origin(site.makers, seen)
    return not flattened(seen.view) and bool(site.known(seen.var) == 1)


def _masked(site: Site, product: Seen) -> tuple[Seen, Seen, Any] | None:
    """What a `mul` keeps, its zeros and ones, and their truth."""
    node = site.makers.get(product.var)
    for i in (1, 0) if node is not None and node.name == "mul" else ():
        assert node is not None
        if truth := _truth(site, product.input(node, i)):
            return product.input(node, 1 - i), product.input(node, i), truth
    return None


def _narrowed(mask: Array, seen: Seen, truth: Seen) -> Array:
    """Booleans of size 1 along each axis on which they do not depend."""
    own = set(flattened(truth.view))
    varies = [not own.isdisjoint(unsplit(group)) for group in seen.view]
    sizes = [size if is_so else 1 for size, is_so in zip(mask.shape, varies, strict=True)]
    return lax.slice(mask, [0] * mask.ndim, sizes) != 0


def cleared(site: Site, node: Node) -> Spelling | None:
    """`cache * mask`."""
    found = _masked(site, Seen(node.output, new_view(node.output.shape)))
    if found is None or not site.forms[found[0].var] or found[0].var.shape != node.output.shape:
        return None
    cache, mask, (truth, _) = found
    return Spelling(lambda x, m: jnp.where(_narrowed(m, mask, truth), x, 0), [cache.var, mask.var])


def blended(site: Site, node: Node) -> Spelling | None:
    """`cache * (1 - mask) + new * mask`."""
    total = Seen(node.output, new_view(node.output.shape))
    first, second = (_masked(site, total.input(node, i)) for i in (0, 1))
    if first is None or second is None:
        return None
    (kept, mask, (truth, sense)), (other, _, (same, other_sense)) = first, second
    if truth.key() != same.key() or sense == other_sense:
        return None

    def select(m: Array, x: Array, y: Array) -> Array:
        return jnp.broadcast_to(jnp.where(_narrowed(m, mask, truth), x, y), total.var.shape)

    return Spelling(select, [mask.var, kept.var, other.var])


def looked_up(site: Site, node: Node) -> Spelling | None:
    """A product with a one-hot matrix, as beam search reorders a cache."""
    contraction = Contraction.of_equation(node.eqn)
    side = LHS if site.forms[node.inputs[LHS]] else RHS
    form, cache, matrix = site.forms[node.inputs[side]], node.inputs[side], node.inputs[1 - side]
    if contraction is None or form is None or len(contraction.contracting[side]) != 1:
        return None
    (summed,), (hot,) = contraction.contracting[side], contraction.contracting[1 - side]
    if (
        summed == form.axis
        or cache.dtype != node.output.dtype
        or not _is_one_hot(site, matrix, hot)
    ):
        return None
    batch, own_batch = contraction.batch[side], contraction.batch[1 - side]

    def look_up(x: Array, one_hot: Array) -> Array:
        free, rows = other_axes(x.ndim, (*batch, summed)), contraction.free(1 - side, one_hot.ndim)
        x, one_hot = x.transpose(*batch, summed, *free), one_hot.transpose(*own_batch, *rows, hot)
        index = one_hot.argmax(-1)
        batches = jnp.indices(index.shape, sparse=True)[: len(batch)]
        is_found = lax.expand_dims(
            (one_hot != 0).any(-1), range(index.ndim, index.ndim + len(free))
        )
        taken = jnp.where(is_found, x[(*batches, index)], 0)
        places = range(len(batch), index.ndim)
        return taken if side == RHS else jnp.moveaxis(taken, places, range(-len(rows), 0))

    return Spelling(look_up, [cache, matrix])


def _is_one_hot(site: Site, matrix: Var, axis: int) -> bool:
    """Whether it compares a count along this axis with something that does not vary along it."""
    view = new_view(matrix.shape)
    truth = _truth(site, Seen(matrix, view))
    if truth is not None and not view[axis]:
        return True
    node = site.makers.get(truth[0].var) if truth and truth[1] else None
    if truth is None or node is None or node.name != "eq":
        return False
    sides = [origin(site.makers, truth[0].input(node, i)) for i in (0, 1)]
    along = [x for x in sides if set(flattened(x.view)) & set(unsplit(view[axis]))]
    if len(along) != 1 or flattened(along[0].view) != unsplit(view[axis]):
        return False
    counts = site.known(along[0].var)
    return counts is not None and len(set(np.ravel(counts).tolist())) == counts.size
