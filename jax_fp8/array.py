"""The scaled FP8 array."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from jax_fp8 import compat, formats, leaf_changes
from jax_fp8.arithmetic import WideArithmetic
from jax_fp8.blocks import Block, Shape, broadcast_block, inverse, other_axes, permuted
from jax_fp8.cache_form import CacheForm
from jax_fp8.operand import Operand
from jax_fp8.primitives.frozen import freeze
from jax_fp8.primitives.quantize import Dequantize, dequantize
from jax_fp8.replay import replay
from jax_fp8.scale_checks import block_of_rank, check_fit, scale_of_rank
from jax_fp8.stand_ins import is_rewriting
from jax_fp8.storage import Memo, Storage, StoredSpec

# Version 2 marks a cache. Other arrays are still written as version 1, which every release reads.
_PICKLE_VERSION, _CACHE_PICKLE_VERSION = 1, 2
_LEAVES_CHANGED = (
    "If the leaves were sliced, joined or sharded, use q[...], jax_fp8.concatenate or "
    "jax_fp8.shardings instead"
)
_LEAF_KEYS = jax.tree_util.GetAttrKey("data"), jax.tree_util.GetAttrKey("scale")


@jax.tree_util.register_pytree_with_keys_class
class Fp8Array(WideArithmetic):
    """Stands for `data * scale` as an array of `dtype`.

    `block` has an entry for each trailing axis: a size, or None for the whole axis. Further leading
    axes have block 1. With `block=None`, the scale must broadcast against the data.

    The pytree's leaves are the data and the scale as they are stored. `prepack` and `.T` change
    that order; `.data`, `.scale` and `.block` always read in logical order.

    Indexing and the methods that rearrange it give an Fp8Array, or a wide array if every element
    would need a scale of its own. Arithmetic gives a wide array.
    """

    # `_source` is the traced array that this was quantized from, for derivatives only.
    __slots__ = ("_data", "_memo", "_scale", "_source", "_storage")

    def __init__(
        self,
        data: ArrayLike,
        scale: ArrayLike,
        block: Sequence[int | None] | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        codes = jnp.asarray(data)
        formats.checked(codes.dtype, formats.FP8, "the data's dtype")
        sizes = None if block is None else block_of_rank(block, codes.ndim)
        wide = formats.checked(dtype, formats.WIDE, "dtype")
        self._fill(codes, scale_of_rank(scale, codes.shape, sizes), Storage.of(sizes, (), wide))

    def _fill(
        self, data: Any, scale: Any, storage: Storage, memo: Memo | None = None
    ) -> "Fp8Array":
        self._data, self._scale, self._storage = data, scale, storage
        self._memo = leaf_changes.new_memo(storage, data) if memo is None else memo
        self._source: Array | None = None
        return self

    def tree_flatten(self) -> tuple[Any, Any]:
        """Runs on every call of a jitted function, so it makes no keys."""
        if self._memo.compared_specs:
            self._memo.note_flattening()
        return (self._data, self._scale), (self._storage, self._memo)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        leaves, static = self.tree_flatten()
        return tuple(zip(_LEAF_KEYS, leaves, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Fp8Array":
        data, scale = leaves
        # Version 0.1's static part was (block, order, dtype), and a pickled treedef may hold it.
        storage, memo = static if len(static) == 2 else (Storage.of(*static), Memo(None))
        storage, memo, scale = leaf_changes.read_leaves(storage, memo, data, scale)
        return cls.__new__(cls)._fill(data, scale, storage, memo)

    def __getstate__(self) -> tuple[Any, ...]:
        self._storage.raise_fault()
        block, order, dtype, _, is_cache = self._storage
        version = _CACHE_PICKLE_VERSION if is_cache else _PICKLE_VERSION
        return version, self._data, self._scale, block, order, dtype.name

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] not in (_PICKLE_VERSION, _CACHE_PICKLE_VERSION):
            raise ValueError(f"this Fp8Array was pickled in format {state[0]}; upgrade jax_fp8")
        version, data, scale, block, order, dtype = state
        is_cache = version == _CACHE_PICKLE_VERSION
        self._fill(data, scale, Storage.of(block, order, np.dtype(dtype), is_cache))

    @property
    def _axes(self) -> tuple[int, ...]:
        """The logical axis at each stored axis."""
        fault = self._storage.fault
        if fault is not None and fault.hides_axes:
            raise ValueError(fault.message)
        if self.ndim < len(self._storage.order):
            raise ValueError(leaf_changes.LOST_AXIS)
        return self._storage.full_order(self.ndim)

    def _in_logical_order(self, leaf: Array) -> Array:
        return leaf.transpose(inverse(self._axes)) if self._storage.order else leaf

    @property
    def data(self) -> Array:
        return self._in_logical_order(self._data)

    @property
    def scale(self) -> Array:
        return self._in_logical_order(self._scale)

    @property
    def block(self) -> Block | None:
        stored = self._storage.full_block(self.ndim)
        return None if stored is None else permuted(stored, inverse(self._axes))

    @property
    def shape(self) -> Shape:
        return permuted(self._data.shape, inverse(self._axes))

    @property
    def ndim(self) -> int:
        return len(self._data.shape)

    @property
    def size(self) -> int:
        return math.prod(self._data.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._storage.dtype

    @property
    def sharding(self) -> Any:
        """The data's, along the logical axes."""
        stored = self._data.sharding
        if not self._storage.order or not isinstance(stored, jax.sharding.NamedSharding):
            return stored
        entries = permuted(compat.padded_spec(stored.spec, self.ndim), inverse(self._axes))
        return stored.update(spec=stored.spec.update(partitions=entries))

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in (self._data, self._scale))

    @property
    def T(self) -> "Fp8Array":
        """The axes reversed. Nothing is copied."""
        return self.transpose()

    def transpose(self, *axes: Any) -> "Fp8Array":
        """As an array's. Nothing is copied."""
        # An empty array of the same rank checks the axes, and shows where each one goes.
        moved = np.empty(range(self.ndim)).transpose(*axes).shape
        order = permuted(inverse(moved), self._axes)
        storage = Storage.of(self._storage.block, order, self.dtype, self._storage.is_cache)
        result = self._with_storage(storage._replace(fault=self._storage.fault))
        result._source = None if self._source is None else self._source.transpose(moved)
        return result

    def astype(self, dtype: DTypeLike) -> "Fp8Array | Array":
        """To bf16, f16 or f32 it changes only what the array stands for. Nothing is copied."""
        wanted = jax.dtypes.canonicalize_dtype(dtype)
        if not formats.is_wide(wanted):
            return self.dequantize().astype(wanted)
        result = self._with_storage(self._storage._replace(dtype=wanted))
        result._source = None if self._source is None else self._source.astype(wanted)
        return result

    def _with_storage(self, storage: Storage) -> "Fp8Array":
        memo = leaf_changes.new_memo(storage, self._data, self._memo.placement)
        return Fp8Array.__new__(Fp8Array)._fill(self._data, self._scale, storage, memo)

    def reshape(self, *shape: Any, **options: Any) -> "Fp8Array | Array":
        """As an array's. Blocks that the new axes cut through become smaller."""
        return rearranged(lambda x: x.reshape(*shape, **options), [self])

    def __getitem__(self, index: Any) -> "Fp8Array | Array":
        """As a JAX array's. Only the elements that are taken are copied."""
        return self if index is Ellipsis else rearranged(lambda x: x[index], [self])

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator["Fp8Array | Array"]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        """Like any object's, so that `if weight:` asks whether there is one."""
        return True

    def dequantize(self, dtype: DTypeLike | None = None) -> Array:
        """Multiplies in f32 and rounds once, to `dtype` or else to `.dtype`."""
        wanted = self.dtype if dtype is None else np.dtype(dtype)
        wide = wanted if formats.is_wide(wanted) else formats.F32
        value = dequantize(to_operand(self).replace(dtype=wide))
        if self._source is not None:
            value = straight_through(value, self._source.astype(wide))
        return value.astype(wanted)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dequantize(), dtype)

    def __jax_array__(self) -> "Array | Fp8Array":
        """Lets `jax.numpy` take the array, widened. Under `rewrite` that folds away again."""
        # JAX's `x @ q` asks for this too. Given no array, it defers to `__rmatmul__`.
        caller = sys._getframe(1)
        if (
            caller.f_code.co_name.endswith("_matmul")
            and "array_methods" in caller.f_code.co_filename
        ):
            return self
        value = self.dequantize()
        if isinstance(value, jax.core.Tracer) and not is_rewriting():
            warnings.warn(
                "jax.numpy is widening a whole Fp8Array, on every call. Wrap the function in "
                "jax_fp8.rewrite to keep it in FP8, or call .dequantize() if that is meant.",
                stacklevel=2,
            )
        return value

    def __matmul__(self, other: Any) -> Array:
        from jax_fp8.ops.products import matmul  # The products take Fp8Arrays.

        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Array:
        from jax_fp8.ops.products import matmul

        return matmul(other, self)

    def __repr__(self) -> str:
        are_arrays = hasattr(self._data, "dtype") and hasattr(self._scale, "dtype")
        if not are_arrays or self._storage.fault or len(self._storage.order) > self.ndim:
            return f"Fp8Array(data={self._data!r}, scale={self._scale!r})"
        scale = list(permuted(self._scale.shape, inverse(self._axes)))
        stored = f", stored as axes {self._axes}" if self._storage.order else ""
        kind = ", a cache" if self._storage.is_cache else ""
        return (
            f"Fp8Array({self._data.dtype}{list(self.shape)}, scale={self._scale.dtype}{scale}, "
            f"block={self.block}, dtype={self.dtype}{stored}{kind})"
        )


