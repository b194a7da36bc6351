"""The scaled FP8 array."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_fp8._src.array import layouts
from jax_fp8._src.array.arithmetic import WideArithmetic
from jax_fp8._src.array.derivatives import straight_through, tied
from jax_fp8._src.array.encoding import Encoding
from jax_fp8._src.array.held import Held
from jax_fp8._src.core import formats, jax_internals
from jax_fp8._src.core.blocks import Block, Shape, inverse, permuted
from jax_fp8._src.core.formats import BYTE
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.scale_checks import block_of_rank, offset_of_rank, scale_of_rank
from jax_fp8._src.core.stand_ins import is_rewriting
from jax_fp8._src.primitives.cache_form import CacheForm
from jax_fp8._src.primitives.frozen import freeze
from jax_fp8._src.primitives.quantize import Dequantize, dequantize
from jax_fp8._src.primitives.replay import replay

# Version 1 held FP8 data in stored order, and version 2 a cache in the same way.
_PICKLE_VERSION = 3


@jax.tree_util.register_pytree_with_keys_class
class Fp8Array(WideArithmetic):
    """Stands for `data * scale + offset` as an array of `dtype`.

    `block` has an entry for each trailing axis: a size, or None for the whole axis. Further leading
    axes have block 1. With `block=None`, the scale must broadcast against the data. So must the
    offset, which is wide.

    The pytree's leaves are the data as `uint8`, the scale and any offset, in the array's own axes.

    Indexing and the methods that rearrange it give an Fp8Array, or a wide array if every element
    would need a scale of its own. Arithmetic gives a wide array.
    """

    # `_source` is the traced array that this was quantized from, for derivatives only.
    __slots__ = ("_held", "_source")
    __module__ = "jax_fp8.array"
    _held: Held
    _source: Array | None

    def __init__(
        self,
        data: ArrayLike,
        scale: ArrayLike,
        block: Sequence[int | None] | None = None,
        dtype: DTypeLike = jnp.float32,
        offset: ArrayLike | None = None,
    ) -> None:
        # NumPy sees FP8 as bytes without a copy. JAX makes one, which can wait.
        is_on_host = isinstance(data, np.ndarray) and formats.is_fp8(data.dtype)
        codes: Any = data if is_on_host else jnp.asarray(data)
        format = formats.checked(codes.dtype, formats.FP8, "the data's dtype")
        sizes = None if block is None else block_of_rank(block, codes.ndim)
        wide = formats.checked(dtype, formats.WIDE, "dtype")
        self._held = Held(
            jnp.asarray(codes.view(BYTE)) if is_on_host else codes,
            scale_of_rank(scale, codes.shape, sizes),
            Encoding.of(format, sizes, codes.shape, wide, has_offset=offset is not None),
            None if is_on_host else tuple(range(codes.ndim)),
            None if offset is None else offset_of_rank(offset, codes.shape),
        )
        self._source = None

    def tree_flatten(self) -> tuple[Any, Encoding]:
        """Runs on every call of a jitted function, so it makes no keys."""
        codes, scale, encoding, order, offset = self._held
        if order is not None:
            codes, scale, *_ = settled = self._held.settled()
            if not any(isinstance(leaf, jax.core.Tracer) for leaf in (codes, scale)):
                self._held = settled  # So that the copy is made once.
        return (codes, scale, offset) if encoding.has_offset else (codes, scale), encoding

    def tree_flatten_with_keys(self) -> tuple[Any, Encoding]:
        leaves, encoding = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, encoding.leaf_names)
        return tuple(zip(keys, leaves, strict=True)), encoding

    @classmethod
    def tree_unflatten(cls, encoding: Encoding, leaves: Any) -> "Fp8Array":
        """The leaves may be anything, such as shardings. They are checked when they are used."""
        return from_held(Held.of_leaves(encoding, tuple(leaves)))

    def __getstate__(self) -> tuple[Any, ...]:
        leaves, encoding = self.tree_flatten()
        return _PICKLE_VERSION, *leaves, encoding.to_text()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        version, *fields = state
        if version == _PICKLE_VERSION:
            self._held = Held.of_leaves(Encoding.from_text(fields[-1]), fields[:-1])
        elif version in (1, 2):
            data, scale, block, order, dtype = fields
            self._held = Held.of_stored(data, scale, block, order, dtype, is_cache=version == 2)
        else:
            raise ValueError(f"this Fp8Array was pickled in format {version}; upgrade jax_fp8")
        self._source = None

    @property
    def data(self) -> Array:
        held = self._held
        if not hasattr(held.codes, "dtype"):
            return held.codes  # In a tree of shardings or the like.
        data = held.data()
        if self._source is not None:
            scales = to_operand(self).scales_or_ones().broadcastable().astype(formats.F32)
            return straight_through(data, (self._source / scales).astype(data.dtype))
        if held.codes.dtype == BYTE:
            freeze(held.scale)
        return data

    @property
    def scale(self) -> Array:
        held = self._held
        scale = held.fitted()[0] if isinstance(held.codes, jax.core.Tracer) else held.scale
        return scale if held.order is None else layouts.in_logical_order(scale, held.order)

    @property
    def offset(self) -> Array | None:
        return self._held.offset

    @property
    def block(self) -> Block | None:
        held = self._held
        if held.encoding.blocking is None:
            return None
        return permuted(held.fitted()[1], inverse(held.axes))

    @property
    def shape(self) -> Shape:
        return self._held.shape

    @property
    def ndim(self) -> int:
        return len(self._held.codes.shape)

    @property
    def size(self) -> int:
        return math.prod(self._held.codes.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._held.encoding.dtype

    @property
    def sharding(self) -> Any:
        """The data's."""
        codes, order = self._held.codes, self._held.order
        if order is None:
            return codes.sharding
        return layouts.permuted_sharding(codes.sharding, inverse(order))

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._held))

    @property
    def T(self) -> "Fp8Array":
        """The axes reversed, as by `transpose`."""
        return self.transpose()

    def transpose(self, *axes: Any) -> "Fp8Array":
        """As an array's. Nothing is copied until the result is flattened, as by passing `jit`."""
        # An empty array of the same rank checks the axes, and shows where each one goes.
        moved = np.empty(range(self.ndim)).transpose(*axes).shape
        source = None if self._source is None else self._source.transpose(moved)
        return from_held(self._held.transposed(moved), source)

    def astype(self, dtype: DTypeLike) -> "Fp8Array | Array":
        """To bf16, f16 or f32 it changes only what the array stands for. Nothing is copied."""
        held, wanted = self._held, jax.dtypes.canonicalize_dtype(dtype)
        if not formats.is_wide(wanted):
            return self.dequantize().astype(wanted)
        source = None if self._source is None else self._source.astype(wanted)
        return from_held(held._replace(encoding=held.encoding._replace(dtype=wanted)), source)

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
        if jax_internals.is_called_by_matmul():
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
        from jax_fp8._src.ops.products import matmul  # The products take Fp8Arrays.

        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Array:
        from jax_fp8._src.ops.products import matmul

        return matmul(other, self)

    def __repr__(self) -> str:
        held = self._held
        if not held.is_sound():
            return f"Fp8Array(data={held.codes!r}, scale={held.scale!r})"
        scale = list(permuted(held.scale.shape, inverse(held.axes)))
        kind = ", a cache" if held.encoding.is_cache else ""
        if hasattr(held.offset, "dtype"):
            kind = f", offset={held.offset.dtype}{list(held.offset.shape)}{kind}"
        return (
            f"Fp8Array({held.encoding.format}{list(self.shape)}, scale={held.scale.dtype}{scale}, "
            f"block={self.block}, dtype={self.dtype}{kind})"
        )


