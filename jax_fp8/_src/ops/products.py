"""Drop-ins for JAX's products. Each replays its JAX namesake with our dot in place of XLA's."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_fp8._src.array.derivatives import straight_through
from jax_fp8._src.array.fp8_array import Fp8Array, source_of, to_operand
from jax_fp8._src.core import recipes
from jax_fp8._src.core.blocks import replaced
from jax_fp8._src.core.formats import F32, FLOATS, is_fp8, is_one_of, is_wide
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.precision import allows_quantizing
from jax_fp8._src.core.recipes import Recipe
from jax_fp8._src.core.stand_ins import original
from jax_fp8._src.primitives.contraction import DOTS, LHS, RHS, Contraction, as_group_sizes
from jax_fp8._src.primitives.dot import Dot, DotArgs
from jax_fp8._src.primitives.frozen import freeze
from jax_fp8._src.primitives.offsets import bind_dot
from jax_fp8._src.primitives.quantize import dequantize
from jax_fp8._src.primitives.replay import as_array, replay

RecipeLike = Recipe | str | None


def _hashable(value: Any) -> Any:
    """Nested lists and arrays of axes as tuples, so that they can key jit's cache."""
    if isinstance(value, list | range | np.ndarray) or type(value) is tuple:
        return tuple(map(_hashable, value))
    return value


@dataclass(frozen=True)
class _Call:
    """A call to a JAX function, with its arrays left out at `positions`."""

    function: Callable[..., Array]
    args: tuple[Any, ...]
    positions: tuple[int, ...]
    options: tuple[tuple[str, Any], ...]
    recipe: Recipe | None

    def __call__(self, *arrays: Array) -> Array:
        given = dict(zip(self.positions, arrays, strict=True))
        options = dict(self.options)
        if isinstance(options.get("optimize"), tuple):
            options["optimize"] = list(options["optimize"])
        return self.function(*(given.get(i, arg) for i, arg in enumerate(self.args)), **options)


def _dot_for(eqn: Any, recipe: Recipe | None, has_fp8: bool, weight_is_lhs: bool) -> Dot | None:
    """Our dot for a dot equation, or None if it stays JAX's."""
    contraction, dtype = Contraction.of_equation(eqn), eqn.outvars[0].aval.dtype
    operands = [var.aval for var in eqn.invars[:2]]
    if contraction is None or not all(
        is_one_of(x.dtype, FLOATS) for x in (eqn.outvars[0].aval, *operands)
    ):
        return None
    quantizes = allows_quantizing(contraction.precision) and all(each.ndim for each in operands)
    if not quantizes or (recipe is None and has_fp8):
        return Dot(contraction, dtype)
    chosen = recipe or recipes.NAMED["rowwise"]
    weight = LHS if weight_is_lhs else RHS
    return Dot(contraction, dtype).under(chosen, weight, by_default=recipe is None)


def _our_dot(
    recipe: Recipe | None, has_fp8: bool, eqn: Any, inputs: Sequence[Any], positions: Sequence[int]
) -> list[Array] | None:
    if eqn.primitive.name not in DOTS:
        return None
    # The later argument is the weight, and einsum may swap a product's operands.
    op = _dot_for(eqn, recipe, has_fp8, weight_is_lhs=positions[LHS] > positions[RHS])
    if op is None:
        return None
    lhs, rhs = (x if isinstance(x, Operand) else Operand.of(jnp.asarray(x)) for x in inputs[:2])
    group_sizes = as_group_sizes(inputs[2]) if op.contraction.grouped else None
    return bind_dot(op, DotArgs(lhs, rhs, group_sizes))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run(call: _Call, has_fp8: bool, *values: Any) -> Array:
    avals = [each.aval() if isinstance(each, Operand) else jax.typeof(each) for each in values]
    # A bare FP8 array stands for the dtype of the wide operands.
    wide = [aval.dtype for aval in avals if is_wide(aval.dtype) and not aval.weak_type]
    dtype = jnp.result_type(*wide) if wide else F32
    args = [
        Operand.of(x).replace(dtype=dtype) if is_fp8(aval.dtype) else x
        for x, aval in zip(values, avals, strict=True)
    ]
    return as_array(replay(call, args, functools.partial(_our_dot, call.recipe, has_fp8)))


