"""The scaled product with its epilogue: jax_fp8_gemm."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8 import compat, ffi
from jax_fp8.blocks import broadcast_block, inverse, permuted
from jax_fp8.epilogue import Epilogue, Result, magnitude_bits
from jax_fp8.formats import BF16, F32, is_fp8
from jax_fp8.operand import Operand
from jax_fp8.precision import allows_quantizing, favours_speed, needs_fp8_operands, precision_name
from jax_fp8.primitives import kept_casts
from jax_fp8.primitives.batching import is_batched, to_front
from jax_fp8.primitives.contraction import LHS, RHS, Contraction
from jax_fp8.primitives.device import Device
from jax_fp8.primitives.kernel import Call, KernelOp
from jax_fp8.primitives.partitioning import Axes, Labels, Shard, operand_axes
from jax_fp8.primitives.xla_product import XlaProduct

Sides = tuple[Array, ...]


def loop_over(size: int, function: Any, args: Any, axes: Any) -> Any:
    """vmap as a loop, for grouped products, which have no batch axes."""
    tree: Any
    leaves, tree = jax.tree.flatten(args)
    pairs = list(zip(leaves, tree.flatten_up_to(axes), strict=True))

    def one(i: Array) -> Any:
        picked = [x if a is None else lax.dynamic_index_in_dim(x, i, a, False) for x, a in pairs]
        return function(*tree.unflatten(picked))

    return lax.map(one, jnp.arange(size))


@dataclass(frozen=True)
class Gemm(KernelOp, name="fp8_gemm"):
    """Binds (lhs, rhs, group_sizes or None, sides). Each side has the result's rank."""

    contraction: Contraction
    epilogue: Epilogue

    def bare(self) -> "Gemm":
        return Gemm(self.contraction, Epilogue.cast_to(F32))

    def result_avals(self, *args: Any) -> list[Any]:
        product = self.contraction.result_aval(args[LHS], args[RHS], args[2], F32)
        return [
            compat.reshaped(product, (), each.dtype, ())
            if each.absmax
            else product.update(dtype=each.dtype)
            for each in self.epilogue.results
        ]

    def reference(self, platform: str | None, *args: Any) -> list[Array]:
        *operands, group_sizes, sides = args
        contraction = self.contraction.replace(out_sharding=None)
        if platform == "cpu" and precision_name(contraction.precision) != "DEFAULT":
            # XLA's CPU backend refuses most algorithms, and its f32 satisfies them all.
            contraction = contraction.replace(precision=lax.Precision.HIGHEST)
        if precision_name(self.contraction.precision) == "BF16_BF16_F32":
            operands = [_rounded_to_bf16(each) for each in operands]
        outer = [contraction.has_outer_scale(side, operands[side]) for side in (LHS, RHS)]
        if any(each.scale is not None and not o for each, o in zip(operands, outer, strict=True)):
            # Scales go in before the product, which must then not round them.
            exact = contraction.replace(precision=lax.Precision.HIGHEST)
            product = exact.plain(
                operands[LHS].widened(), operands[RHS].widened(), group_sizes, F32
            )
        else:
            lhs, rhs = _in_common_dtype([each.codes() for each in operands], contraction)
            product = contraction.plain(lhs, rhs, group_sizes, F32)
            for side in (LHS, RHS):
                if outer[side]:
                    product = product * contraction.outer_scale(side, operands)
        return self.epilogue.evaluate(product, sides)

    def default(self, device: Device, *args: Any) -> Sequence[Array]:
        if not device.is_accelerator:
            return self.reference(device.platform, *args)
        *operands, group_sizes, sides = args
        contraction = self.contraction.replace(out_sharding=None)
        if precision_name(contraction.precision) == "BF16_BF16_F32":
            operands = [_rounded_to_bf16(each) for each in operands]
            contraction = contraction.replace(precision=lax.Precision.DEFAULT, promoted=True)
        if allows_quantizing(contraction.precision) and not any(0 in x.shape for x in operands):
            # Steps that follow a bf16 product run in bf16, which would round a side's scale.
            rounds_freely = favours_speed(contraction.precision) or not self.epilogue.steps
            in_bf16 = self.epilogue.bf16_values > 0 and rounds_freely
            product = XlaProduct(device, contraction, operands, group_sizes, in_bf16).value()
            if product is not None:
                return self.epilogue.evaluate(product, sides)
        operands = [kept_casts.for_dot(each) for each in operands]
        return self.reference(device.platform, *operands, group_sizes, sides)

    def _precision_attribute(self, operands: Sequence[Operand]) -> str | None:
        name = precision_name(self.contraction.precision)
        if name == "DEFAULT" and self.contraction.promoted and all(x.is_fp8 for x in operands):
            return "ANY_F8_ANY_F8_F32"
        return name

    def call(self, *args: Any) -> Call:
        *given, group_sizes, sides = args
        contraction = _in_memory_order(self.contraction, given)
        operands = [_readable(contraction, side, given[side]) for side in (LHS, RHS)]
        roles: list[tuple[str, Any]] = [("group_sizes", group_sizes)]
        attributes: dict[str, Any] = {"precision": self._precision_attribute(operands)}
        # The target orders its result by the operands' stored axes.
        order = list(range(len(contraction.batch[LHS])))
        for side, (name, operand) in enumerate(zip(("lhs", "rhs"), operands, strict=True)):
            roles += [(name, operand.data), (f"{name}_scale", operand.scale)]
            roles.append((f"{name}_index", operand.index))
            for kind, pair in (
                ("contracting", contraction.contracting),
                ("batch", contraction.batch),
            ):
                if pair[side] or kind == "contracting":
                    attributes[f"{name}_{kind}"] = ffi.int_array(operand.stored_axes(pair[side]))
            if operand.scale is not None and operand.ndim:
                attributes[f"{name}_block"] = ffi.int_array(operand.block)
            places = contraction.result_axes(side, [each.ndim for each in operands])
            free = contraction.free(side, operand.ndim)
            order += [places[axis] for axis in operand.order if axis in free]
        roles += [("side", lax.transpose(each, order)) for each in sides]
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

        return Call(ffi.GEMM, [array for _, array in roles], results, attributes, finish)

    def labels(self, *args: Any) -> Labels:
        *operands, group_sizes, sides = args
        shape = self.contraction.result_shape(operands)
        outer = tuple(f"i{axis}" for axis in range(len(shape)))
        sizes = dict(zip(outer, shape, strict=True))
        labelled = []
        for side, operand in enumerate(operands):
            places = self.contraction.result_axes(side, [each.ndim for each in operands])
            names: dict[int, str] = {axis: outer[place] for axis, place in places.items()}
            for i, axis in enumerate(self.contraction.contracting[side]):
                names[axis] = f"k{i}"
                sizes[f"k{i}"] = operand.shape[axis]
            labelled.append(
                operand_axes(operand, [names.get(axis) for axis in range(operand.ndim)])
            )
        groups = None if group_sizes is None else Axes((None,))
        side_axes = tuple(Axes(outer, broadcast_block(each.shape)) for each in sides)
        results = [Axes(() if each.absmax else outer) for each in self.epilogue.results]
        return Labels(sizes, (*labelled, groups, side_axes), results)

    def on_shard(self, shard: Shard, *args: Any) -> list[Array]:
        lhs, rhs, group_sizes, sides = args
        inner = shard.mesh_axes([label for label in shard.labels.sizes if label[0] == "k"])
        outer = shard.mesh_axes([label for label in shard.labels.sizes if label[0] == "i"])
        if group_sizes is not None and shard.count("i0") > 1:
            rows = shard.local_size("i0")
            ends = jnp.cumsum(jnp.clip(group_sizes, 0, shard.labels.sizes["i0"]))
            ends = jnp.clip(ends - lax.axis_index(shard.split["i0"]) * rows, 0, rows)
            group_sizes = jnp.diff(ends, prepend=0)
        results = self.epilogue.results
        wide = tuple(Result(r.value, F32, True) if r.absmax else r for r in results)
        epilogue = dataclasses.replace(self.epilogue, results=wide)
        local = Gemm(self.contraction.replace(out_sharding=None), epilogue)
        if inner:
            (partial,) = local.bare().on_device(shard.device, lhs, rhs, group_sizes, ())
            outputs: Sequence[Array] = epilogue.evaluate(lax.psum(partial, inner), sides)
        else:
            outputs = local.on_device(shard.device, lhs, rhs, group_sizes, sides)
        return [
            lax.bitcast_convert_type(lax.pmax(magnitude_bits(x), outer), F32).astype(r.dtype)
            if r.absmax
            else x
            for x, r in zip(outputs, results, strict=True)
        ]

    def batch(self, mapped: Any, args: Any, axes: Any) -> tuple[Sequence[Array], int]:
        if self.contraction.grouped and is_batched(axes[:3]):
            return loop_over(mapped.size, self.bind, args, axes), 0
        scaled = self.contraction.would_copy_data(args[:2], axes[:2])
        reduces = any(each.absmax for each in self.epilogue.results)
        if scaled is not None or reduces or not is_batched(axes[:2]):

            def in_parts(*args: Any) -> list[Array]:
                *operands, group_sizes, sides = args
                factor: Any = 1
                if scaled is not None:
                    factor = self.contraction.outer_scale(scaled, operands)
                    operands[scaled] = operands[scaled].with_scales(None)
                (product,) = self.bare().bind(*operands, group_sizes, ())
                return self.epilogue.evaluate(product * factor, sides)

            return jax.vmap(in_parts, axes)(*args), 0
        contraction, operands, position = self.contraction.batched(mapped, args[:2], axes[:2])
        sides = tuple(
            jnp.moveaxis(to_front(side, axis), 0, position)
            for side, axis in zip(args[3], axes[3], strict=True)
        )
        return Gemm(contraction, self.epilogue).bind(*operands, None, sides), position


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