def is_fp8_array(x: Any) -> bool:
    return isinstance(x, Fp8Array)


def held_by(q: Fp8Array) -> Held:
    return q._held


def from_held(held: Held, source: Array | None = None) -> Fp8Array:
    q = Fp8Array.__new__(Fp8Array)
    q._held, q._source = held, source
    return q


def to_operand(q: Fp8Array) -> Operand:
    """Checks the array, whose leaves a tree operation may have changed, and stops gradients."""
    x = q._held.operand()
    if q._source is not None:
        return lax.stop_gradient(x)
    freeze(x)
    return x


def cache_form(q: Fp8Array) -> CacheForm | None:
    """None for an ordinary array, and for a cache whose vectors were mapped or reshaped away."""
    block = q.block if q._held.encoding.is_cache else None
    if block is None or None not in block:
        return None
    return CacheForm(block.index(None), q._held.encoding.format)


def stand_in(q: Fp8Array) -> Array:
    """The wide array that a function sees in its place under `rewrite`."""
    form = cache_form(q)
    return Dequantize(None if form is None else form.axis).bind(to_operand(q))[0]


def from_operand(
    operand: Operand, *, has_block: bool, source: Any = None, is_cache: bool = False
) -> Fp8Array:
    if not isinstance(source, jax.core.Tracer):
        return from_held(Held.of(operand, has_block, is_cache))
    operand = operand.replace(scale=tied(operand.scale, source))
    return from_held(Held.of(operand, has_block, is_cache), source)


def source_of(q: Fp8Array) -> Array | None:
    return q._source


def _as_cache(x: Operand) -> Fp8Array | None:
    """A rearranged cache is one too, if its scales still belong to vectors along one axis."""
    long_axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    shared = [axis for axis in long_axes if x.block[x.order.index(axis)] != 1]
    if len(shared) != 1 or x.scale_varies_along(shared):
        return None
    held = CacheForm(shared[0], x.format).holding(x)
    return from_operand(held, has_block=True, is_cache=True)


def rearranged(function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """A JAX function that only moves elements, applied to the data and scales of any Fp8Arrays."""
    quantized = [x for x in arrays if is_fp8_array(x)]
    if not quantized:
        return function(*arrays)
    has_block = any(q.block is not None for q in quantized)
    was_dense = any(q._held.scale.shape == q._held.codes.shape for q in quantized)
    are_caches = all(q._held.encoding.is_cache for q in quantized)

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
