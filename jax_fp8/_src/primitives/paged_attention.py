"""Attention on keys and values that lie in pools of pages. The kernel reads the page tables."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core.blocks import Blocks, Shape, broadcast_block, inverse
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.attention import DEPTH, POSITION, Attention, AttentionArgs
from jax_fp8._src.primitives.batching import batched_operand, is_batched, to_front
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.kernel import Call, KernelOp
from jax_fp8._src.primitives.shards import Axes, AxisLabels, operand_axes


class PagedArgs(NamedTuple):
    """As `AttentionArgs`, but a pool has its pages first, and a page's places as its positions."""

    query: Array
    key: Operand
    value: Operand
    # In int32: the outer axes, and then an entry for each page of the sequence.
    key_pages: Array
    value_pages: Array
    biases: tuple[Array, ...] = ()
    masks: tuple[Array, ...] = ()

    @property
    def pools(self) -> tuple[Operand, Operand]:
        return self.key, self.value

    @property
    def length(self) -> int:
        return self.key_pages.shape[-1] * self.key.shape[POSITION]


@dataclass(frozen=True)
class PagedAttention(Attention, name="fp8_paged_attention"):
    # For the keys and the values, what an entry that names no page reads: clamp, zeros or nan.
    strays: tuple[str, str] = ("clamp", "clamp")

    def gathered(self, args: PagedArgs) -> tuple[Attention, AttentionArgs]:
        """The same attention on copies of the pages."""
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(Attention)}
        key, value = map(_gathered, args.pools, (args.key_pages, args.value_pages), self.strays)
        return Attention(**fields), AttentionArgs(args.query, key, value, args.biases, args.masks)

    def reference(self, platform: str | None, args: Any) -> list[Array]:
        op, dense = self.gathered(args)
        return op.reference(platform, dense)

    def default(self, device: Device, args: Any) -> Sequence[Array]:
        op, dense = self.gathered(args)
        return op.default(device, dense)

    def suits_cudnn(self, args: Any) -> bool:
        return False

    def call(self, args: Any) -> Call:
        tables = ("key_pages", args.key_pages), ("value_pages", args.value_pages)
        return self._call(args, tables, key_stray=self.strays[0], value_stray=self.strays[1])

    def labels(self, args: Any) -> AxisLabels:
        """Any sequence may read any page, so a mesh splits only the outer axes."""
        outer = tuple(f"i{axis}" for axis in range(args.query.ndim - 1))

        def of_pool(x: Operand) -> Operand:
            names = [None if n == 1 else name for name, n in zip(outer, x.shape[1:], strict=False)]
            return operand_axes(x, [None, *names, None, None])

        def of_side(x: Array) -> Axes:
            return Axes((*outer, None), broadcast_block(x.shape))

        rows, tables = Axes((*outer, None)), map(of_side, (args.key_pages, args.value_pages))
        sides = (tuple(map(of_side, each)) for each in (args.biases, args.masks))
        labelled = PagedArgs._make([rows, *map(of_pool, args.pools), *tables, *sides])
        sizes = dict(zip(outer, args.query.shape, strict=False))
        return AxisLabels(sizes, labelled, [rows, Axes(outer)] if self.gives_logsumexp else [rows])

    def batch(self, mapped: Any, args: Any, axes: Any) -> tuple[Sequence[Array], int]:
        def grown(x: Operand, x_axes: Any) -> Operand:
            if not is_batched(x_axes):
                return x.reshape((x.shape[0], 1, *x.shape[1:]))
            return batched_operand(x, x_axes, mapped.size).transpose((1, 0, *range(2, x.ndim + 1)))

        batched = PagedArgs(
            to_front(args.query, axes.query, mapped.size),
            grown(args.key, axes.key),
            grown(args.value, axes.value),
            to_front(args.key_pages, axes.key_pages),
            to_front(args.value_pages, axes.value_pages),
            tuple(map(to_front, args.biases, axes.biases)),
            tuple(map(to_front, args.masks, axes.masks)),
        )
        return self.bind(batched), 0  # type: ignore[arg-type]

    # Only the fusing rules bind it, and they differentiate the function as it was written.
    jvp = KernelOp.jvp


def _gathered(pool: Operand, table: Array, stray: str) -> Operand:
    x = pool.as_bytes().taken()
    pages = jnp.clip(table, 0, x.shape[0] - 1)

    def take(array: Array, fill: Any) -> Array:
        """`array` has the pool's axes, and only its outer ones and its depth may be shared."""
        outer = [
            lax.broadcasted_iota(np.int32, _along(array.shape, axis), axis - 1)
            for axis in range(1, table.ndim)
        ]
        taken = array[(pages, *outer)]
        if stray != "clamp":
            taken = jnp.where((pages == table)[..., None, None], taken, fill)
        return taken.reshape(*taken.shape[:-3], -1, taken.shape[DEPTH])

    fill = np.array(np.nan if stray == "nan" else 0, x.format).view(x.data.dtype)
    data = take(lax.transpose(x.data, inverse(x.order)), fill)
    dense = Operand.of(data).replace(dtype=x.dtype, byte_format=x.byte_format)
    if (scales := x.scales) is None:
        return dense
    shared = [axis for axis in range(1, x.ndim + POSITION) if not scales.varies_along([axis])]
    scales = scales.dense_along([a for a in range(x.ndim - 1) if a not in shared])
    values = take(scales.values, np.ones((), scales.values.dtype))
    block = (*broadcast_block(values.shape)[:DEPTH], scales.block[DEPTH])
    return dense.with_scales(Blocks(values, block, data.shape))


def _along(pool: Shape, axis: int) -> Shape:
    """The shape of a table that varies only along this outer axis of the pool."""
    return tuple(pool[each] if each == axis else 1 for each in range(1, len(pool) - 1))
