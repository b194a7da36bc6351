"""The scaled product with its epilogue: jax_fp8_gemm."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import broadcast_block, inverse, other_axes, permuted
from jax_fp8._src.core.formats import BF16, F32, is_fp8
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.precision import (
    allows_quantizing,
    favours_speed,
    needs_fp8_operands,
    precision_name,
)
from jax_fp8._src.native import targets
from jax_fp8._src.native.epilogue import Epilogue, Result, magnitude_bits
from jax_fp8._src.primitives import expert_tiles, kept_casts, library_operands, prepacked
from jax_fp8._src.primitives.base import Target, transpose_of
from jax_fp8._src.primitives.batching import is_batched, loop_over, to_front
from jax_fp8._src.primitives.contraction import LHS, RHS, Contraction, local_group_sizes
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.kernel import Call, Caller, KernelOp, byte_formats
from jax_fp8._src.primitives.shards import Axes, AxisLabels, Shard, operand_axes
from jax_fp8._src.primitives.xla_product import XlaProduct


class GemmArgs(NamedTuple):
    lhs: Operand
    rhs: Operand
    group_sizes: Array | None = None
    # What the epilogue reads besides the product. Each has the result's rank.
    sides: tuple[Array, ...] = ()

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.lhs, self.rhs

    def map_operands(self, function: Callable[[Operand], Operand]) -> "GemmArgs":
        return self._replace(lhs=function(self.lhs), rhs=function(self.rhs))


@dataclass(frozen=True)
class Gemm(KernelOp[GemmArgs], name="fp8_gemm"):
    contraction: Contraction
    epilogue: Epilogue
    # While it is lowered for a GPU: whether each operand lies as `prepack` left it.
    are_prepacked: tuple[bool, ...] = (False, False)

    def bare(self) -> "Gemm":
        return dataclasses.replace(self, epilogue=Epilogue.cast_to(F32))

    def result_avals(self, args: GemmArgs) -> list[Any]:
        product = self.contraction.result_aval(args.lhs, args.rhs, args.group_sizes, F32)
        return [
            compat.reshaped(product, (), each.dtype, ())
            if each.absmax
            else product.update(dtype=each.dtype)
            for each in self.epilogue.results
        ]

    def lower(self, target: Target, args: GemmArgs) -> Sequence[Array]:
        if not target.device.is_gpu:
            return super().lower(target, args)
        found = prepacked.find(target, args.operands, self.contraction.contracting)
        return KernelOp.lower(dataclasses.replace(self, are_prepacked=found), target, args)

    def on_device(self, device: Device, args: GemmArgs) -> Sequence[Array]:
        sides = zip(args.operands, self.contraction.contracting, self.are_prepacked, strict=True)
        lhs, rhs = (prepacked.pinned(device, x, k) if is_so else x for x, k, is_so in sides)
        if device.is_gpu:
            lhs, rhs = prepacked.taken_late(lhs, rhs)
        return super().on_device(device, args._replace(lhs=lhs, rhs=rhs))

    def reference(self, platform: str | None, args: GemmArgs) -> list[Array]:
        contraction = self.contraction.replace(out_sharding=None)
        if platform == "cpu" and precision_name(contraction.precision) != "DEFAULT":
            # XLA's CPU backend refuses most algorithms, and its f32 satisfies them all.
            contraction = contraction.replace(precision=lax.Precision.HIGHEST)
        if precision_name(self.contraction.precision) == "BF16_BF16_F32":
            args = args.map_operands(_rounded_to_bf16)
        operands = args.operands
        scaled = [side for side in (LHS, RHS) if operands[side].scale is not None]
        if all(contraction.has_outer_scale(side, operands[side]) for side in scaled):
            lhs, rhs = _in_common_dtype([each.codes() for each in operands], contraction)
            product = contraction.plain(lhs, rhs, args.group_sizes, F32)
            for side in scaled:
                product = product * contraction.outer_scale(side, operands)
        else:
            # Scales go in before the product, which must then not round them.
            exact = contraction.replace(precision=lax.Precision.HIGHEST)
            product = exact.plain(args.lhs.widened(), args.rhs.widened(), args.group_sizes, F32)
        return self.epilogue.evaluate(product, args.sides)

    def default(self, device: Device, args: GemmArgs) -> Sequence[Array]:
        if not device.is_accelerator:
            return self.reference(device.platform, args)
        contraction = self.contraction.replace(out_sharding=None)
        if self._takes_tiles(device, args):
            return self.epilogue.evaluate(self._by_tiles(device, args), args.sides)
        if precision_name(contraction.precision) == "BF16_BF16_F32":
            args = args.map_operands(_rounded_to_bf16)
            contraction = contraction.replace(precision=lax.Precision.DEFAULT, promoted=True)
        if allows_quantizing(contraction.precision) and not _is_empty(args):
            in_bf16 = self._product_dtype() == BF16
            spelling = XlaProduct(device, contraction, args.operands, args.group_sizes, in_bf16)
            if (product := spelling.value()) is not None:
                return self.epilogue.evaluate(product, args.sides)
        return self.reference(device.platform, args.map_operands(kept_casts.for_dot))

    def _product_dtype(self) -> np.dtype:
        """For a product that waits in memory for its epilogue."""
        # Steps that follow a bf16 product run in bf16, which would round a side's scale.
        rounds_freely = favours_speed(self.contraction.precision) or not self.epilogue.steps
        return BF16 if self.epilogue.bf16_values > 0 and rounds_freely else F32

    def _takes_tiles(self, device: Device, args: GemmArgs) -> bool:
        is_known = not compat.is_symbolic(args.lhs.shape, args.rhs.shape) and not _is_empty(args)
        return self.contraction.grouped and device.multiplies_every_expert and is_known

    def _by_tiles(self, device: Device, args: GemmArgs) -> Array:
        contraction, group_sizes = self.contraction, args.group_sizes
        assert group_sizes is not None
        if precision_name(contraction.precision) == "BF16_BF16_F32":
            args = args.map_operands(_rounded_to_bf16)
        x, experts = (
            x.transpose((*other_axes(x.ndim, summed), *summed))
            for x, summed in zip(args.operands, contraction.contracting, strict=True)
        )
        multiply = tile_product(
            device, contraction.precision, contraction.promoted, self._product_dtype()
        )
        return expert_tiles.rows_by_experts(device, multiply, x, experts, group_sizes)

    def default_needs_shards(self, device: Device, args: GemmArgs) -> bool:
        """XLA would gather every device's rows into tiles, or a weight after widening it.

        It would also gather a prepacked weight to pin its layout. And it would sum a gradient
        across devices before scaling it, so that a sum of gradients took a collective for each.
        """
        if device.is_gpu and all(x.is_fp8 for x in args.operands):
            sides = zip(args.operands, self.contraction.contracting, strict=True)
            if self.contraction.promoted or all(x.scale_varies_along(k) for x, k in sides):
                return True
        return any(self.are_prepacked) or self._takes_tiles(device, args)

    def callers(self, platform: str | None, args: GemmArgs) -> list[Caller]:
        callers, contraction = super().callers(platform, args), self.contraction
        if callers and platform == "cuda":
            callers = [self._call_for_cuda]
        if callers and platform == "cpu" and (outer := self._axes_to_sum_afterwards(args)):
            callers.insert(0, functools.partial(self._call_in_parts, outer))
        is_plain = not (contraction.grouped or contraction.batch[LHS] or _is_empty(args))
        if callers and platform == "cuda" and is_plain and all(x.is_fp8 for x in args.operands):
            callers.append(self._call_for_cublaslt)
        return callers

    def _axes_to_sum_afterwards(self, args: GemmArgs) -> tuple[int, ...]:
        """The target wants contracting axes side by side, and a weight may have others between.

        These are the positions among them of all but the innermost, if a product for each of their
        elements takes less memory than a copy of the weight.
        """
        side = RHS if args.rhs.data.size >= args.lhs.data.size else LHS
        weight, summed = args.operands[side], self.contraction.contracting[side]
        stored = weight.stored_axes(summed)
        if not weight.is_fp8 or all(np.diff(sorted(stored)) == 1):
            return ()
        outer = other_axes(len(summed), [stored.index(max(stored))])
        parts = math.prod(permuted(weight.shape, permuted(summed, outer)))
        size = parts * math.prod(self.contraction.result_shape(args.operands)) * F32.itemsize
        return outer if size < math.prod(weight.shape) else ()

    def _call_in_parts(self, outer: tuple[int, ...], args: GemmArgs) -> Call:
        whole = self.contraction
        (inner,) = other_axes(len(whole.contracting[LHS]), outer)
        by_part = whole.replace(
            contracting=tuple((axes[inner],) for axes in whole.contracting),
            batch=tuple(
                (*permuted(summed, outer), *batch)
                for summed, batch in zip(whole.contracting, whole.batch, strict=True)
            ),
            out_sharding=None,
        )
        call = Gemm(by_part, Epilogue.cast_to(F32)).call(GemmArgs(*args.operands))

        def finish(outputs: Sequence[Array]) -> list[Array]:
            (parts,) = call.finish(outputs)
            return self.epilogue.evaluate(parts.sum(range(len(outer))), args.sides)

        return call._replace(finish=finish)

    def _call_for_cuda(self, args: GemmArgs) -> Call:
        lhs, rhs = map(prepacked.with_k_last, args.operands, self.contraction.contracting)
        return self.call(args._replace(lhs=lhs, rhs=rhs))

    def _call_for_cublaslt(self, args: GemmArgs) -> Call:
        """The library takes the bare product. XLA arranges the operands, and runs the epilogue."""
        contraction = _in_memory_order(self.contraction, args.operands)
        lhs, rhs = library_operands.as_matrices(contraction, args.operands)
        of_matrices = contraction.replace(contracting=((1,), (1,)), out_sharding=None)
        call = Gemm(of_matrices, Epilogue.cast_to(self._product_dtype())).call(GemmArgs(lhs, rhs))
        shape = contraction.result_shape(args.operands)

        def finish(outputs: Sequence[Array]) -> list[Array]:
            (padded,) = call.finish(outputs)
            product = padded[: math.prod(shape) // rhs.shape[0]].reshape(shape)
            return self.epilogue.evaluate(product, args.sides)

        return call._replace(attributes={**call.attributes, "family": "cublaslt"}, finish=finish)

    def _precision_attribute(self, operands: Sequence[Operand]) -> str | None:
        name = precision_name(self.contraction.precision)
        if name == "DEFAULT" and self.contraction.promoted and all(x.is_fp8 for x in operands):
            return "ANY_F8_ANY_F8_F32"
        return name

    def call(self, args: GemmArgs) -> Call:
        contraction = _in_memory_order(self.contraction, args.operands)
        operands = [_readable(contraction, side, args.operands[side]) for side in (LHS, RHS)]
        roles: list[tuple[str, Any]] = [("group_sizes", args.group_sizes)]
        attributes: dict[str, Any] = {"precision": self._precision_attribute(operands)}
        # The target orders its result by the operands' stored axes.
        order = list(range(len(contraction.batch[LHS])))
        for side, (name, operand) in enumerate(zip(("lhs", "rhs"), operands, strict=True)):
            roles += [(name, operand.data), (f"{name}_scale", operand.scale)]
            roles.append((f"{name}_index", operand.index))
            contracting = operand.stored_axes(contraction.contracting[side])
            attributes[f"{name}_contracting"] = targets.int_array(contracting)
            if batch := operand.stored_axes(contraction.batch[side]):
                attributes[f"{name}_batch"] = targets.int_array(batch)
            if operand.scale is not None and operand.ndim:
                attributes[f"{name}_block"] = targets.int_array(operand.block)
            places = contraction.result_axes(side, [each.ndim for each in operands])
            free = contraction.free(side, operand.ndim)
            order += [places[axis] for axis in operand.order if axis in free]
        roles += [("side", lax.transpose(each, order)) for each in args.sides]
        roles = [(name, array) for name, array in roles if array is not None]
        attributes |= {
            "operands": " ".join(name for name, _ in roles),
            "epilogue": self.epilogue.text,
        }
        if self.epilogue.constants.size:
            attributes["constants"] = self.epilogue.constants

        shape = permuted(contraction.result_shape(operands), order)
        results = [
            jax.ShapeDtypeStruct(() if r.absmax else shape, r.dtype) for r in self.epilogue.results
        ]

        def finish(outputs: Sequence[Array]) -> list[Array]:
            return [lax.transpose(x, inverse(order)) if x.ndim else x for x in outputs]

        arrays = [array for _, array in roles]
        return Call(
            targets.GEMM, arrays, results, attributes, finish, formats=byte_formats(*operands)
        )

    def labels(self, args: GemmArgs) -> AxisLabels:
        operands = args.operands
        shape = self.contraction.result_shape(operands)
        outer = tuple(f"i{axis}" for axis in range(len(shape)))
        sizes = dict(zip(outer, shape, strict=True))
        labelled: list[Any] = []
        for side, operand in enumerate(operands):
            places = self.contraction.result_axes(side, [each.ndim for each in operands])
            names: dict[int, str] = {axis: outer[place] for axis, place in places.items()}
            for i, axis in enumerate(self.contraction.contracting[side]):
                names[axis] = f"k{i}"
                sizes[f"k{i}"] = operand.shape[axis]
            labelled.append(
                operand_axes(operand, [names.get(axis) for axis in range(operand.ndim)])
            )
        groups = None if args.group_sizes is None else Axes((None,))
        sides = tuple(Axes(outer, broadcast_block(each.shape)) for each in args.sides)
        results = [Axes(() if each.absmax else outer) for each in self.epilogue.results]
        return AxisLabels(sizes, GemmArgs._make([*labelled, groups, sides]), results)

    def on_shard(self, shard: Shard, args: GemmArgs) -> list[Array]:
        inner = shard.mesh_axes([label for label in shard.labels.sizes if label[0] == "k"])
        outer = shard.mesh_axes([label for label in shard.labels.sizes if label[0] == "i"])
        if args.group_sizes is not None and shard.count("i0") > 1:
            args = args._replace(group_sizes=local_group_sizes(shard, "i0", args.group_sizes))
        results = self.epilogue.results
        wide = tuple(Result(r.value, F32, True) if r.absmax else r for r in results)
        epilogue = dataclasses.replace(self.epilogue, results=wide)
        local = Gemm(self.contraction.replace(out_sharding=None), epilogue, self.are_prepacked)
        if inner:
            # On a GPU the parts of a bf16 product travel in bf16, as XLA's own do.
            may_round = shard.device.is_gpu and favours_speed(self.contraction.precision)
            dtype = self._product_dtype() if may_round else F32
            bare = dataclasses.replace(local, epilogue=Epilogue.cast_to(dtype))
            (partial,) = bare.on_device(shard.device, args._replace(sides=()))
            outputs: Sequence[Array] = epilogue.evaluate(lax.psum(partial, inner), args.sides)
        else:
            outputs = local.on_device(shard.device, args)
        return [
            lax.bitcast_convert_type(lax.pmax(magnitude_bits(x), outer), F32).astype(r.dtype)
            if r.absmax
            else x
            for x, r in zip(outputs, results, strict=True)
        ]

    def batch(self, mapped: Any, args: GemmArgs, axes: Any) -> tuple[Sequence[Array], int]:
        if self.contraction.grouped and is_batched((axes.operands, axes.group_sizes)):
            return loop_over(mapped.size, self.bind, args, axes), 0
        scaled = self.contraction.would_copy_data(args.operands, axes.operands)
        reduces = any(each.absmax for each in self.epilogue.results)
        if scaled is not None or reduces or not is_batched(axes.operands):
            return jax.vmap(functools.partial(self._unfused, scaled), (axes,))(args), 0
        contraction, (lhs, rhs), position = self.contraction.batched(
            mapped, args.operands, axes.operands
        )
        sides = tuple(
            jnp.moveaxis(to_front(side, axis), 0, position)
            for side, axis in zip(args.sides, axes.sides, strict=True)
        )
        return Gemm(contraction, self.epilogue).bind(GemmArgs(lhs, rhs, sides=sides)), position

    def transpose(self, cotangents: Sequence[Any], args: GemmArgs) -> GemmArgs:
        """For `jax.linear_transpose` of a fused function, such as a backward pass."""
        return transpose_of(functools.partial(self.reference, None), cotangents, args)

    def _unfused(self, scaled: int | None, args: GemmArgs) -> list[Array]:
        """The bare product; then, in XLA, the scale of side `scaled` and the epilogue."""
        (lhs, rhs), factor = self.contraction.without_outer_scale(scaled, args.operands)
        (product,) = self.bare().bind(GemmArgs(lhs, rhs, args.group_sizes))
        return self.epilogue.evaluate(product * factor, args.sides)


def tile_product(
    device: Device, precision: Any, promoted: bool, dtype: np.dtype
) -> expert_tiles.Multiply:
    contraction = Contraction(((2,), (2,)), ((0,), (0,)), precision, promoted=promoted)
    op = Gemm(contraction, Epilogue.cast_to(dtype))
    return lambda lhs, rhs: op.default(device, GemmArgs(lhs, rhs))[0]


def _is_empty(args: GemmArgs) -> bool:
    return any(0 in each.shape for each in args.operands)


def _in_memory_order(contraction: Contraction, operands: Sequence[Operand]) -> Contraction:
    """Lists the contracting axes as they lie in the larger operand, so that one is not copied."""
    side = RHS if operands[RHS].data.size >= operands[LHS].data.size else LHS
    order = np.argsort(operands[side].stored_axes(contraction.contracting[side])).tolist()
    return contraction.replace(
        contracting=tuple(permuted(axes, order) for axes in contraction.contracting)
    )


def _readable(contraction: Contraction, side: int, operand: Operand) -> Operand:
    """The operand as it lies if the target reads that quickly, else a copy with K last."""
    contracting, batch = contraction.contracting[side], contraction.batch[side]
    group = contraction.group_axes(side)
    adjacent = all(np.diff(operand.stored_axes(contracting)) == 1)
    innermost = [axis for axis in operand.order if operand.shape[axis] != 1][-1:]
    if adjacent and operand.order[: len(group)] == group and not set(innermost) & set(batch):
        return operand
    return operand.stored_as((*group, *batch, *contraction.free(side, operand.ndim), *contracting))


def _rounded_to_bf16(operand: Operand) -> Operand:
    if operand.is_fp8:
        return operand
    return operand.replace(data=lax.reduce_precision(operand.data.astype(F32), 8, 7).astype(BF16))


def _in_common_dtype(arrays: Sequence[Array], contraction: Contraction) -> Sequence[Array]:
    """Two FP8 arrays of one family stay so, for XLA to hand to the vendor's library."""
    wide = {each.dtype for each in arrays if not is_fp8(each.dtype)}
    families = {each.dtype.name.endswith("fnuz") for each in arrays}
    if needs_fp8_operands(contraction.precision) or not (
        wide or len(families) > 1 or contraction.grouped
    ):
        return arrays
    dtype = F32 if len(wide) > 1 else next(iter(wide), BF16)
    return [each.astype(dtype) for each in arrays]
