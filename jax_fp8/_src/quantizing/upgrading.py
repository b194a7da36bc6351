"""`upgrade`: reads a tree that Orbax stored for jax_fp8 0.2 or 0.1.

Those releases' leaves were FP8 data and a scale, by default with the contracted axes last. Orbax
kept neither that order nor the block, so both are worked out again from the model and the recipe.
"""

from collections.abc import Callable
from typing import Any

import jax

from jax_fp8._src.array.fp8_array import Fp8Array, cache_form, from_held, is_fp8_array
from jax_fp8._src.array.held import Held
from jax_fp8._src.core import recipes
from jax_fp8._src.core.blocks import other_axes, permuted
from jax_fp8._src.core.recipes import Recipe, Spec
from jax_fp8._src.ir.tracing import is_array, trace
from jax_fp8._src.primitives.contraction import LHS, RHS
from jax_fp8._src.quantizing.weights import Weight, block_of, named_leaves, roles_of


def upgrade(
    restored: Any,
    fn: Callable[..., Any],
    params: Any,
    /,
    *args: Any,
    recipe: Recipe | str = "rowwise",
    prepack: bool = True,
    **kwargs: Any,
) -> Any:
    """Today's tree, from what Orbax restores with no target of one that 0.2 or 0.1 stored.

    The other arguments are those that `quantize_params` was given. `params` may be abstract: only
    its structure, shapes and dtypes are read. Whatever is FP8 in the stored tree stays so, bit for
    bit. For an array that was FP8 already, such as a cache, `params` has an Fp8Array of its block.
    """
    spec = recipes.resolve(recipe).weight
    paths, leaves, tree = named_leaves(params)
    weights = _weights_as_then(fn, params, args, kwargs)
    stored = dict(zip(*named_leaves(restored)[:2], strict=True))

    def upgraded(position: int, path: str, like: Any) -> Any:
        data, scale = (f"{path}/{key}".removeprefix("/") for key in ("data", "scale"))
        if data in stored and scale in stored:
            try:
                pair = stored.pop(data), stored.pop(scale)
                return _array(*pair, like, weights.get(position), spec, prepack)
            except (TypeError, ValueError) as error:
                raise ValueError(f"cannot upgrade {path!r}: {error}") from None
        if path not in stored:
            if is_array(like) or is_fp8_array(like):
                raise ValueError(f"the stored tree has no {path!r}, as 0.2 or 0.1 would store it")
            return like
        leaf = stored.pop(path)
        if hasattr(like, "shape") and getattr(leaf, "shape", ()) != like.shape:
            shapes = f"{getattr(leaf, 'shape', ())}, but params has {like.shape}"
            raise ValueError(f"the stored {path!r} has shape {shapes}")
        return leaf

    result = tree.unflatten(map(upgraded, range(len(leaves)), paths, leaves))
    if stored:
        raise ValueError(f"params has no place for the stored {min(stored)!r}")
    return result


def _weights_as_then(
    fn: Callable[..., Any], params: Any, args: Any, kwargs: Any
) -> dict[int, Weight]:
    """By position among the leaves. Either operand of a dot could be one; its first dot counts."""
    traced = trace(fn, (params, *args), kwargs)
    roles = roles_of(traced, (params, *args), kwargs)
    weights: dict[int, Weight] = {}

    def note(source: Any, use: str, contracting: tuple[int, ...], stacks: tuple[int, ...]) -> None:
        if source.is_declared and contracting and source.position not in weights:
            leaf = source.position, source.path, traced.inputs[source.position]
            weights[source.position] = Weight(*leaf, frozenset([use]), contracting, stacks)

    for dot in roles.operands.values():
        for side in (LHS, RHS):
            for view in dot.origins[side].views:
                contracting = view.source_axes(dot.factors.contracted(side))
                kept = view.source_axes(dot.factors.free(side))
                if view.altered_by is None:
                    stacks = other_axes(len(view.source.shape), (*kept, *contracting))
                    note(view.source, "dot", contracting, stacks)
    for source, uses in roles.uses.items():
        note(source, "gather", uses.vector_axes or (), ())
    return weights


def _array(
    data: Any, scale: Any, like: Any, weight: Weight | None, spec: Spec, packed: bool
) -> Fp8Array:
    is_cache = is_fp8_array(like) and cache_form(like) is not None
    if is_fp8_array(like):
        block = like.block
    elif weight is not None:
        block = block_of(weight, spec)
    else:
        raise ValueError(
            "it is stored as FP8, but the function does not use it as a weight. If it is a cache "
            "or was quantized by hand, give params an Fp8Array of the same block in its place"
        )
    last = weight.contracting if packed and weight is not None and not is_cache else ()
    order = (*other_axes(like.ndim, last), *last)
    advice = "pass the recipe and the prepack that the tree was made with"
    if data.shape != (shape := permuted(like.shape, order)):
        raise ValueError(f"its data has shape {data.shape}, and not {shape}; {advice}")
    try:
        sizes = block and permuted(block, order)
        wide = jax.dtypes.canonicalize_dtype(like.dtype)
        held = Held.of_stored(data, scale, sizes, order, wide, is_cache)
    except ValueError as error:
        raise ValueError(f"{error}; {advice}") from None
    return from_held(held.on_device())
