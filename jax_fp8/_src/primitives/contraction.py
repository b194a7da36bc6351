"""The axes and the precision of a product, shared by the differentiable dot and the fused GEMM."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Shape, inserted, other_axes, permuted
from jax_fp8._src.core.formats import F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.batching import batched_operand, is_batched
from jax_fp8._src.primitives.shards import Shard

AxisPair = tuple[tuple[int, ...], tuple[int, ...]]
LHS, RHS = 0, 1
DOTS = ("dot_general", "ragged_dot_general")


def pair(side: int, own: Any, other: Any) -> Any:
    """In the order (lhs, rhs)."""
    return (own, other) if side == LHS else (other, own)


def local_group_sizes(shard: Shard, label: str, sizes: Array) -> Array:
    """How many of each group's rows this device has."""
    rows = shard.local_size(label)
    ends = jnp.cumsum(jnp.clip(sizes, 0, shard.labels.sizes[label]))
    ends = jnp.clip(ends - lax.axis_index(shard.split[label]) * rows, 0, rows)
    return jnp.diff(ends, prepend=0)


def as_group_sizes(sizes: Any) -> Array:
    """As int32. A larger size covers every row either way."""
    sizes = jnp.asarray(sizes)
    if sizes.dtype == jnp.int32:
        return sizes
    return jnp.clip(sizes, 0, min(jnp.iinfo(sizes.dtype).max, 2**31 - 1)).astype(jnp.int32)