def _product(
    function: Callable[..., Array],
    args: Sequence[Any],
    positions: Sequence[int],
    recipe: RecipeLike,
    **options: Any,
) -> Array:
    arrays = [original(args[i]) for i in positions]
    for x in arrays:
        if not isinstance(
            x, Fp8Array | jax.Array | np.ndarray | np.generic | int | float | complex
        ):
            raise TypeError(
                f"{function.__name__} takes arrays or Fp8Arrays; got {type(x).__name__}"
            )
    call = _Call(
        function,
        tuple(None if i in positions else _hashable(arg) for i, arg in enumerate(args)),
        tuple(positions),
        tuple((name, _hashable(value)) for name, value in options.items()),
        None if recipe is None else recipes.resolve(recipe),
    )
    bare = [x for x in arrays if is_fp8(getattr(x, "dtype", None))]
    freeze(bare)
    values = [to_operand(x) if isinstance(x, Fp8Array) else x for x in arrays]
    run = functools.partial(_run, call, bool(bare) or any(isinstance(x, Operand) for x in values))
    sources = [source_of(x) if isinstance(x, Fp8Array) else None for x in arrays]
    if all(source is None for source in sources):
        return run(*values)
    return _with_sources(run, values, sources)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_sources(run: Callable[..., Array], values: list[Any], sources: list[Any]) -> Array:
    """A product of arrays that were quantized from `sources`, which receive their derivatives."""
    return run(*values)


@functools.partial(_with_sources.defjvp, symbolic_zeros=True)
def _with_sources_jvp(run: Callable[..., Array], primals: Any, tangents: Any) -> Any:
    (values, sources), (value_tangents, source_tangents) = primals, tangents
    result, terms = _with_sources(run, values, sources), []
    wide = [
        value if source is None else straight_through(dequantize(value), source)
        for value, source in zip(values, sources, strict=True)
    ]
    for i, source in enumerate(sources):
        tangent = value_tangents[i] if source is None else source_tangents[i]
        if isinstance(tangent, Operand | jax.custom_derivatives.SymbolicZero):
            continue
        _, term = jax.jvp(lambda x, i=i: run(*replaced(wide, i, x)), (wide[i],), (tangent,))
        terms.append(term)
    return result, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)


def dot(
    a: Any,
    b: Any,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    recipe: RecipeLike = None,
    **options: Any,
) -> Array:
    """`jnp.dot` on Fp8Arrays, FP8 arrays and wide arrays.

    With no `recipe`, two wide operands are quantized by "rowwise", and if one is FP8 already the
    other is used as it is. A recipe quantizes every wide operand. Other `options`, such as
    `out_sharding`, are JAX's.
    """
    options |= {"precision": precision, "preferred_element_type": preferred_element_type}
    return _product(jnp.dot, (a, b), (0, 1), recipe, **options)


def matmul(
    a: Any,
    b: Any,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    recipe: RecipeLike = None,
    **options: Any,
) -> Array:
    """`jnp.matmul`, with operands and `recipe` as in `dot`."""
    options |= {"precision": precision, "preferred_element_type": preferred_element_type}
    return _product(jnp.matmul, (a, b), (0, 1), recipe, **options)


def einsum(subscripts: Any, /, *operands: Any, recipe: RecipeLike = None, **options: Any) -> Array:
    """`jnp.einsum`, with operands and `recipe` as in `dot`. The later operand is the weight."""
    args = (subscripts, *operands)
    positions = range(1, len(args)) if isinstance(subscripts, str) else range(0, len(args) - 1, 2)
    return _product(jnp.einsum, args, positions, recipe, **options)


def dot_general(
    lhs: Any,
    rhs: Any,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    recipe: RecipeLike = None,
    **options: Any,
) -> Array:
    """`lax.dot_general`, with operands and `recipe` as in `dot`."""
    args = (lhs, rhs, dimension_numbers, precision, preferred_element_type)
    return _product(lax.dot_general, args, (0, 1), recipe, **options)


def ragged_dot(
    lhs: Any,
    rhs: Any,
    group_sizes: Array,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Array | None = None,
    out_sharding: Any = None,
    *,
    recipe: RecipeLike = None,
    **options: Any,
) -> Array:
    """`lax.ragged_dot`, with operands and `recipe` as in `dot`. Each group has its own scales."""
    args = (lhs, rhs, group_sizes, precision, preferred_element_type, group_offset, out_sharding)
    positions = (0, 1, 2) if group_offset is None else (0, 1, 2, 5)
    return _product(lax.ragged_dot, args, positions, recipe, **options)
