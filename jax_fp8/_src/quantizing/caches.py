"""`quantize_cache` and `quantize_cache_like`: KV caches that `rewrite` writes to in place."""

from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_fp8._src.analysis.cache_reads import Read, find_reads
from jax_fp8._src.array.fp8_array import Fp8Array, cache_form, from_operand, is_fp8_array, stand_in
from jax_fp8._src.core import compat, formats
from jax_fp8._src.core.blocks import replaced
from jax_fp8._src.core.stand_ins import is_rewriting, original
from jax_fp8._src.ir.arguments import arguments_of
from jax_fp8._src.ir.graph import Graph
from jax_fp8._src.ir.program import Program
from jax_fp8._src.ops.sharding import shardings
from jax_fp8._src.primitives.cache_form import CacheForm
from jax_fp8._src.quantizing.key_offsets import Keys, find_offsets
from jax_fp8._src.quantizing.running import trace_to_repeat
from jax_fp8._src.rewrite.respelling.respell import respell

_NEEDS_THE_STEP = (
    "quantize_cache needs one step of the model, to find its keys and values: call "
    "quantize_cache(cache, step, *args), with cache among the args, as in "
    "quantize_cache(cache, step, params, tokens, cache, 0). To take every floating array as it is, "
    "with no offsets, call quantize_cache(cache, None). A format is given as dtype=."
)


def quantize_cache(
    cache: Any,
    fn: Callable[..., Any] | EllipsisType | None = ...,
    /,
    *args: Any,
    dtype: DTypeLike | None = None,
    axis: int = -1,
    **kwargs: Any,
) -> Any:
    """`cache`, with its keys and values as Fp8Arrays that take writes. The rest is untouched.

    `fn(*args, **kwargs)` is one step of the model, and `cache` is one of its arguments. What
    attention reads as keys or values is converted, and keys get an offset for each head and
    channel from the step's own keys. An abstract array in `cache` stands for zeros, so the wide
    cache need never exist. With `fn=None`, each floating array is converted, with no offset.

    Each vector along `axis` has a scale of its own. `dtype` defaults to e3m4 on a CPU, and to
    e4m3fn elsewhere.
    """
    if isinstance(fn, type) or not (fn is None or callable(fn)):
        raise TypeError(_NEEDS_THE_STEP)
    codes = None if dtype is None else formats.checked(dtype, formats.FP8, "dtype")
    if fn is not None:
        return _by_step(cache, fn, args, kwargs, codes, axis)
    if args or kwargs:
        raise TypeError("quantize_cache got arguments for the step, but None for the step")

    def convert(path: Any, leaf: Any) -> Any:
        if not is_fp8_array(leaf) and not _is_wide_array(leaf):
            return leaf
        form = _form(_name(path), leaf, codes, axis)
        if is_fp8_array(leaf) and cache_form(leaf) == form:
            return leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.eval_shape(lambda x: _converted(x, form, None), leaf)
        return _as_seen(_converted(leaf, form, None))

    return jax.tree.map_with_path(convert, cache, is_leaf=is_fp8_array)


def quantize_cache_like(cache: Any, like: Any) -> Any:
    """`cache`, with the formats and the offsets of `like`, which `quantize_cache` made.

    Nothing is run. The capacity and the batch may differ, and an abstract array stands for zeros.
    """

    def convert(path: Any, model: Any, leaf: Any) -> Any:
        model = original(model)
        form = cache_form(model) if is_fp8_array(model) else None
        if form is None:
            return _concrete(leaf)
        shape = getattr(leaf, "shape", ())
        if len(shape) != model.ndim or shape[form.axis] != model.shape[form.axis]:
            raise ValueError(f"{_name(path)} has shape {shape}, but like has {model.shape} there")
        form, offset = _form(_name(path), leaf, form.dtype, form.axis), model.offset
        for axis, size in enumerate(shape):
            if offset is not None and offset.shape[axis] not in (1, size):
                first = lax.slice_in_dim(_unsplit(offset), 0, 1, axis=axis)
                offset = jnp.broadcast_to(first, replaced(offset.shape, axis, size))
        # Donating either cache must not delete the other's offset.
        return _as_seen(_converted(leaf, form, None if offset is None else jnp.copy(offset)))

    return jax.tree.map_with_path(convert, like, cache, is_leaf=is_fp8_array)


