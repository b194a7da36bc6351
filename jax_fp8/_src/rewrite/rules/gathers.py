"""Quantizes a sharded weight before the step that gathers it, so that FP8 is what travels."""

from collections.abc import Sequence

import jax
from jax import Array, lax

from jax_fp8._src.core import primitive_moves
from jax_fp8._src.core.blocks import inverse
from jax_fp8._src.core.formats import F32, is_wide
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.native.epilogue import magnitude_bits
from jax_fp8._src.primitives.contraction import pair
from jax_fp8._src.primitives.dot import Dot, DotArgs
from jax_fp8._src.primitives.quantize import Form
from jax_fp8._src.primitives.reduce import reduce_blocks
from jax_fp8._src.primitives.residuals import Prequantize, PrequantizeArgs
from jax_fp8._src.rewrite import collectives, lookback
from jax_fp8._src.rewrite.values import Step, Value

_GATHERS = ("all_gather", "sharding_constraint", "reshard")


def quantized_first(op: Dot, args: DotArgs, values: Sequence[Value]) -> tuple[Dot, DotArgs]:
    """The same product, with its weight quantized and then gathered if its scales allow."""
    side = op.weight
    if side is None or op.is_derivative:
        return op, args
    weight, value = args.operands[side], values[side]
    forward, residual = op.forward_form(side, weight), op.residual_form(side, weight)
    if forward is None or weight.scale is not None or weight.shape != value.shape:
        return op, args
    now = _gathered(value, forward)
    if now is None:
        return op, args
    shares_form = residual is not None and residual.has_values_of(forward)
    later = None if residual is None or shares_form else _gathered(value, residual)
    if later is None and not shares_form:
        # The input's gradient must not meet a weight that was quantized for another product.
        later = weight
    lhs, rhs = pair(side, now, args.operands[1 - side])
    residuals = pair(side, later, args.residuals[1 - side])
    return op.replace(by_default=False), DotArgs(lhs, rhs, args.group_sizes, residuals)


def _gathered(value: Value, form: Form) -> Operand | None:
    """None unless the value is gathered, and at most cast or transposed since."""
    steps = []
    while step := value.made_by("convert_element_type", "transpose"):
        steps.append(step)
        value = step.inputs[0]
    gather = value.made_by(*_GATHERS)
    if gather is None or not is_wide(value.dtype) or not _keeps_its_mesh(gather):
        return None
    # The later steps are applied to each device's part.
    part, axes = lookback.jax_array_of(gather.inputs[0]), tuple(range(len(value.shape)))
    if part.ndim != len(axes):
        return None
    for step in reversed(steps):
        if step.name == "transpose":
            order = step.params["permutation"]
            part, axes = lax.transpose(part, order), tuple(axes[axis] for axis in order)
        else:
            part = part.astype(step.output.dtype)

    absmax = None
    if gather.name == "all_gather":
        axis = axes.index(gather.params["all_gather_dimension"])
        block = form.block[axis]
        if block is None:
            absmax = _absmax_of_all(gather, part, form)
        elif part.shape[axis] % block:
            return None
    (quantized,) = Prequantize((form,), True).apply(PrequantizeArgs(Operand.of(part), None, absmax))
    as_gathered = quantized.transpose(inverse(axes))
    if gather.name == "all_gather":
        return collectives.all_gather(gather.node.eqn, as_gathered).transpose(axes)
    if gather.name == "sharding_constraint":
        return _constrained(gather.params["sharding"], as_gathered).transpose(axes)
    return primitive_moves.move_operands(gather.node.eqn, [as_gathered], ())[0].transpose(axes)


def _constrained(sharding: jax.NamedSharding, x: Operand) -> Operand:
    """The scale goes along, or XLA would split the data again to lie as that does."""
    spec = x.stored_spec(sharding.spec)
    following = [axes if size == 1 else None for axes, size in zip(spec, x.block, strict=True)]
    # XLA gathers the operand of the step before a constraint, which must be bytes as well.
    leaves = lax.optimization_barrier(x.data), x.scale
    placed = tuple(sharding.update(spec=jax.P(*each)) for each in (spec, following))
    data, scale = lax.with_sharding_constraint(leaves, placed)
    return x.replace(data=data, scale=scale)


def _keeps_its_mesh(gather: Step) -> bool:
    if gather.node.defers_sums:
        return False
    if gather.name == "sharding_constraint":
        return isinstance(gather.params["sharding"], jax.NamedSharding)
    return gather.output.aval.sharding.mesh == gather.inputs[0].var.aval.sharding.mesh


def _absmax_of_all(gather: Step, part: Array, form: Form) -> Array:
    """For blocks that span the devices. The order of the bits keeps NaN."""
    own = reduce_blocks("absmax", lax.stop_gradient(part), form.block).astype(F32)
    names, groups = gather.params["axis_name"], gather.params["axis_index_groups"]
    largest = lax.pmax(magnitude_bits(own), names, axis_index_groups=groups)
    return lax.bitcast_convert_type(largest, F32)