def is_fp8_array(x: Any) -> bool:
    return isinstance(x, Fp8Array)


@jax.custom_jvp
def straight_through(value: Array, source: Array) -> Array:
    """`value`, with the derivative of `source`."""
    return value


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[1]))


def to_operand(q: Fp8Array) -> Operand:
    """Checks the array, whose leaves a tree operation may have changed, and stops gradients."""
    order, block = stored_order(q), q._storage.full_block(q.ndim)
    data, scale = jnp.asarray(q._data), jnp.asarray(q._scale)
    formats.checked(data.dtype, formats.FP8, "an Fp8Array's data")
    formats.checked(scale.dtype, formats.SCALES, "an Fp8Array's scale")
    try:
        check_fit(scale.shape, data.shape, block)
    except ValueError as error:
        raise ValueError(f"{error}. {_LEAVES_CHANGED}") from None
    if q._source is None:
        freeze((data, scale))
    else:
        data, scale = lax.stop_gradient((data, scale))
    sizes = broadcast_block(scale.shape) if block is None else block
    return Operand(data, scale, None, sizes, order, q.dtype)


def cache_form(q: Fp8Array) -> CacheForm | None:
    """None for an ordinary array, and for a cache whose vectors were mapped or reshaped away."""
    block = q.block if q._storage.is_cache else None
    if block is None or None not in block:
        return None
    return CacheForm(block.index(None), q._data.dtype)


