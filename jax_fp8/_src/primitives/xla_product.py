"""A scaled product, spelled so that XLA runs it on an accelerator's tensor cores.

`Gemm.reference` is the specification. Each spelling here departs from it only by the roundings
that docs/numerics.md lists, and tests/gpu_compile holds each to what XLA makes of it.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Block, common_size, grid_shape, permuted
from jax_fp8._src.core.formats import BF16, E4M3FN, E5M2, E8M0, F32, is_fp8
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.precision import favours_speed, needs_fp8_operands
from jax_fp8._src.primitives import kept_casts
from jax_fp8._src.primitives.contraction import LHS, RHS, Contraction
from jax_fp8._src.primitives.device import ADA, BLACKWELL, HOPPER, Device

# Up to here a product is bound by reading its larger operand.
_FEW_ROWS = 32
_MX_BLOCK = 32
# XLA's scaled dot fails to compile on some shapes that are smaller than a tile.
_SMALLEST_MX_SIDE = 128
# Any length will do that leaves few partial sums and is enough work for a warp.
_VECTOR_RUN = 128
_OCP = {E4M3FN, E5M2}


@dataclass(frozen=True)
class XlaProduct:
    device: Device
    contraction: Contraction
    operands: Sequence[Operand]
    group_sizes: Array | None
    # Whether the product may come back in bf16.
    in_bf16: bool

    def value(self) -> Array | None:
        """The product in f32 or bf16, or None where nothing improves on the reference."""
        if self._is_mxfp8() and self._has_native_mxfp8():
            return self._scaled_dot()
        if not self._has_scales_along_k():
            if self._is_vector_on_an_old_gpu():
                return self._partial_sums((*self._k_block()[:-1], _VECTOR_RUN))
            return self._scaled_after()
        if self._partial_sums_pay():
            return self._partial_sums(self._k_block())
        if self._may_round() or self._dequantizes_exactly():
            return self._dequantized()
        return None

    # What the product is.

    def _sizes(self, side: int) -> tuple[int, int, int]:
        """An operand's batch, rows and K, each as one number."""
        shape, axes = self.operands[side].shape, self.contraction
        kinds = axes.batch[side], axes.free(side, len(shape)), axes.contracting[side]
        batch, rows, k = (math.prod(permuted(shape, kind)) for kind in kinds)
        return batch, rows, k

    def _rows(self) -> float:
        """The shorter side of the result. A symbolic size counts as long."""
        sides = [self._sizes(side)[1] for side in (LHS, RHS)]
        return min((n for n in sides if not compat.is_symbolic([n])), default=math.inf)

    def _is_symbolic(self) -> bool:
        return compat.is_symbolic(*(x.shape for x in self.operands))

    def _k_block(self) -> Block:
        """For each contracting axis, the longest runs along which no scale changes."""
        blocks = []
        for operand, axes in zip(self.operands, self.contraction.contracting, strict=True):
            stored = permuted(operand.block, operand.stored_axes(axes))
            varies = [operand.scale_varies_along([axis]) for axis in axes]
            blocks.append([size if v else None for size, v in zip(stored, varies, strict=True)])
        return tuple(map(common_size, *blocks))

    def _has_scales_along_k(self) -> bool:
        return any(size is not None for size in self._k_block())

    def _both_fp8(self) -> bool:
        return all(x.is_fp8 for x in self.operands)

    def _is_mxfp8(self) -> bool:
        if self._is_symbolic() or self.contraction.grouped or not self._has_scales_along_k():
            return False
        last = self.operands[LHS].shape[self.contraction.contracting[LHS][-1]]
        return (
            all(x.scale is not None and x.scale.dtype == E8M0 for x in self.operands)
            and {x.format for x in self.operands} <= _OCP
            and last % _MX_BLOCK == 0
            and (self._k_block()[-1] or last) % _MX_BLOCK == 0
        )

    def _dequantizes_exactly(self) -> bool:
        """A code times a power of two is a bf16, and so is a bf16 times one."""
        return all(
            (x.is_fp8 or x.data.dtype == BF16) and (x.scale is None or x.scale.dtype == E8M0)
            for x in self.operands
        )

    # What the precision and the device allow.

    def _may_round(self) -> bool:
        return favours_speed(self.contraction.precision)

    def _promotes(self) -> bool:
        return self.contraction.promoted or not self._may_round()

    def _narrowest_dtype(self) -> np.dtype:
        """For a product that is scaled afterwards, which then rounds a second time."""
        return BF16 if self.in_bf16 and self._may_round() else F32

    def _suits_cublas(self) -> bool:
        """Whether it is a plain FP8 matrix product, which this GPU multiplies without widening."""
        dtypes = {x.format for x in self.operands}
        if self.contraction.grouped or self._is_symbolic():
            return False
        sizes = *self._sizes(LHS)[1:], self._sizes(RHS)[1]
        # XLA pads a single product to multiples of 16, but not a batch of them.
        is_even = not self.contraction.batch[LHS] or all(size % 16 == 0 for size in sizes)
        return (
            self.device.at_least(ADA)
            and dtypes in ({E4M3FN}, _OCP)
            and is_even
            and min(sizes) > _FEW_ROWS
        )

    def _has_native_mxfp8(self) -> bool:
        """Blackwell multiplies it as it is. On Hopper, XLA widens it in registers."""
        (_, m, k), (_, n, _) = self._sizes(LHS), self._sizes(RHS)
        generation = HOPPER if min(m, n) <= _FEW_ROWS else BLACKWELL
        return (
            self.device.takes_scaled_dot
            and self.device.at_least(generation)
            and min(max(m, n), k) >= _SMALLEST_MX_SIDE
            and self._may_round()
        )

    def _is_vector_on_an_old_gpu(self) -> bool:
        """Before Hopper XLA widens a dot's weight in memory, but not a batched vector's."""
        if self._is_symbolic() or self.contraction.grouped or not self.device.before(HOPPER):
            return False
        last = permuted(self.operands[LHS].shape, self.contraction.contracting[LHS])[-1:]
        return self._rows() == 1 and bool(last) and last[0] % _VECTOR_RUN == 0

    def _partial_sums_pay(self) -> bool:
        """Whether they take no more memory than the widened weight that they avoid."""
        if self._is_symbolic() or self.contraction.grouped:
            return False
        k_shape = permuted(self.operands[LHS].shape, self.contraction.contracting[LHS])
        runs = math.prod(grid_shape(k_shape, self._k_block()))
        partial_bytes = self._rows() * runs * self._narrowest_dtype().itemsize
        if not self._may_round() and not self._dequantizes_exactly():
            # The other way is then the reference, which widens to f32.
            return partial_bytes <= F32.itemsize * math.prod(k_shape)
        # An older GPU's dot has its weight widened in memory anyway. One row needs no dot.
        reads_fp8 = not self.device.before(ADA if self._both_fp8() else HOPPER)
        pays = partial_bytes <= BF16.itemsize * math.prod(k_shape)
        return pays and (reads_fp8 or self._rows() == 1)

    # The spellings.

    def _multiply(self, axes: Contraction, arrays: Sequence[Array], dtype: np.dtype) -> Array:
        """The product of two arrays that have no scales, with sums as the precision asks."""
        lhs, rhs = arrays
        dtypes = {lhs.dtype, rhs.dtype}
        wide = {each for each in dtypes if not is_fp8(each)}
        if wide:
            common = F32 if len(wide) > 1 else wide.pop()
            if axes.grouped and common == F32 and self._may_round():
                # ROCm's grouped kernel has no f32, and a dense product copies it for each expert.
                return self._bf16_product([self._bf16_terms(x) for x in arrays], F32)
            widened = [x.astype(common) for x in arrays]
            return self._wide_dot(axes, widened, dtype if common == BF16 else F32)

        one_family = len({each.name.endswith("fnuz") for each in dtypes}) == 1
        stays_fp8 = one_family and not axes.grouped and not self.device.before(ADA)
        if stays_fp8 and self.device.platform != "cuda":
            # These tensor cores sum in f32, and the vendor's library reads the precision.
            return axes.plain(lhs, rhs, None, F32 if needs_fp8_operands(axes.precision) else dtype)
        if stays_fp8 and not self._promotes():
            return axes.replace(precision=lax.Precision.DEFAULT).plain(lhs, rhs, None, dtype)
        if self._suits_cublas() and axes == self.contraction:
            # XLA's own FP8 kernels ignore the precision, and never promote. This algorithm sends
            # the product to cuBLASLt, which does. It fails to compile if cuBLASLt cannot take it.
            promoted = axes.replace(precision=lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32)
            return promoted.plain(lhs, rhs, None, dtype)
        return self._wide_dot(axes, [x.astype(BF16) for x in arrays], dtype)

    def _wide_dot(self, axes: Contraction, arrays: Sequence[Array], dtype: np.dtype) -> Array:
        """To XLA, HIGH means TF32. And it may fold casts from FP8 away, and then sum fast."""
        highest = self._promotes() if self._both_fp8() else not self._may_round()
        precision = lax.Precision.HIGHEST if highest else lax.Precision.DEFAULT
        lhs, rhs = arrays
        return axes.replace(precision=precision).plain(lhs, rhs, self.group_sizes, dtype)

    def _scaled_after(self) -> Array:
        """For scales that are constant along K."""
        if self._suits_cublas():
            codes = [x.codes() for x in self.operands]
        else:
            codes = [kept_casts.for_dot(x).codes() for x in self.operands]
        scaled = [side for side in (LHS, RHS) if self.operands[side].scale is not None]
        if not scaled:
            return self._multiply(self.contraction, codes, BF16 if self.in_bf16 else F32)
        if self.contraction.grouped:
            product = self._multiply(self.contraction, codes, self._narrowest_dtype())
            return self._scale_groups(product.astype(F32))
        scales = [self.contraction.outer_scale(side, self.operands) for side in scaled]
        scalars = self._both_fp8() and all(each.size == 1 for each in scales)
        # The product of two scales is rounded, and can leave f32's range.
        if scalars and (self._may_round() or len(scales) == 1):
            # XLA folds one scalar of the product's dtype into cuBLASLt's call.
            product = self._multiply(self.contraction, codes, self._narrowest_dtype())
            scalar = functools.reduce(jnp.multiply, scales).reshape(())
            return product * scalar.astype(product.dtype)
        # If XLA scales in a second pass, a large product should not wait for it in f32.
        dtype = self._narrowest_dtype() if self._rows() > _FEW_ROWS else F32
        product = self._multiply(self.contraction, codes, dtype).astype(F32)
        for scale in scales:
            product *= scale
        return product

    def _scale_groups(self, product: Array) -> Array:
        """Each row by its own scale and by its group's. Rows past the last group stay zero."""
        assert self.group_sizes is not None
        rows = jnp.arange(product.shape[0])[:, None]
        ends = jnp.cumsum(jnp.clip(self.group_sizes, 0, product.shape[0]))
        group = (rows >= ends).sum(axis=1)
        if self.operands[LHS].scale is not None:
            product *= self.contraction.outer_scale(LHS, self.operands)
        if (scales := self.operands[RHS].scales) is not None:
            by_group = scales.broadcastable().squeeze(self.contraction.contracting[RHS])
            product *= jnp.take(by_group, group, axis=0, mode="clip").astype(F32)
        return jnp.where(rows < ends[-1], product, 0)

    def _k_last(self, side: int) -> Operand:
        """With its axes as (batch, free, contracting)."""
        operand, axes = self.operands[side], self.contraction
        free = axes.free(side, operand.ndim)
        return operand.transpose((*axes.batch[side], *free, *axes.contracting[side]))

    def _partial_sums(self, k_block: Block) -> Array:
        """One dot, batched over the runs of K that share a scale. Then the scales, and a sum."""
        batch, depth = len(self.contraction.batch[LHS]), len(k_block)
        operands = [self._k_last(side) for side in (LHS, RHS)]
        starts = [x.ndim - depth for x in operands]
        # Each contracting axis becomes two: which run, and the place within it.
        by_run = self.contraction.replace(
            batch=tuple((*range(batch), *range(at, at + 2 * depth, 2)) for at in starts),
            contracting=tuple(tuple(range(at + 1, at + 2 * depth, 2)) for at in starts),
        )
        # XLA makes a reduction of a batched product with one row.
        keep = kept_casts.for_loop if self._rows() == 1 else kept_casts.for_dot
        codes = [_split_into_runs(keep(x).codes(), k_block) for x in operands]
        sums = self._multiply(by_run, codes, self._narrowest_dtype()).astype(F32)

        # The axes of the sums are (batch, runs, the lhs's rows, the rhs's rows).
        runs = range(batch, batch + depth)
        lhs_rows = range(runs.stop, depth + starts[LHS])
        rhs_rows = range(lhs_rows.stop, sums.ndim)
        for operand, start, other_rows in zip(operands, starts, (rhs_rows, lhs_rows), strict=True):
            if (scales := operand.scales) is not None:
                kept = [None if n == 1 else 1 for n in scales.values.shape[:start]]
                values = scales.refine((*kept, *k_block)).values.astype(F32)
                values = jnp.moveaxis(values, range(start, operand.ndim), runs)
                sums *= lax.expand_dims(values, other_rows)
        return sums.sum(axis=runs)

    def _dequantized(self) -> Array:
        """A bf16 product of the operands' values."""
        terms = []
        for operand in self.operands:
            value = kept_casts.for_loop(operand).widened()
            narrow = operand.is_fp8 or operand.data.dtype == BF16
            terms.append(self._bf16_terms(value.astype(BF16) if narrow else value))
        one_product = all(len(each) == 1 for each in terms)
        return self._bf16_product(terms, BF16 if self.in_bf16 and one_product else F32)

    def _bf16_product(self, terms: Sequence[Sequence[Array]], dtype: np.dtype) -> Array:
        """Each term of the lhs by each of the rhs, summed."""
        first, *rest = itertools.product(*terms)
        total = self._wide_dot(self.contraction, first, dtype)
        for pair in rest:
            if self.contraction.grouped:
                # One product after the other, so that they share their temporary memory.
                total, pair = lax.optimization_barrier((total, pair))
            total += self._wide_dot(self.contraction, pair, dtype)
        return total

    def _bf16_terms(self, value: Array) -> list[Array]:
        """An f32 takes two, to keep TF32's accuracy. A TPU's own default takes one."""
        if value.dtype != F32 or self.device.platform == "tpu":
            return [value.astype(BF16)]
        # Truncation, unlike rounding, cannot overflow.
        bits = lax.bitcast_convert_type(value, jnp.uint32) & np.uint32(0xFFFF0000)
        high = lax.bitcast_convert_type(bits, F32)
        return [high.astype(BF16), jnp.where(value == high, 0, value - high).astype(BF16)]

    def _scaled_dot(self) -> Array:
        """XLA takes one axis of each kind, and a scale for every 32 of each row."""
        data, scales = [], []
        for side in (LHS, RHS):
            operand, (batch, rows, k) = self._k_last(side), self._sizes(side)
            assert operand.scales is not None
            per_row = operand.scales.refine((*(1,) * (operand.ndim - 1), _MX_BLOCK))
            leading = (batch, rows) if batch > 1 else (rows,)
            data.append(kept_casts.for_dot(operand).codes().reshape(*leading, k))
            scales.append(per_row.values.reshape(*leading, k // _MX_BLOCK))
        k_axis, batch_axes = (len(leading),), tuple(range(len(leading) - 1))
        product = lax.scaled_dot(
            data[LHS],
            data[RHS],
            lhs_scale=scales[LHS],
            rhs_scale=scales[RHS],
            dimension_numbers=((k_axis, k_axis), (batch_axes, batch_axes)),
            preferred_element_type=BF16 if self.in_bf16 else F32,
        )
        return product.reshape(self.contraction.result_shape(self.operands))


def _split_into_runs(x: Array, block: Block) -> Array:
    """Splits each of the last axes in two, with zeros to fill a partial block."""
    kept, last = x.shape[: -len(block)], x.shape[-len(block) :]
    counts = grid_shape(last, block)
    lengths = [size or n for size, n in zip(block, last, strict=True)]
    missing = [count * length - n for count, length, n in zip(counts, lengths, last, strict=True)]
    if any(missing):
        x = jnp.pad(x, [(0, n) for n in (*(0 for _ in kept), *missing)])
    return x.reshape(*kept, *(n for pair in zip(counts, lengths, strict=True) for n in pair))