@dataclass(frozen=True)
class Contraction:
    """As `lax.dot_general`'s parameters. If `grouped`, the rhs's axis 0 runs over the groups.

    If `promoted`, FP8 tensor cores move their sums to f32 even under the default precision.
    """

    contracting: AxisPair
    batch: AxisPair = ((), ())
    precision: Any = None
    out_sharding: Any = None
    grouped: bool = False
    promoted: bool = False

    @classmethod
    def of_equation(cls, eqn: Any) -> "Contraction | None":
        """For a dot_general, or the form of ragged_dot_general that `lax.ragged_dot` makes."""
        numbers = eqn.params.get("dimension_numbers")
        grouped = eqn.primitive.name == "ragged_dot_general"
        if grouped:
            ragged = eqn.params["ragged_dot_dimension_numbers"]
            numbers = ragged.dot_dimension_numbers
            usual = [var.aval.ndim for var in eqn.invars] == [2, 3, 1] and (
                (*ragged.lhs_ragged_dimensions, *ragged.rhs_group_dimensions, *numbers[0][LHS])
                == (0, 0, 1)
            )
            if not usual or eqn.params["group_offset"] is not None:
                return None
        if eqn.params.get("reduction_order") is not None:
            return None
        contracting, batch = ((tuple(map(int, lhs)), tuple(map(int, rhs))) for lhs, rhs in numbers)
        precision, sharding = eqn.params["precision"], eqn.params.get("out_sharding")
        return cls(contracting, batch, precision, sharding, grouped)

    def replace(self, **changes: Any) -> "Contraction":
        return dataclasses.replace(self, **changes)

    def group_axes(self, side: int) -> tuple[int, ...]:
        return (0,) if self.grouped and side == RHS else ()

    def free(self, side: int, ndim: int) -> tuple[int, ...]:
        return other_axes(
            ndim, (*self.contracting[side], *self.batch[side], *self.group_axes(side))
        )

    def result_axes(self, side: int, ndims: Sequence[int]) -> dict[int, int]:
        """For each axis of an operand that reaches the result, the result's axis."""
        first = len(self.batch[side]) + (len(self.free(LHS, ndims[LHS])) if side == RHS else 0)
        batch = {axis: i for i, axis in enumerate(self.batch[side])}
        return batch | {axis: first + i for i, axis in enumerate(self.free(side, ndims[side]))}

    def result_shape(self, operands: Sequence[Operand]) -> Shape:
        lhs, rhs = operands
        kept = (*self.batch[LHS], *self.free(LHS, lhs.ndim))
        return permuted(lhs.shape, kept) + permuted(rhs.shape, self.free(RHS, rhs.ndim))

    def exchanged(self) -> "Contraction":
        return self.replace(contracting=self.contracting[::-1], batch=self.batch[::-1])

    def with_split_result(
        self, operands: Sequence[Operand], parts: Sequence[Shape]
    ) -> tuple["Contraction", list[Operand]]:
        """The same product with axis i of its result split into axes of sizes `parts[i]`."""
        contracting, batch, reshaped = [], [], []
        for side, operand in enumerate(operands):
            places = self.result_axes(side, [each.ndim for each in operands])
            sizes = [parts[places[a]] if a in places else (n,) for a, n in enumerate(operand.shape)]
            starts = [0, *itertools.accumulate(map(len, sizes))]
            contracting.append(permuted(starts, self.contracting[side]))
            batch.append(
                tuple(i for a in self.batch[side] for i in range(starts[a], starts[a + 1]))
            )
            reshaped.append(operand.reshape(tuple(n for each in sizes for n in each)))
        return self.replace(contracting=tuple(contracting), batch=tuple(batch)), reshaped

    def plain(self, lhs: Array, rhs: Array, group_sizes: Array | None, dtype: np.dtype) -> Array:
        """The product of two arrays, by XLA."""
        options = {"precision": self.precision, "preferred_element_type": dtype}
        if self.out_sharding is not None:
            options["out_sharding"] = self.out_sharding
        if group_sizes is None:
            return lax.dot_general(lhs, rhs, (self.contracting, self.batch), **options)
        lhs = jnp.moveaxis(lhs, self.contracting[LHS][0], 1)
        rhs = jnp.moveaxis(rhs, self.contracting[RHS][0], 1)
        return lax.ragged_dot(lhs, rhs, jnp.clip(group_sizes, 0, lhs.shape[0]), **options)

    def result_aval(self, lhs: Operand, rhs: Operand, group_sizes: Any, dtype: np.dtype) -> Any:
        structs = [compat.struct_of(each.replace(dtype=F32).aval()) for each in (lhs, rhs)]
        plain = self.replace(precision=lax.Precision.DEFAULT).plain
        traced = jax.make_jaxpr(functools.partial(plain, dtype=F32))(*structs, group_sizes)
        return traced.out_avals[0].update(dtype=dtype)

    def has_outer_scale(self, side: int, operand: Operand) -> bool:
        """Whether the operand has a scale that can be applied after the product."""
        inner = (*self.contracting[side], *self.group_axes(side))
        return operand.scale is not None and not operand.scale_varies_along(inner)

    def outer_scale(self, side: int, operands: Sequence[Operand]) -> Array:
        """That scale in f32, shaped to broadcast against the result."""
        ndims = [each.ndim for each in operands]
        scales, places = operands[side].scales, self.result_axes(side, ndims)
        assert scales is not None
        values = scales.broadcastable().astype(F32)
        values = lax.transpose(values, (*places, *other_axes(values.ndim, tuple(places))))
        values = lax.squeeze(values, range(len(places), values.ndim))
        rank = len(self.result_axes(LHS, ndims)) + len(self.free(RHS, ndims[RHS]))
        return lax.expand_dims(values, other_axes(rank, tuple(places.values())))

    def without_outer_scale(
        self, side: int | None, operands: Sequence[Operand]
    ) -> tuple[list[Operand], Array | int]:
        """The operands with that scale taken off, and the factor that their product then needs."""
        bare = list(operands)
        if side is None:
            return bare, 1
        bare[side] = bare[side].with_scales(None)
        return bare, self.outer_scale(side, operands)

    def would_copy_data(self, operands: Sequence[Operand], axes: Sequence[Any]) -> int | None:
        """The side, if any, of which vmap maps nothing but an outer scale."""
        for side, (operand, mapped) in enumerate(zip(operands, axes, strict=True)):
            shared = mapped.data is None and mapped.index is None
            if shared and operand.scale is not None and mapped.scale is not None:
                scale = jax.ShapeDtypeStruct(np.delete(operand.scale.shape, mapped.scale), F32)
                if self.has_outer_scale(side, operand.replace(scale=scale)):
                    return side
        return None

    def batched(
        self, mapped: Any, operands: Sequence[Operand], axes: Sequence[Any]
    ) -> tuple["Contraction", list[Operand], int]:
        """The same product under vmap, its operands, and the result's mapped axis."""
        is_mapped = [is_batched(each) for each in axes]

        def shifted(pair: AxisPair) -> AxisPair:
            """A mapped operand has a new axis 0."""
            lhs, rhs = (
                tuple(axis + 1 for axis in own) if moved else own
                for own, moved in zip(pair, is_mapped, strict=True)
            )
            return lhs, rhs

        contracting, batch = shifted(self.contracting), shifted(self.batch)
        if all(is_mapped):
            batch, position = ((0, *batch[LHS]), (0, *batch[RHS])), 0
        elif is_mapped[LHS]:
            position = len(batch[LHS])
        else:
            position = len(batch[LHS]) + len(self.free(LHS, operands[LHS].ndim))
        sharding = self.out_sharding
        if sharding is not None:
            padded = (*sharding.spec, *(None,) * (position - len(sharding.spec)))
            spec = inserted(padded, position, mapped.explicit_mesh_axis)
            sharding = sharding.update(spec=jax.P(*spec))
        grown = [
            batched_operand(operand, operand_axes, mapped.size) if moved else operand
            for operand, operand_axes, moved in zip(operands, axes, is_mapped, strict=True)
        ]
        changed = self.replace(contracting=contracting, batch=batch, out_sharding=sharding)
        return changed, grown, position
