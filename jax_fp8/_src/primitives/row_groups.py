"""Quantizes and multiplies matrices whose rows are in groups, such as each expert's tokens.

No scale spans two groups. Blocks of rows start afresh in each group, whose first scales are in row
`first row // block + group` of their array. Rows past the last group are never read.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Block, Blocks
from jax_fp8._src.core.formats import BF16, F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.precision import favours_speed, precision_name
from jax_fp8._src.native import targets
from jax_fp8._src.native.epilogue import Epilogue, magnitude_bits
from jax_fp8._src.primitives import expert_tiles, kept_casts
from jax_fp8._src.primitives.batching import loop_over
from jax_fp8._src.primitives.contraction import local_group_sizes
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.gemm import tile_product
from jax_fp8._src.primitives.kernel import Call, KernelOp
from jax_fp8._src.primitives.quantize import Quantize, scale_from_absmax
from jax_fp8._src.primitives.reduce import grid_aval, reduce_blocks
from jax_fp8._src.primitives.shards import Axes, AxisLabels, Shard

ALONG_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


class _Rows(NamedTuple):
    """Some of a matrix's rows: all of them, or one device's."""

    group_sizes: Array
    total: int
    numbers: Array

    @classmethod
    def all_of(cls, x: Any, group_sizes: Array) -> "_Rows":
        return cls(group_sizes, x.shape[0], jnp.arange(x.shape[0]))

    @classmethod
    def of_shard(cls, shard: Shard, group_sizes: Array) -> "_Rows":
        count = shard.local_size("rows")
        first = lax.axis_index(shard.split["rows"]) * count if shard.count("rows") > 1 else 0
        return cls(group_sizes, shard.labels.sizes["rows"], first + jnp.arange(count))

    def edges(self) -> Array:
        sizes = jnp.pad(jnp.clip(self.group_sizes, 0, self.total), (1, 0))
        return jnp.minimum(jnp.cumsum(sizes), self.total)

    def live(self, x: Array, fill: int = 0) -> Array:
        """With `fill` in the rows past the last group."""
        return jnp.where(self.numbers[:, None] < self.edges()[-1], x, jnp.asarray(fill, x.dtype))

    def scale_rows(self, block: int | None) -> Array:
        edges = self.edges()
        group = (self.numbers[:, None] >= edges[1:]).sum(axis=1)
        if block is None:
            return group
        return group + edges[group] // block + (self.numbers - edges[group]) // block

    def scale_of_each(self, x: Operand) -> Operand:
        """An ordinary operand, with scales for each row."""
        if x.scale is None:
            return x
        scale = jnp.take(x.scale.astype(F32), self.scale_rows(x.block[0]), 0, fill_value=1)
        return x.replace(scale=self.live(scale, 1), block=(1, x.block[1]))


def with_scale_of_each_row(x: Operand, group_sizes: Array) -> Operand:
    return _Rows.all_of(x, group_sizes).scale_of_each(x)


def _scale_row_count(rows: int, block: int | None, groups: int) -> int:
    return groups + (rows // block if block else 0)


class GroupQuantizeArgs(NamedTuple):
    array: Array
    group_sizes: Array


@dataclass(frozen=True)
class GroupQuantize(KernelOp[GroupQuantizeArgs], name="fp8_group_quantize"):
    """Gives the codes, which are zero past the last group, and the scales."""

    dtype: np.dtype
    scale_dtype: np.dtype
    block: Block

    def apply(self, x: Operand, group_sizes: Array) -> Operand:
        wide = x.codes() if x.scale is None else x.widened()
        data, scale = self.bind(GroupQuantizeArgs(wide, group_sizes))
        return Operand(data, scale, None, self.block, (0, 1), x.dtype)

    def result_avals(self, args: GroupQuantizeArgs) -> list[Any]:
        data = jax.typeof(args.array).update(dtype=self.dtype, weak_type=False)
        one_row = grid_aval(data, (None, self.block[1]), self.scale_dtype)
        rows = _scale_row_count(data.shape[0], self.block[0], args.group_sizes.shape[0])
        return [data, one_row.update(shape=(rows, one_row.shape[1]))]

    def reference(self, platform: str | None, args: GroupQuantizeArgs) -> list[Array]:
        return self.default(Device(platform), args)

    def default(self, device: Device, args: GroupQuantizeArgs) -> list[Array]:
        rows = _Rows.all_of(*args)
        wide = rows.live(args.array)
        scale = self._scale(self._magnitudes(rows, wide, self.block[1]))
        scaled = Operand.of(wide).replace(scale=scale, block=self.block)
        return [self._codes(device, rows, scaled), scale]

    def _magnitudes(self, rows: _Rows, wide: Array, columns: int | None) -> Array:
        """The largest of each block, as bits, whose order keeps NaN."""
        by_row = magnitude_bits(reduce_blocks("absmax", wide, (1, columns)).astype(F32))
        count = _scale_row_count(rows.total, self.block[0], rows.group_sizes.shape[0])
        zeros = jnp.zeros((count, by_row.shape[1]), by_row.dtype)
        return zeros.at[rows.scale_rows(self.block[0])].max(by_row, mode="drop")

    def _scale(self, magnitudes: Array) -> Array:
        absmax = lax.bitcast_convert_type(magnitudes, F32)
        return scale_from_absmax(absmax, self.dtype, self.scale_dtype)

    def _codes(self, device: Device, rows: _Rows, x: Operand) -> Array:
        return Quantize(self.dtype, F32, (0, 1)).default(device, rows.scale_of_each(x))[0]

    def call(self, args: GroupQuantizeArgs) -> Call:
        results = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in self.result_avals(args)]
        return Call(targets.QUANTIZE, args, results, {"block": targets.int_array(self.block)})

    def labels(self, args: GroupQuantizeArgs) -> AxisLabels:
        data, scale = Axes(("rows", "columns")), Axes((None, "columns"), self.block)
        sizes = dict(zip(("rows", "columns"), args.array.shape, strict=True))
        return AxisLabels(sizes, GroupQuantizeArgs._make([data, Axes((None,))]), [data, scale])

    def on_shard(self, shard: Shard, args: GroupQuantizeArgs) -> Sequence[Array]:
        if shard.count("rows") == 1 and not shard.cuts("columns", self.block[1]):
            return self.on_device(shard.device, args)
        rows, axes = _Rows.of_shard(shard, args.group_sizes), shard.labels.results[1]
        wide = rows.live(args.array)
        local = self._magnitudes(rows, wide, shard.fine_block(axes)[1])
        of_all_rows = lax.bitcast_convert_type(lax.pmax(local, shard.mesh_axes(["rows"])), F32)
        absmax = shard.merge(of_all_rows, axes, functools.partial(reduce_blocks, "absmax"))
        scale = self._scale(magnitude_bits(absmax))
        scaled = shard.localize(Operand.of(wide).replace(scale=scale), axes)
        return [self._codes(shard.device, rows, scaled), scale]

    def batch(self, mapped: Any, args: GroupQuantizeArgs, axes: Any) -> tuple[Sequence[Array], int]:
        return loop_over(mapped.size, self.bind, args, axes), 0


class GroupGemmArgs(NamedTuple):
    """Matrices as they lie, with the same rows. A scale is laid out for the groups."""

    lhs: Operand
    rhs: Operand
    group_sizes: Array

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.lhs, self.rhs


@dataclass(frozen=True)
class GroupGemm(KernelOp[GroupGemmArgs], name="fp8_group_gemm"):
    """For each group, `lhs[rows].T @ rhs[rows]`, with f32 sums."""

    dtype: np.dtype
    precision: Any = None
    # On an explicit mesh.
    out_sharding: Any = None

    def result_avals(self, args: GroupGemmArgs) -> list[Any]:
        shape = args.group_sizes.shape[0], args.lhs.shape[1], args.rhs.shape[1]
        spec = () if self.out_sharding is None else self.out_sharding.spec
        like = jax.typeof(args.rhs.data)
        if self.out_sharding is not None:
            like = like.update(sharding=self.out_sharding.update(spec=jax.P()))
        return [compat.reshaped(like, shape, self.dtype, compat.padded_spec(spec, 3))]

    def reference(self, platform: str | None, args: GroupGemmArgs) -> list[Array]:
        rows = _Rows.all_of(args.lhs, args.group_sizes)
        wide = [rows.scale_of_each(x).widened() for x in args.operands]
        return [_plain(wide, rows, lax.Precision.HIGHEST).astype(self.dtype)]

    def default(self, device: Device, args: GroupGemmArgs) -> Sequence[Array]:
        """Scales of whole groups follow the product. The others go into its operands."""
        is_narrow = all(x.is_fp8 or x.data.dtype == BF16 for x in args.operands)
        is_fast = device.is_accelerator and is_narrow and favours_speed(self.precision)
        takes_tiles = self.default_needs_shards(device, args)
        if not (is_fast or takes_tiles):
            return self.reference(device.platform, args)
        rows, arrays, factors = _Rows.all_of(args.lhs, args.group_sizes), [], []
        for x, other_axis in zip(map(kept_casts.for_loop, args.operands), (2, 1), strict=True):
            if x.scale is not None and x.block[0] is None:
                by_group = Blocks(x.scale, (1, x.block[1]), (len(x.scale), x.shape[1]))
                factors.append(jnp.expand_dims(by_group.broadcastable().astype(F32), other_axis))
                x = x.with_scales(None)
            if x.scale is None:
                arrays.append(x.codes())
            else:
                arrays.append(rows.scale_of_each(x).widened().astype(BF16 if is_fast else F32))
        if takes_tiles:
            precision = lax.Precision.DEFAULT if is_fast else lax.Precision.HIGHEST
            dtype = BF16 if is_fast and self.dtype == BF16 else F32
            multiply = tile_product(device, precision, True, dtype)
            product = expert_tiles.along_rows(multiply, arrays, args.group_sizes).astype(F32)
        else:
            product = _plain([x.astype(BF16) for x in arrays], rows, lax.Precision.DEFAULT)
        return [functools.reduce(jnp.multiply, factors, product).astype(self.dtype)]

    def default_needs_shards(self, device: Device, args: GroupGemmArgs) -> bool:
        """Tiles do, as XLA would gather every device's rows into them."""
        shape = (*args.group_sizes.shape, *args.lhs.shape, *args.rhs.shape)
        return device.multiplies_every_expert and not compat.is_symbolic(shape) and 0 not in shape

    def call(self, args: GroupGemmArgs) -> Call:
        roles = [("group_sizes", args.group_sizes)]
        is_default = precision_name(self.precision) == "DEFAULT"
        attributes: dict[str, Any] = {
            "precision": "DEFAULT" if is_default else "HIGHEST",
            "epilogue": Epilogue.cast_to(self.dtype).text,
        }
        for name, x in zip(("lhs", "rhs"), args.operands, strict=True):
            roles.append((name, x.data))
            attributes[f"{name}_contracting"] = targets.int_array([0])
            if x.scale is not None:
                roles.append((f"{name}_scale", x.scale))
                attributes[f"{name}_block"] = targets.int_array(x.block)
        attributes["operands"] = " ".join(name for name, _ in roles)
        shape = args.group_sizes.shape[0], args.lhs.shape[1], args.rhs.shape[1]
        results = [jax.ShapeDtypeStruct(shape, self.dtype)]
        return Call(targets.GEMM, [array for _, array in roles], results, attributes)

    def labels(self, args: GroupGemmArgs) -> AxisLabels:
        sizes = {"rows": args.lhs.shape[0], "lhs": args.lhs.shape[1], "rhs": args.rhs.shape[1]}
        labelled = [
            x.replace(
                data=Axes(("rows", name)),
                scale=None if x.scale is None else Axes((None, name), x.block),
            )
            for name, x in zip(("lhs", "rhs"), args.operands, strict=True)
        ]
        record = GroupGemmArgs._make([*labelled, Axes((None,))])
        return AxisLabels(sizes, record, [Axes((None, "lhs", "rhs"))])

    def on_shard(self, shard: Shard, args: GroupGemmArgs) -> Sequence[Array]:
        if shard.count("rows") == 1:
            return GroupGemm(self.dtype, self.precision).on_device(shard.device, args)
        # A device's part of a group need not start on the edge of a block, as the kernel expects.
        rows = _Rows.of_shard(shard, args.group_sizes)
        lhs, rhs = (
            Operand.of(rows.scale_of_each(x).widened()) if x.block[0] else x for x in args.operands
        )
        local = GroupGemmArgs(lhs, rhs, local_group_sizes(shard, "rows", args.group_sizes))
        (partial,) = GroupGemm(F32, self.precision).on_device(shard.device, local)
        return [lax.psum(partial, shard.mesh_axes(["rows"])).astype(self.dtype)]

    def batch(self, mapped: Any, args: GroupGemmArgs, axes: Any) -> tuple[Sequence[Array], int]:
        return loop_over(mapped.size, self.bind, args, axes), 0


def _plain(arrays: Sequence[Array], rows: _Rows, precision: lax.Precision) -> Array:
    lhs, rhs = map(rows.live, arrays)
    sizes = jnp.diff(rows.edges())
    return lax.ragged_dot_general(lhs, rhs, sizes, ALONG_ROWS, precision, F32)
