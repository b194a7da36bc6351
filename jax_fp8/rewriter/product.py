"""A product that has not been emitted yet, and takes in the steps that follow it."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jax_fp8 import compat, ffi
from jax_fp8.blocks import Blocks, Shape, inverse, other_axes, permuted
from jax_fp8.epilogue import PRODUCT, Result
from jax_fp8.formats import F32, is_wide
from jax_fp8.operand import Operand
from jax_fp8.primitives.contraction import LHS, RHS, Contraction
from jax_fp8.primitives.gemm import Gemm, GemmArgs
from jax_fp8.rewriter import sources
from jax_fp8.rewriter.graph import Node, Slot
from jax_fp8.rewriter.program import Program, can_translate, rounded, translate

_serial_numbers = itertools.count()


def _common_factors(a: Shape, b: Shape) -> list[int] | None:
    """The coarsest shape that splits the axes of both, if there is one."""
    cuts = sorted({1} | {math.prod(s[: i + 1]) for s in (a, b) for i in range(len(s))})
    if any(high % low for low, high in itertools.pairwise(cuts)):
        return None
    return [high // low for low, high in itertools.pairwise(cuts)]


def _deal(factors: Sequence[int], shape: Shape) -> list[list[int]]:
    """For each axis of `shape`, the positions of the consecutive factors that make it up."""
    positions, hands = iter(range(len(factors))), []
    for size in shape:
        hand: list[int] = []
        while math.prod(permuted(factors, hand)) != size:
            hand.append(next(positions))
        hands.append(hand)
    return hands


class Product:
    """The jaxpr may see the product reshaped and transposed. `view` lists, for each axis that it
    sees, the product's axes that make it up; sides are kept in the product's own axes."""

    def __init__(
        self,
        node: Node,
        contraction: Contraction,
        operands: Sequence[Operand],
        group_sizes: Array | None,
        on_emit: Callable[..., None],
    ) -> None:
        self.node, self.on_emit, self.serial = node, on_emit, next(_serial_numbers)
        self.contraction, self.operands, self.group_sizes = contraction, list(operands), group_sizes
        self.program = Program()
        self.values: dict[Slot, str] = {}
        self.absmaxes: dict[Slot, str] = {}
        self._restart(node.output)

    def _restart(self, slot: Slot) -> None:
        self.program, self.aval = Program(), slot.aval
        self.shape = self.contraction.result_shape(self.operands)
        self.view = [[axis] for axis in range(len(self.shape))]
        self.values.clear()
        self._hold(slot, rounded(self.program, PRODUCT, slot.dtype))

    def _hold(self, slot: Slot, value: str) -> None:
        self.values[slot], slot.product = value, self
        self.program.note_dtype(slot.dtype)

    @property
    def _seen_shape(self) -> Shape:
        return tuple(math.prod(permuted(self.shape, axes)) for axes in self.view)

    @property
    def _order(self) -> list[int]:
        seen = [axis for axes in self.view for axis in axes]
        return [*seen, *other_axes(len(self.shape), seen)]

    def _still_needed(self, after: Node) -> list[Slot]:
        return [s for s in (*self.values, *self.absmaxes) if s.uses > after.inputs.count(s)]

    def absorb(self, node: Node) -> bool:
        """Takes the node into the kernel call, if it can."""
        if node.defers_sums or any(slot in self.absmaxes for slot in node.inputs):
            return False
        needed = self._still_needed(node)
        if len(needed) >= ffi.MAX_RESULTS:
            return False
        if can_translate(node):
            return self._absorb_step(node)
        if node.name == "reduce_max":
            return self._absorb_absmax(node)
        if any(slot in self.values for slot in needed) or not self._can_rearrange(node):
            return False
        if node.name == "reduce_sum":
            return not needed and self._absorb_sum(node)
        if node.name == "transpose":
            self._transpose(node.params["permutation"])
        elif not self._reshape(node.output.shape):
            return False
        self._hold(node.output, self.values[node.inputs[0]])
        return True

    def _absorb_step(self, node: Node) -> bool:
        out = node.output.aval
        same_place = out.manual_axis_type == self.aval.manual_axis_type and (
            compat.partitions(out) == compat.partitions(self.aval)
            or not (compat.is_sharded(out) or compat.is_sharded(self.aval))
        )
        if out.shape != self._seen_shape or not same_place:
            return False
        program = self.program.copy()
        with node.context():
            inputs = [self.values.get(slot) or self._side(program, slot) for slot in node.inputs]
        value = translate(program, node, inputs)
        if not program.fits():
            return False
        self.program = program
        self._hold(node.output, value)
        return True

    def _side(self, program: Program, slot: Slot) -> str:
        if (constant := sources.constant_of(slot)) is not None:
            return program.constant(constant)
        seen = self._seen_shape
        operand = (
            sources.try_operand_of(slot)
            if slot.shape == seen and not slot.made_by("broadcast_in_dim")
            else None
        )
        if operand is not None and (scales := operand.scales) is not None:
            codes = program.side((slot, "codes"), self._in_own_axes(operand.codes()))
            scale = program.side((slot, "scale"), self._in_own_axes(scales.broadcastable()))
            return program.step("mul", codes, scale)
        array = sources.spread(slot, seen).broadcastable()
        if not sources.is_kernel_dtype(array.dtype):
            array = array.astype(F32)
        return program.side(slot, self._in_own_axes(array))

    def _in_own_axes(self, array: Array) -> Array:
        varying = {
            axis for axes, n in zip(self.view, array.shape, strict=True) if n != 1 for axis in axes
        }
        order = self._order
        split = array.reshape([self.shape[axis] if axis in varying else 1 for axis in order])
        return lax.transpose(split, inverse(order))

    def _absorb_absmax(self, node: Node) -> bool:
        (slot,) = node.inputs
        magnitude = slot.made_by("abs")
        while magnitude is None and (
            cast := slot.made_by("convert_element_type", *sources.RESHAPES)
        ):
            slot = cast.inputs[0]
            magnitude = slot.made_by("abs")
        if (
            magnitude is None
            or slot not in self.values
            or node.output.shape
            or not is_wide(node.output.dtype)
        ):
            return False
        self.absmaxes[node.output], node.output.product = self.values[node.inputs[0]], self
        return True

    def _can_rearrange(self, node: Node) -> bool:
        keeps_size = node.name in sources.RESHAPES or (
            node.name == "broadcast_in_dim"
            and math.prod(node.output.shape) == math.prod(self.shape)
        )
        if node.name == "reshape" and node.params["dimensions"] is not None:
            return False
        return (
            (keeps_size or node.name in ("transpose", "reduce_sum"))
            and 0 not in self.shape
            and not compat.is_symbolic(self.shape)
            and not self.contraction.grouped
            and not self.aval.sharding.mesh.explicit_axes
        )

    def _transpose(self, permutation: Sequence[int]) -> None:
        self.view = list(permuted(self.view, permutation))
        batch = len(self.contraction.batch[LHS])
        middle = batch + len(self.contraction.free(LHS, self.operands[LHS].ndim))
        swap = (*range(batch), *range(middle, len(self.shape)), *range(batch, middle))
        seen = [axis for axes in self.view for axis in axes if self.shape[axis] != 1]
        if seen == sorted(seen) or seen != [axis for axis in swap if self.shape[axis] != 1]:
            return
        # With the operands exchanged, the kernel writes the result transposed.
        self.operands.reverse()
        self.contraction = self.contraction.exchanged()
        self.shape = permuted(self.shape, swap)
        self.view = [[swap.index(axis) for axis in axes] for axes in self.view]
        self.program.sides = {
            k: lax.transpose(side, swap) for k, side in self.program.sides.items()
        }

    def _reshape(self, shape: Shape) -> bool:
        """Splits the product's axes until every new axis is made of whole ones."""
        order = self._order
        factors = _common_factors(permuted(self.shape, order), shape)
        if factors is None or len(factors) + self.shape.count(1) > ffi.MAX_RANK:
            return False
        hands = dict(zip(order, _deal(factors, permuted(self.shape, order)), strict=True))
        parts = [permuted(factors, hands[axis]) or (1,) for axis in range(len(self.shape))]
        starts = [0, *itertools.accumulate(map(len, parts))]
        new_axis = {p: starts[axis] + i for axis, hand in hands.items() for i, p in enumerate(hand)}
        self.contraction, self.operands = self.contraction.with_split_result(self.operands, parts)
        self.program.sides = {
            key: side.reshape(
                [
                    n if m != 1 else 1
                    for m, part in zip(side.shape, parts, strict=True)
                    for n in part
                ]
            )
            for key, side in self.program.sides.items()
        }
        self.shape = tuple(n for part in parts for n in part)
        self.view = [[new_axis[p] for p in hand] for hand in _deal(factors, shape)]
        return True

    def _absorb_sum(self, node: Node) -> bool:
        """A sum of scaled partial products over batch axes is one product with block scales."""
        summed = sorted(axis for seen in node.params["axes"] for axis in self.view[seen])
        factors = self.program.factors(self.values[node.inputs[0]])
        batch = self.contraction.batch
        if (
            factors is None
            or not summed
            or summed[-1] >= len(batch[LHS])
            or not is_wide(node.output.dtype)
        ):
            return False
        operands = list(self.operands)
        for factor, divides in factors:
            values = Blocks.broadcast(jnp.asarray(factor), self.shape).values
            for side in sorted((LHS, RHS), key=lambda side: not operands[side].is_fp8):
                if (scales := self._as_scales(values, side)) is not None:
                    operands[side] = operands[side].scaled_by(scales, divide=divides)
                    break
            else:
                return False
        kept = other_axes(len(batch[LHS]), summed)
        view = [
            [axis - sum(gone < axis for gone in summed) for axis in axes]
            for axes in permuted(self.view, other_axes(len(self.view), node.params["axes"]))
        ]
        self.operands = operands
        self.contraction = self.contraction.replace(
            contracting=tuple(
                (*permuted(batch[s], summed), *self.contraction.contracting[s]) for s in (LHS, RHS)
            ),
            batch=tuple(permuted(batch[s], kept) for s in (LHS, RHS)),
        )
        self._restart(node.output)
        self.view = view
        return True

    def _as_scales(self, values: Array, side: int) -> Blocks | None:
        """A side that varies only along one operand's axes, as that operand's scale."""
        operand = self.operands[side]
        places = self.contraction.result_axes(side, [each.ndim for each in self.operands])
        others = other_axes(values.ndim, tuple(places.values()))
        if any(values.shape[axis] != 1 for axis in others):
            return None
        values = lax.transpose(values, (*(places[axis] for axis in sorted(places)), *others))
        values = lax.squeeze(values, range(len(places), values.ndim)).astype(F32)
        values = lax.expand_dims(values, other_axes(operand.ndim, tuple(places)))
        return Blocks.broadcast(values, operand.shape)

    def emit(self) -> None:
        """Binds the kernel call, with a result for each value that still has uses."""
        wanted = [slot for slot in (*self.values, *self.absmaxes) if slot.uses]
        results = [
            Result(self.absmaxes.get(s) or self.values[s], s.dtype, s in self.absmaxes)
            for s in wanted
        ]
        op = Gemm(self.contraction, self.program.finish(results))
        args = GemmArgs(*self.operands, self.group_sizes, tuple(self.program.sides.values()))
        with self.node.context():
            self.on_emit(op, args)
            for slot, result in zip(wanted, op.bind(args), strict=True):
                if slot not in self.absmaxes:
                    result = lax.transpose(result, self._order).reshape(slot.shape)
                slot.value = result
        for slot in (*self.values, *self.absmaxes):
            slot.product = None
            if slot.value is not None:
                # A later step must use this value, and not look back through the fused steps.
                slot.producer, slot.emitted = None, True