def stand_in(q: Fp8Array) -> Array:
    """The wide array that a function sees in its place under `rewrite`."""
    form = cache_form(q)
    return Dequantize(None if form is None else form.axis).bind(to_operand(q))[0]


def from_operand(
    operand: Operand, *, has_block: bool, source: Any = None, is_cache: bool = False
) -> Fp8Array:
    block = operand.block if has_block else None
    storage = Storage.of(block, operand.order, operand.dtype, is_cache)
    memo = leaf_changes.new_memo(
        storage, operand.data, leaf_changes.explicit_placement(operand.data)
    )
    q = Fp8Array.__new__(Fp8Array)._fill(operand.data, operand.scale, storage, memo)
    q._source = source if isinstance(source, jax.core.Tracer) else None
    return q


def source_of(q: Fp8Array) -> Array | None:
    return q._source


def stored_order(q: Fp8Array) -> tuple[int, ...]:
    """The logical axis at each axis of the pytree's leaves."""
    q._storage.raise_fault()
    return q._axes


def with_placements(q: Fp8Array, data: Any, scale: Any, stored_spec: StoredSpec) -> Fp8Array:
    """The same tree with shardings or specs for leaves, which are known to be in stored order."""
    return Fp8Array.__new__(Fp8Array)._fill(data, scale, q._storage, Memo(None, spec=stored_spec))


def from_stored(
    data: ArrayLike,
    scale: ArrayLike,
    block: Block | None,
    order: Sequence[int],
    dtype: DTypeLike,
    is_cache: bool = False,
) -> Fp8Array:
    """The inverse of flattening: axis i of `data`, `scale` and `block` is logical `order[i]`."""
    q = Fp8Array(data, scale, block, dtype)
    if sorted(order) != list(range(q.ndim)):
        raise ValueError(f"{tuple(order)} is not an order of {q.ndim} axes")
    return q._with_storage(Storage.of(q._storage.block, tuple(order), q.dtype, is_cache))


def packed_order(ndim: int, contracting_axes: int | Sequence[int]) -> tuple[int, ...]:
    contracting = sorted(normalize_axis_tuple(contracting_axes, ndim, "contracting_axes"))  # type: ignore[arg-type]
    return (*other_axes(ndim, contracting), *contracting)


def _as_cache(x: Operand) -> Fp8Array | None:
    """A rearranged cache is one too, if its scales still belong to vectors along one axis."""
    long_axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    shared = [axis for axis in long_axes if x.block[x.order.index(axis)] != 1]
    if len(shared) != 1 or x.scale_varies_along(shared):
        return None
    held = CacheForm(shared[0], x.data.dtype).holding(x)
    return from_operand(held, has_block=True, is_cache=True)


def rearranged(function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """A JAX function that only moves elements, applied to the data and scales of any Fp8Arrays."""
    quantized = [x for x in arrays if is_fp8_array(x)]
    if not quantized:
        return function(*arrays)
    has_block = any(q.block is not None for q in quantized)
    was_dense = any(q._scale.shape == q._data.shape for q in quantized)
    are_caches = all(q._storage.is_cache for q in quantized)

    def finish(result: Operand | Array, source: Array | None = None) -> Fp8Array | Array:
        if isinstance(result, Operand):
            assert result.scale is not None
            if are_caches and (cache := _as_cache(result)) is not None:
                return cache
            is_dense = result.scale.shape == result.stored_shape and 0 not in result.shape
            if was_dense or not is_dense:
                needs_block = has_block or not set(result.block) <= {1, None}
                return from_operand(result.taken(), has_block=needs_block, source=source)
            result = dequantize(result)
        return result if source is None else straight_through(result, source)

    results = replay(function, [to_operand(x) if is_fp8_array(x) else x for x in arrays])
    if all(q._source is None for q in quantized):
        return jax.tree.map(finish, results, is_leaf=lambda x: isinstance(x, Operand))
    sources = function(*(x.dequantize() if is_fp8_array(x) else x for x in arrays))
    return jax.tree.map(lambda source, result: finish(result, source), sources, results)
