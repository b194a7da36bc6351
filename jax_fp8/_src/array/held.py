"""What an `Fp8Array` holds: its leaves, or arrays that become those when it is flattened."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_fp8._src.array import layouts, shards
from jax_fp8._src.array.derivatives import tied
from jax_fp8._src.array.encoding import Encoding
from jax_fp8._src.core import formats
from jax_fp8._src.core.blocks import Block, Shape, inverse, permuted
from jax_fp8._src.core.formats import BYTE
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.scale_checks import broadcasts, check_fit

_AFTER_ARITHMETIC = (
    "Arithmetic on its leaves, as in a cast or an average of trees, does not give the values that "
    "it would on the array. Pass is_leaf=lambda x: isinstance(x, jax_fp8.Fp8Array) to "
    "jax.tree.map, change only the floating leaves, or leave frozen weights out of the tree"
)
_AFTER_A_CUT = (
    "Its leaves were sliced, joined or sharded in a way that puts elements under the wrong scales. "
    "Use q[...], jax_fp8.split or jax_fp8.concatenate. For shard_map, take in_specs from "
    "jax_fp8.shardings(params, specs), or put jax_fp8.rewrite outside it"
)


@jax.tree_util.register_pytree_node_class
class Held(NamedTuple):
    """As a pytree it gives its arrays as they are, and so never copies them."""

    codes: Any
    scale: Any
    encoding: Encoding
    # None for the leaves themselves. Else axis i of both arrays is logical axis `order[i]`, and the
    # codes may be FP8: a product reads them so, and making leaves of them is a copy.
    order: tuple[int, ...] | None = None
    # Always along the logical axes.
    offset: Any = None

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.codes, self.scale, self.offset), (self.encoding, self.order)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> "Held":
        (codes, scale, offset), (encoding, order) = arrays, static
        return cls(codes, scale, encoding, order, offset)

    @classmethod
    def of_leaves(cls, encoding: Encoding, leaves: Sequence[Any]) -> "Held":
        return cls(leaves[0], leaves[1], encoding, None, leaves[2] if encoding.has_offset else None)

    @classmethod
    def of(cls, x: Operand, has_block: bool, is_cache: bool) -> "Held":
        block = permuted(x.block, inverse(x.order)) if has_block else None
        encoding = Encoding.of(x.format, block, x.shape, x.dtype, is_cache, x.offset is not None)
        are_leaves = x.data.dtype == BYTE and x.order == tuple(range(x.ndim))
        return cls(x.data, x.scale, encoding, None if are_leaves else x.order, x.offset)

    @classmethod
    def of_stored(
        cls,
        data: Any,
        scale: Any,
        block: Sequence[int | None] | None,
        order: Sequence[int],
        dtype: DTypeLike,
        is_cache: bool = False,
    ) -> "Held":
        """From FP8 data in stored order. `block` and `order` describe its trailing axes."""
        format = formats.checked(data.dtype, formats.FP8, "the stored data's dtype")
        ndim, leading = len(data.shape), len(data.shape) - len(order)
        axes = (*range(leading), *(leading + axis for axis in order))
        if sorted(axes) != list(range(ndim)):
            raise ValueError(f"{tuple(order)} is not an order of {ndim} axes")
        sizes = None if block is None else (*(1,) * ndim, *block)[len(block) :]
        check_fit(scale.shape, data.shape, sizes)
        shape, wide = permuted(data.shape, inverse(axes)), np.dtype(dtype)
        encoding = Encoding.of(
            format, sizes and permuted(sizes, inverse(axes)), shape, wide, is_cache
        )
        return cls(data, scale, encoding, axes)

    @property
    def axes(self) -> tuple[int, ...]:
        """The logical axis at each axis of the arrays."""
        return tuple(range(len(self.codes.shape))) if self.order is None else self.order

    @property
    def shape(self) -> Shape:
        shape = self.codes.shape
        return shape if self.order is None else permuted(shape, inverse(self.order))

    def settled(self) -> "Held":
        """With the leaves themselves."""
        if self.order is None:
            return self
        codes, scale = layouts.viewed_as(self.codes, BYTE), self.scale
        if isinstance(self.codes, jax.core.Tracer) and self.codes.dtype != BYTE:
            scale = tied(scale, self.codes)
        codes, scale = (layouts.in_logical_order(x, self.order) for x in (codes, scale))
        return Held(codes, scale, self.encoding, None, self.offset)

    def on_device(self) -> "Held":
        """The leaves as JAX's arrays, once they are checked."""
        self.check()
        codes, scale = jnp.asarray(layouts.viewed_as(self.codes, BYTE)), jnp.asarray(self.scale)
        offset = None if self.offset is None else jnp.asarray(self.offset)
        return self._replace(codes=codes, scale=scale, offset=offset).settled()

    def laid_out(self, order: Sequence[int]) -> "Held":
        if not layouts.takes_layouts(self.codes):
            return self
        return jax.tree.map(lambda leaf: layouts.laid_out(leaf, order), self.settled())

    def transposed(self, permutation: Sequence[int]) -> "Held":
        self.check()
        scale, stored = self.fitted()
        order, (format, blocking, dtype, *kind) = self.axes, self.encoding
        order = permuted(inverse(permutation), order)
        block = None if blocking is None else permuted(stored, inverse(order))
        shape = permuted(self.codes.shape, inverse(order))
        offset = self.offset
        if offset is not None:
            offset = layouts.in_logical_order(offset, inverse(permutation))
        return Held(
            self.codes, scale, Encoding.of(format, block, shape, dtype, *kind), order, offset
        )

    def data(self) -> Array:
        self._check_dtypes()
        data = layouts.viewed_as(self.codes, self.encoding.format)
        return layouts.in_logical_order(data, self.axes)

    def operand(self) -> Operand:
        self._check_dtypes()
        self._check_offset()
        scale, block = self.fitted()
        codes, scale, dtype = jnp.asarray(self.codes), jnp.asarray(scale), self.encoding.dtype
        byte_format = self.encoding.format if codes.dtype == BYTE else None
        offset = None if self.offset is None else jnp.asarray(self.offset)
        return Operand(codes, scale, None, block, self.axes, dtype, byte_format, offset)

    def fitted(self) -> tuple[Any, Block]:
        """The scale and its block, along the arrays' axes."""
        if (block := self._block()) is not None:
            return self.scale, block
        is_traced = isinstance(self.codes, jax.core.Tracer)
        if is_traced and (own := shards.own_scales(self.encoding, self.codes, self.scale)):
            return own
        raise ValueError(
            f"an Fp8Array with {self.encoding.describe_block()} cannot have data of shape "
            f"{self.codes.shape} and a scale of shape {self.scale.shape}. {_AFTER_A_CUT}"
        )

    def check(self) -> None:
        """A tree operation may have left anything for leaves."""
        self._check_dtypes()
        self._check_offset()
        self.fitted()

    def is_sound(self) -> bool:
        has_scale = formats.is_one_of(getattr(self.scale, "dtype", None), formats.SCALES)
        return self._has_codes() and has_scale and self._block() is not None

    def _block(self) -> Block | None:
        if self.order is None:
            return self.encoding.block_for(self.codes.shape, self.scale.shape)
        grid = permuted(self.scale.shape, inverse(self.order))
        block = self.encoding.block_for(self.shape, grid)
        return None if block is None else permuted(block, self.order)

    def _has_codes(self) -> bool:
        allowed = (BYTE,) if self.order is None else (BYTE, self.encoding.format)
        return formats.is_one_of(getattr(self.codes, "dtype", None), allowed)

    def _check_offset(self) -> None:
        if not self.encoding.has_offset:
            return
        if not formats.is_wide(getattr(self.offset, "dtype", None)):
            found = getattr(self.offset, "dtype", type(self.offset).__name__)
            raise TypeError(f"an Fp8Array's offset must be bf16, f16 or f32; got {found}")
        if not broadcasts(self.offset.shape, self.shape):
            raise ValueError(
                f"an Fp8Array of shape {self.shape} cannot have an offset of shape "
                f"{self.offset.shape}. {_AFTER_A_CUT}"
            )

    def _check_dtypes(self) -> None:
        if not self._has_codes():
            found = getattr(self.codes, "dtype", type(self.codes).__name__)
            raise TypeError(f"an Fp8Array's codes must be uint8; got {found}. {_AFTER_ARITHMETIC}")
        if not formats.is_one_of(getattr(self.scale, "dtype", None), formats.SCALES):
            found = getattr(self.scale, "dtype", type(self.scale).__name__)
            names = ", ".join(map(str, formats.SCALES))
            raise TypeError(f"an Fp8Array's scale must be one of {names}; got {found}")
