"""Quantizes an operand ahead of its products, so that FP8 is what the backward pass keeps."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.interpreters import partial_eval

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import permuted
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives import row_groups
from jax_fp8._src.primitives.base import Op, Target
from jax_fp8._src.primitives.batching import batched_operand, loop_over, to_front
from jax_fp8._src.primitives.partitioning import is_unsplit
from jax_fp8._src.primitives.quantize import Form, dequantize, scale_from_absmax, wide_tangent
from jax_fp8._src.primitives.quantize_twice import QuantizeTwice
from jax_fp8._src.primitives.straight_through import (
    StraightThrough,
    held_scale_dtype,
    is_by_group,
    unwrapped,
    wrapped,
)


class PrequantizeArgs(NamedTuple):
    operand: Operand
    # For a matrix whose scales keep to groups of rows.
    group_sizes: Array | None = None
    # For a part of an array: the largest magnitude of each block of the whole.
    absmax: Array | None = None


@dataclass(frozen=True)
class Prequantize(Op[PrequantizeArgs], name="fp8_prequantize"):
    """Gives the data and the scale of each form. The data has the wide operand's tangent."""

    forms: tuple[Form, ...]
    # A weight may be quantized ahead of loops and remat. An activation would then stay in memory.
    is_weight: bool = False

    def apply(self, args: PrequantizeArgs) -> list[Operand]:
        return self._operands(self.bind(args), args.operand)

    def _operands(self, results: Sequence[Array], x: Operand) -> list[Operand]:
        return [
            Operand(data, scale, None, permuted(form.block, form.order), form.order, x.dtype)
            for form, data, scale in zip(self.forms, results[::2], results[1::2], strict=True)
        ]

    def result_avals(self, args: PrequantizeArgs) -> list[Any]:
        x, group_sizes = args.operand, args.group_sizes
        avals: list[Any] = []
        for form in self.forms:
            if group_sizes is None:
                data, scale = form.op.result_avals(form.blocked(x.replace(scale=None)))
            else:
                whole = row_groups.GroupQuantizeArgs._make(
                    [compat.struct_of(x.aval()), group_sizes]
                )
                data, scale = _by_group(form).result_avals(whole)
            dtype = StraightThrough.of(form.dtype, x.dtype, group_sizes is not None)
            avals += data.update(dtype=dtype), scale.update(dtype=held_scale_dtype(scale.dtype))
        return avals

    def lower(self, target: Target, args: PrequantizeArgs) -> list[Array]:
        quantized = self._quantized(target.device.platform, args)
        if is_unsplit(target):
            # XLA would transpose the codes where they are read: in another pass, or in a loop.
            quantized = [x.replace(data=target.device.row_major(x.data)) for x in quantized]
        if target.device.platform != "cpu" and len(quantized) == 2:
            quantized = _made_together(*quantized)
        return jax.tree.leaves([wrapped(x, args.group_sizes is not None) for x in quantized])

    def _quantized(self, platform: str | None, args: PrequantizeArgs) -> list[Operand]:
        x, group_sizes, absmax = args
        if group_sizes is not None:
            return [_by_group(form).apply(x, group_sizes) for form in self.forms]
        if absmax is not None:
            (form,) = self.forms
            return [form.quantize(x, scale_from_absmax(absmax, form.dtype, form.scale_dtype))]
        # Elsewhere each has a kernel of its own, or else XLA can fuse the two.
        if platform == "cpu" and len(self.forms) == 2 and (op := QuantizeTwice.of(x, self.forms)):
            results = op.bind(x)
            in_order = op.first == self.forms[0]
            return self._operands(results if in_order else results[2:] + results[:2], x)
        return [form.quantize(x) for form in self.forms]

    def batch(self, mapped: Any, args: PrequantizeArgs, axes: Any) -> tuple[Sequence[Array], int]:
        if args.group_sizes is not None:
            return loop_over(mapped.size, self.bind, args, axes), 0
        x, absmax = batched_operand(args.operand, axes.operand, mapped.size), args.absmax
        if absmax is not None:
            absmax = to_front(absmax, axes.absmax, mapped.size)
        forms = tuple(form.with_new_axis() for form in self.forms)
        return Prequantize(forms, self.is_weight).bind(PrequantizeArgs(x, None, absmax)), 0

    def jvp(
        self, args: PrequantizeArgs, tangents: PrequantizeArgs
    ) -> tuple[Sequence[Array], Sequence[Any]]:
        wide, derivatives = wide_tangent(args.operand, tangents.operand), []
        for form in self.forms:
            derivatives += [None if wide is None else lax.transpose(wide, form.order), None]
        return self.bind(args), derivatives


@dataclass(frozen=True)
class Restore(Op[Operand], name="fp8_restore"):
    """The wide array that one of `Prequantize`'s results stands for. It is no weight to fold."""

    def result_avals(self, x: Operand) -> list[Any]:
        return [x.aval()]

    def lower(self, target: Target, x: Operand) -> list[Array]:
        return [dequantize(unwrapped(x))]

    def batch(self, mapped: Any, x: Operand, axes: Any) -> tuple[Sequence[Array], int]:
        return self.bind(batched_operand(x, axes, mapped.size)), 0

    def jvp(self, x: Operand, tangent: Operand) -> tuple[Sequence[Array], Sequence[Any]]:
        return self.bind(x), [wide_tangent(x, tangent)]


def _made_together(now: Operand, later: Operand) -> list[Operand]:
    """XLA would keep the wide operand, and make the second form during the backward pass.

    The first form's data stays outside the barrier, so that it can fuse with what reads it.
    """
    scale, later = lax.optimization_barrier((now.scale, later))
    return [now.replace(scale=scale), later]


def _by_group(form: Form) -> row_groups.GroupQuantize:
    return row_groups.GroupQuantize(form.dtype, form.scale_dtype, form.block)


def _drop_unused_forms(used: Sequence[bool], *others: Any) -> tuple[list[bool], Any]:
    """Remat computes a layer twice, and each time needs only one of the forms."""
    eqn = others[-1]  # Later releases of JAX pass the live inputs before it.
    op = eqn.params["op"]
    kept = [i for i in range(len(op.forms)) if used[2 * i] or used[2 * i + 1]]
    if not kept:
        return [False] * len(eqn.invars), None
    params = {**eqn.params, "op": dataclasses.replace(op, forms=permuted(op.forms, kept))}
    outvars = [var for i in kept for var in eqn.outvars[2 * i : 2 * i + 2]]
    return [True] * len(eqn.invars), eqn.replace(params=params, outvars=outvars)


partial_eval.dce_rules[Prequantize.primitive] = _drop_unused_forms


def as_ordinary(x: Operand, group_sizes: Array | None) -> Operand:
    """For a lowering: an operand that may have come from `Prequantize`, as a GEMM takes it."""
    if group_sizes is not None and is_by_group(x):
        return row_groups.with_scale_of_each_row(unwrapped(x), group_sizes)
    return unwrapped(x)
