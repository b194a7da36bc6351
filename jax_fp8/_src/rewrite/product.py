"""A product that has not been emitted yet, and takes in the steps that follow it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.analysis.fp8_flow import fits_an_epilogue
from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Blocks, Shape, inverse, other_axes, permuted
from jax_fp8._src.core.formats import BF16, F32, is_wide
from jax_fp8._src.core.primitive_moves import RESHAPES
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.native import targets
from jax_fp8._src.native.epilogue import PRODUCT, Epilogue, Result
from jax_fp8._src.primitives.contraction import LHS, RHS, Contraction
from jax_fp8._src.primitives.fusion import may_fuse
from jax_fp8._src.primitives.gemm import Gemm, GemmArgs
from jax_fp8._src.rewrite import lookback, shared_calls
from jax_fp8._src.rewrite.accounting import Recorder
from jax_fp8._src.rewrite.epilogue_builder import EpilogueBuilder, rounded, translate
from jax_fp8._src.rewrite.shared_calls import Finished, Gate, form_of
from jax_fp8._src.rewrite.values import Step, Value

_serial_numbers = itertools.count()


def _common_factors(a: Shape, b: Shape) -> list[int] | None:
    """The coarsest shape that splits the axes of both, if there is one."""
    cuts = sorted({1} | {math.prod(s[: i + 1]) for s in (a, b) for i in range(len(s))})
    if any(high % low for low, high in itertools.pairwise(cuts)):
        return None
    return [high // low for low, high in itertools.pairwise(cuts)]


def _factors_by_axis(factors: Sequence[int], shape: Shape) -> list[list[int]]:
    """For each axis of `shape`, the positions of the consecutive factors that make it up."""
    positions, groups = iter(range(len(factors))), []
    for size in shape:
        group: list[int] = []
        while math.prod(permuted(factors, group)) != size:
            group.append(next(positions))
        groups.append(group)
    return groups


def _split_side(side: Array, parts: Sequence[Shape]) -> Array:
    """Axis i becomes axes of sizes `parts[i]`, or of size 1 if the side broadcasts along it."""
    shape: list[int] = []
    for size, part in zip(side.shape, parts, strict=True):
        shape += (1,) * len(part) if size == 1 else part
    return side.reshape(shape)


def _lie_alike(a: Any, b: Any) -> bool:
    """Whether arrays of these types are split across the same devices in the same way."""
    if a is b:
        return True
    is_sharded = compat.is_sharded(a) or compat.is_sharded(b)
    same_shards = not is_sharded or compat.partitions(a) == compat.partitions(b)
    return same_shards and a.manual_axis_type == b.manual_axis_type


class Product:
    """The jaxpr may see the product reshaped and transposed. `view` lists, for each axis that it
    sees, the product's axes that make it up; sides are kept in the product's own axes."""

    def __init__(
        self,
        node: Node,
        contraction: Contraction,
        args: GemmArgs,
        record: Recorder,
        offset_term: Array | None = None,
        lhs: Value | None = None,
    ) -> None:
        """With the value that its `lhs` was made of, it may share a call."""
        self.node, self.record, self.serial = node, record, next(_serial_numbers)
        self.contraction, self.operands = contraction, list(args.operands)
        self.group_sizes, self.offset_term = args.group_sizes, offset_term
        # Each value that the call can give, with its name in the program.
        self.names: dict[Value, str] = {}
        self.absmaxes: dict[Value, str] = {}
        # Those that are the absolute value of another, so that their maximum is an absmax.
        self.magnitudes: set[Var] = set()
        self.gate: Gate | None = None
        # The pending products of one lhs, with this among them.
        self.family: list[Product] = []
        is_plain = not (contraction.grouped or contraction.batch[LHS])
        if lhs is not None and is_plain and may_fuse(lhs.var.aval, node.output.aval):
            self.family = lhs.products = lhs.products or []
        self.family.append(self)

    def start(self, value: Value) -> None:
        """Takes `value` as the bare product."""
        self.program, self.aval = EpilogueBuilder(), value.var.aval
        self.shape = self.contraction.result_shape(self.operands)
        self.view = [[axis] for axis in range(len(self.shape))]
        name = PRODUCT
        if self.offset_term is not None:
            name = self.program.step("add", name, self.program.side("offset", self.offset_term))
        self._hold(value, rounded(self.program, name, value.dtype))

    def _hold(self, value: Value, name: str) -> None:
        self.names[value], value.pending = name, self
        self.seen_shape = value.shape
        self.program.note_dtype(value.dtype)

    @property
    def _is_seen_as_it_is(self) -> bool:
        return self.view == [[axis] for axis in range(len(self.shape))]

    @property
    def _order(self) -> list[int]:
        seen = [axis for axes in self.view for axis in axes]
        return [*seen, *other_axes(len(self.shape), seen)]

    def absorb(self, step: Step, output: Value) -> bool:
        """Takes the step into the kernel call, if it can."""
        if any(value in self.absmaxes for value in step.inputs):
            return False
        if not self.aval.sharding.mesh.empty and step.node.defers_sums:
            return False
        self.names = {value: name for value, name in self.names.items() if value.uses}
        held = (*self.names, *self.absmaxes)
        needed_later = [value for value in held if value.uses > step.inputs.count(value)]
        if len(needed_later) >= targets.MAX_RESULTS:
            return False
        if fits_an_epilogue(step.node):
            return self._absorb_elementwise(step, output)
        if step.name == "reduce_max":
            return self._absorb_absmax(step, output)
        if any(value in self.names for value in needed_later) or not self._can_rearrange(step):
            return False
        if step.name == "reduce_sum":
            return not needed_later and self._absorb_sum(step, output)
        if step.name == "transpose":
            self._transpose(step.params["permutation"])
        elif not self._reshape(output.shape):
            return False
        self._follow(step, output, self.names[step.inputs[0]])
        return True

    def _has_lhs_of(self, other: "Product") -> bool:
        def lhs_of(x: Product) -> Any:
            of_rhs = x.contraction.contracting[LHS], ()
            return form_of(x.operands[LHS]), x.contraction.replace(contracting=of_rhs)

        return other.family is self.family and lhs_of(other) == lhs_of(self)

    def _leave_family(self) -> None:
        self.family.remove(self)
        self.family = [self]

    def take_as_gate(self, other: "Product") -> bool:
        """Takes in a product of the same lhs that is about to be combined with this one."""
        lies_alike = (other.contraction, other.view) == (self.contraction, self.view)
        if not (lies_alike and self._has_lhs_of(other)):
            return False
        if self.gate or other.gate or other.absmaxes:
            return False
        if form_of(other.operands[RHS]) != form_of(self.operands[RHS]):
            return False
        program = self.program.copy()
        names = program.add_gate(other.program)
        wanted = [x for x in (*self.names, *self.absmaxes, *other.names) if x.uses]
        if not program.fits() or len(wanted) > targets.MAX_RESULTS:
            return False
        in_bf16 = other.aval.dtype == BF16 and other.offset_term is None
        self.program, self.gate = program, Gate(other.operands[RHS], BF16 if in_bf16 else F32)
        bare = Gemm(other.contraction, Epilogue.cast_to(F32))
        other.record(bare, GemmArgs(other.operands[LHS], other.operands[RHS]))
        for value, name in other.names.items():
            self.names[value], value.pending = names[name], self
        self.magnitudes |= other.magnitudes
        other._close()
        return True

    def _follow(self, step: Step, output: Value, name: str) -> None:
        self._hold(output, name)
        is_view = step.name == "convert_element_type" or step.name in RESHAPES
        if step.name == "abs" or (is_view and step.inputs[0].var in self.magnitudes):
            self.magnitudes.add(output.var)

    def _absorb_elementwise(self, step: Step, output: Value) -> bool:
        if output.shape != self.seen_shape or not _lie_alike(output.var.aval, self.aval):
            return False
        program = self.program.copy()
        inputs = [self.names.get(each) or self._side(program, step, each) for each in step.inputs]
        name = translate(program, step.node, inputs)
        if not program.fits():
            return False
        self.program = program
        self._follow(step, output, name)
        return True

    def _side(self, program: EpilogueBuilder, step: Step, value: Value) -> str:
        if (constant := lookback.constant_of(value)) is not None:
            return program.constant(constant)
        seen = self.seen_shape
        is_whole = value.shape == seen and not value.made_by("broadcast_in_dim")
        with step.node.context():
            operand = lookback.try_operand_of(value) if is_whole else None
            if (
                operand is not None
                and operand.offset is None
                and (scales := operand.scales) is not None
            ):
                codes = program.side((value.var, "codes"), self._in_own_axes(operand.codes()))
                scale = self._in_own_axes(scales.broadcastable())
                return program.step("mul", codes, program.side((value.var, "scale"), scale))
            array = lookback.blocks_of(value, seen).broadcastable()
            if not lookback.is_kernel_dtype(array.dtype):
                array = array.astype(F32)
            return program.side(value.var, self._in_own_axes(array))

    def _in_own_axes(self, array: Array) -> Array:
        if self._is_seen_as_it_is:
            return array
        varying = {
            axis for axes, n in zip(self.view, array.shape, strict=True) if n != 1 for axis in axes
        }
        order = self._order
        split = array.reshape([self.shape[axis] if axis in varying else 1 for axis in order])
        return lax.transpose(split, inverse(order))

    def _absorb_absmax(self, step: Step, output: Value) -> bool:
        (value,) = step.inputs
        if value.var not in self.magnitudes or output.shape or not is_wide(output.dtype):
            return False
        self.absmaxes[output], output.pending = self.names[value], self
        return True

    def _can_rearrange(self, step: Step) -> bool:
        keeps_size = step.name in RESHAPES or (
            step.name == "broadcast_in_dim"
            and math.prod(step.output.shape) == math.prod(self.shape)
        )
        if step.name == "reshape" and step.params["dimensions"] is not None:
            return False
        return (
            (keeps_size or step.name in ("transpose", "reduce_sum"))
            and 0 not in self.shape
            and not compat.is_symbolic(self.shape)
            and not self.contraction.grouped
            and self.gate is None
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
        self._leave_family()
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
        if factors is None or len(factors) + self.shape.count(1) > targets.MAX_RANK:
            return False
        old_groups = _factors_by_axis(factors, permuted(self.shape, order))
        groups = dict(zip(order, old_groups, strict=True))
        parts = [permuted(factors, groups[axis]) or (1,) for axis in range(len(self.shape))]
        starts = [0, *itertools.accumulate(map(len, parts))]
        # The product's new axis for each factor.
        axis_of = {
            factor: starts[axis] + i
            for axis, group in groups.items()
            for i, factor in enumerate(group)
        }
        self.contraction, self.operands = self.contraction.with_split_result(self.operands, parts)
        self.program.sides = {k: _split_side(side, parts) for k, side in self.program.sides.items()}
        self.shape = tuple(n for part in parts for n in part)
        self.view = [[axis_of[f] for f in group] for group in _factors_by_axis(factors, shape)]
        return True

    def _absorb_sum(self, step: Step, output: Value) -> bool:
        """A sum of scaled partial products over batch axes is one product with block scales."""
        summed = sorted(axis for seen in step.params["axes"] for axis in self.view[seen])
        factors = self.program.factors(self.names[step.inputs[0]])
        batch = self.contraction.batch
        if (
            factors is None
            or not summed
            or summed[-1] >= len(batch[LHS])
            or not is_wide(output.dtype)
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
            for axes in permuted(self.view, other_axes(len(self.view), step.params["axes"]))
        ]
        self._leave_family()
        self.operands = operands
        self.contraction = self.contraction.replace(
            contracting=tuple(
                (*permuted(batch[s], summed), *self.contraction.contracting[s]) for s in (LHS, RHS)
            ),
            batch=tuple(permuted(batch[s], kept) for s in (LHS, RHS)),
        )
        self.start(output)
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

    def emit(self, without: "Product | None" = None) -> None:
        """Binds the kernel call, which the pending products of the same lhs share.

        It does nothing if this one has had its call.
        """
        if not self._wanted():
            return self._close()
        others = [x for x in self.family if x not in (self, without) and self._has_lhs_of(x)]
        products = [self, *filter(Product._wanted, others)][: targets.MAX_PRODUCTS]
        products.sort(key=lambda product: product.serial)
        with self.node.context():
            results = iter(shared_calls.bind([product._finished() for product in products]))
            for product in products:
                for value in product._wanted():
                    value.array = product._as_seen(value, next(results))
                product._close()

    def _wanted(self) -> list[Value]:
        return [value for value in (*self.names, *self.absmaxes) if value.uses]

    def _finished(self) -> Finished:
        names = self.names | self.absmaxes
        results = [Result(names[x], x.dtype, x in self.absmaxes) for x in self._wanted()]
        op = Gemm(self.contraction, self.program.finish(results))
        lhs, rhs = self.operands
        args = GemmArgs(lhs, rhs, self.group_sizes, tuple(self.program.sides.values()))
        gate_side: Any = () if self.gate is None else (np.zeros((1,) * len(self.shape), F32),)
        self.record(op, args._replace(sides=args.sides + gate_side))
        return Finished(op, args, self.gate)

    def _as_seen(self, value: Value, result: Array) -> Array:
        if value in self.absmaxes or self._is_seen_as_it_is:
            return result
        return lax.reshape(lax.transpose(result, self._order), value.shape)

    def _close(self) -> None:
        for value in (*self.names, *self.absmaxes):
            if value.pending is self:
                value.pending = None
        self.names, self.absmaxes = {}, {}
        if self in self.family:
            self.family.remove(self)
        self.family = []