def _by_step(
    cache: Any, fn: Callable[..., Any], args: Any, kwargs: Any, codes: np.dtype | None, axis: int
) -> Any:
    pairs, tree = jax.tree.flatten_with_path(cache, is_leaf=is_fp8_array)
    leaves, first = [leaf for _, leaf in pairs], _first_position(cache, (args, kwargs))
    traced = trace_to_repeat(fn, args, kwargs)
    graph = Graph(traced.jaxpr, keeps_derivatives=False)
    sources = arguments_of(traced, args, kwargs)
    # For each of the graph's inputs that is an array of the cache, its place among the leaves.
    places = {
        var: source.position - first
        for var, source in zip(graph.inputs, sources, strict=True)
        if source and source.position is not None and 0 <= source.position - first < len(leaves)
    }
    wide = [var for var, i in places.items() if _is_wide_array(leaves[i])]
    # The format makes no difference to that, and nor does the axis to what is read as keys.
    respell(graph, {x: CacheForm(len(x.shape) - 1, formats.E3M4) for x in wide if x.shape})
    reads = find_reads(Program(graph, sources), wide)
    if not reads and not any(is_fp8_array(original(leaf)) for leaf in leaves):
        raise ValueError(
            "the step has no attention that reads an array of this cache as its keys or values, "
            "with only moves and writes before that, and nothing else that computes with it. "
            "To convert every floating array all the same, call quantize_cache(cache, None)"
        )
    forms = {}
    for var, read in reads.items():
        name, leaf = _name(pairs[places[var]][0]), leaves[places[var]]
        forms[var] = _form(name, leaf, codes, _vector_axis(name, leaf, read, axis))

    def convert_all(others: Mapping[int, Any]) -> list[Any]:
        def inputs_with(offsets: Mapping[Any, Array]) -> list[Any]:
            values = {var: others.get(i) for i, var in enumerate(graph.inputs)}
            values |= {var: _concrete(x) for var, x in own.items() if var not in forms}
            values |= {x: _converted(own[x], form, offsets.get(x)) for x, form in forms.items()}
            return list(values.values())

        keys = [Keys(var, forms[var], read) for var, read in reads.items() if read.is_key]
        offsets = find_offsets(graph, keys, inputs_with)
        converted = {
            places[var]: _converted(own[var], form, offsets.get(var)) for var, form in forms.items()
        }
        return [converted[i] if i in converted else _concrete(x) for i, x in enumerate(leaves)]

    given = list(zip(graph.inputs, traced.args, strict=True))
    own = {var: x for var, x in given if var in places}
    others = {i: x for i, (var, x) in enumerate(given) if var not in places}
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in others.values()):
        planned = {}
        for var, form in forms.items():
            offset = Keys(var, form, reads[var]).no_offset() if reads[var].is_key else None
            planned[places[var]] = jax.eval_shape(
                lambda x, form=form, offset=offset: _converted(x, form, offset), own[var]
            )
        return jax.tree.unflatten(tree, [planned.get(i, leaf) for i, leaf in enumerate(leaves)])
    return jax.tree.unflatten(tree, map(_as_seen, convert_all(others)))


def _first_position(cache: Any, arguments: Any) -> int:
    """Of the cache's leaves, among those of the arguments."""
    parts = jax.tree.leaves(arguments, is_leaf=lambda x: x is cache or is_fp8_array(x))
    found = [i for i, part in enumerate(parts) if part is cache]
    if len(found) != 1:
        raise ValueError(
            "that very cache must be among the step's arguments once, as in quantize_cache(cache, "
            f"step, params, tokens, cache, 0); it is there {len(found)} times"
        )
    return found[0]


def _name(path: Any) -> str:
    return f"cache{jax.tree_util.keystr(path)}"


def _is_wide_array(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    return is_array and formats.is_floating(leaf.dtype) and not formats.is_fp8(leaf.dtype)


def _vector_axis(name: str, leaf: Any, read: Read, axis: int) -> int:
    """Some models hold their keys transposed, and their values not."""
    channels = sorted(read.channels - read.positions)
    if axis in channels or axis + leaf.ndim in channels:
        return axis
    if axis != -1:
        raise ValueError(f"attention reads vectors of {name} along axis {channels[-1]}, not {axis}")
    return channels[-1]


def _form(name: str, leaf: Any, codes: np.dtype | None, axis: int) -> CacheForm:
    if not -leaf.ndim <= axis < leaf.ndim:
        raise ValueError(f"{name} has shape {leaf.shape}, and so no vectors along axis {axis}")
    formats.checked(jax.dtypes.canonicalize_dtype(leaf.dtype), formats.WIDE, f"the dtype of {name}")
    if codes is None:
        is_placed = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        platform = next(iter(leaf.devices())).platform if is_placed else jax.default_backend()
        codes = formats.E3M4 if platform == "cpu" else formats.E4M3FN
    return CacheForm(axis % leaf.ndim, codes)


def _converted(leaf: Any, form: CacheForm, offset: Array | None) -> Fp8Array:
    def empty(offset: Array | None) -> Fp8Array:
        zeros = form.zeros(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), offset)
        return from_operand(zeros, has_block=True, is_cache=True)

    if isinstance(leaf, jax.ShapeDtypeStruct):
        if leaf.sharding is None:
            return empty(offset)
        placed = shardings(jax.eval_shape(empty, offset), leaf.sharding)
        return jax.jit(empty, out_shardings=placed)(offset)
    values = leaf.dequantize() if is_fp8_array(leaf) else jnp.asarray(leaf)
    q = from_operand(form.quantize(values, offset), has_block=True, is_cache=True)
    is_on_mesh = not isinstance(values, jax.core.Tracer) and isinstance(
        values.sharding, jax.NamedSharding
    )
    is_traced = isinstance(offset, jax.core.Tracer)
    if offset is not None and is_on_mesh and not is_traced:
        return jax.device_put(q, shardings(q, values.sharding))
    return q


def _unsplit(x: Array) -> Array:
    return compat.placed_as(x, (None,) * x.ndim)


def _concrete(leaf: Any) -> Any:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)


def _as_seen(x: Any) -> Any:
    """Under `rewrite`, a function sees a cache as an ordinary array."""
    return stand_in(x) if is_fp8_array(x) and is_rewriting() else x
