"""Looks back from a use to what a value is made of.

A product asks for its inputs as FP8 operands or as small arrays. Only a use that needs the array
itself runs the deferred steps as they were written. Each answer is remembered, failures too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fp8._src.core import compat, primitive_moves
from jax_fp8._src.core.blocks import Blocks, Shape
from jax_fp8._src.core.formats import BOOL, E8M0, F32, FLOATS, SCALES, is_fp8, is_one_of, is_wide
from jax_fp8._src.core.moves import NeedsWidening
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir.graph import Node
from jax_fp8._src.ir.traits import Trait, having
from jax_fp8._src.primitives.dot import DEFERRED_SUMS
from jax_fp8._src.primitives.quantize import dequantize
from jax_fp8._src.rewrite import collectives, deferral, masking
from jax_fp8._src.rewrite.values import Obstacle, Step, Value

_LOOKUPS, _KEEP_CONSTANTS = having(Trait.INDEXES), having(Trait.KEEPS_CONSTANT)
_KEEP_TABLES = having(Trait.IDLE) | {"convert_element_type", "transpose", "mul", "div"}


class _Blocked(Exception):
    """An input of the step that is being folded has an obstacle."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


# A value as an array.


def compute(step: Step) -> list[Array]:
    inputs = [array_of(value, step.node) for value in step.inputs]
    with step.node.context():
        return compat.bind_again(step.node.eqn, inputs)


def array_of(value: Value, user: Node | None = None) -> Array:
    if value.pending is not None:
        value.pending.emit()
    if value.array is None:
        value.array = _make_array(value, user)
    return value.array


def jax_array_of(value: Value) -> Array:
    """A jaxpr's constants may be Python's or NumPy's."""
    array = array_of(value)
    return array if isinstance(array, jax.Array) else jnp.asarray(array)


def _make_array(value: Value, user: Node | None) -> Array:
    step = value.step
    if step is None:
        assert value.operand is not None
        if value.on_widening is not None:
            value.on_widening(value, user)
        return dequantize(value.operand)
    # Widen the rows that are looked up, and not the whole table.
    looks_up = step.name in _LOOKUPS and _is_fp8_table(step.inputs[0])
    if looks_up and (rows := try_operand_of(value)) is not None:
        with step.node.context():
            return dequantize(rows)
    (array,) = compute(step)
    if not deferral.worth_remembering(step):
        forget_step(value)
    for each in step.inputs:
        deferral.finish_use(each)
    return array


def _is_fp8_table(value: Value) -> bool:
    """Whether it is held in FP8, and at most cast, scaled or turned since."""
    step = value.step
    if step is None:
        return value.operand is not None
    # Only one input is followed, or a chain of `y * y` would take twice as long with each step.
    source = next((each for each in step.inputs if each.provenance.from_fp8), None)
    return step.name in _KEEP_TABLES and source is not None and _is_fp8_table(source)


def forget_step(value: Value) -> None:
    """Frees the steps behind a value, after folding them if they do fold."""
    try_operand_of(value)
    value.step = None


# A value as a number, or as a small array.


def constant_of(value: Value) -> float | None:
    """The number that fills the value, if it is known while tracing."""
    step = value.step
    if step is not None and step.name in _KEEP_CONSTANTS:
        inner = constant_of(step.inputs[0])
        keeps_value = is_one_of(value.dtype, FLOATS) or value.dtype == step.inputs[0].dtype
        if inner is None or not keeps_value:
            return None
        with np.errstate(over="ignore"):
            return float(np.array(-inner if step.name == "neg" else inner).astype(value.dtype))
    if step is None and value.shape == () and not isinstance(value.array, jax.Array | None):
        return None if np.iscomplexobj(value.array) else float(value.array)
    return None


def is_kernel_dtype(dtype: Any) -> bool:
    return is_one_of(dtype, (*FLOATS, E8M0, BOOL))


def _only_adds_axes(step: Step) -> bool:
    """As to a bias. Then the step as it was written is the quickest to trace."""
    if step.name != "broadcast_in_dim" or step.inputs[0].step is not None:
        return False
    return math.prod(step.inputs[0].shape) == math.prod(step.output.shape)


def _blocks_of(value: Value, keep_rounding: bool) -> Blocks:
    step = value.step
    if step is None or _only_adds_axes(step):
        return Blocks.broadcast(jax_array_of(value), value.shape)
    inner, is_sharded = step.inputs[0], compat.is_sharded(value.var.aval)
    if step.name == "convert_element_type" and not is_sharded:
        blocks = _blocks_of(inner, keep_rounding)
        is_exact = value.dtype == F32 or inner.dtype == BOOL
        can_skip = is_wide(value.dtype) and is_kernel_dtype(inner.dtype)
        if can_skip and (is_exact or not keep_rounding):
            return blocks
        return blocks.map(lambda values: values.astype(inner.dtype).astype(value.dtype))
    route = primitive_moves.rearrangements(step.node.eqn)
    if route is not None and not is_sharded:
        return primitive_moves.move_blocks(route, _blocks_of(inner, keep_rounding))
    if route is not None and step.name == "broadcast_in_dim":
        whole = Blocks.broadcast(jax_array_of(inner), inner.shape)
        return primitive_moves.move_blocks(route, whole)
    return Blocks.broadcast(jax_array_of(value), value.shape)


def blocks_of(value: Value, shape: Shape, *, keep_rounding: bool = False) -> Blocks:
    """An input of an elementwise step of `shape`, at its own size.

    It is seen through broadcasts, repeats, reshapes and casts.
    """
    blocks = _blocks_of(value, keep_rounding)
    return blocks.broadcast_to(shape) if value.shape else Blocks.broadcast(blocks.values, shape)


# A value as an operand.


def operand_of(value: Value) -> Operand | Obstacle:
    """The value as FP8 data and a scale, or else the step that is in the way."""
    if value.operand is None and value.obstacle is None:
        found = _fold(value)
        if isinstance(found, Operand):
            value.operand = found
        else:
            value.obstacle = found
    if value.operand is not None:
        return value.operand
    if is_fp8(value.dtype) and not value.provenance.is_tangent:
        return Operand.of(jax_array_of(value))
    assert value.obstacle is not None
    return value.obstacle


def try_operand_of(value: Value) -> Operand | None:
    found = operand_of(value) if value.provenance.from_fp8 else None
    return found if isinstance(found, Operand) else None


def operand_or_array(value: Value) -> Operand | Array:
    operand = try_operand_of(value) if is_wide(value.dtype) else None
    return array_of(value) if operand is None else operand


def wide_operand_of(value: Value) -> Operand:
    """A wide value as it lies: seen through transposes, and through casts that lose nothing."""
    if step := value.made_by("transpose"):
        return wide_operand_of(step.inputs[0]).transpose(step.params["permutation"])
    step = value.made_by("convert_element_type")
    if step and value.dtype == F32 and is_wide(step.inputs[0].dtype) and not step.has_tangent:
        return wide_operand_of(step.inputs[0]).replace(dtype=F32)
    return Operand.of(jax_array_of(value))


def _fold(value: Value) -> Operand | Obstacle:
    step = value.step
    if step is None or step.name not in FOLDS or value.provenance.is_tangent:
        return Obstacle(value.provenance.lost_at)
    if not any(each.provenance.from_fp8 for each in step.inputs):
        return Obstacle(value.provenance.lost_at)
    folded = fold_step(step)
    return folded if isinstance(folded, Obstacle) else folded[0]


def fold_step(step: Step) -> list[Operand] | Obstacle:
    """The step's outputs, as operands."""
    if step.node.defers_sums:
        return Obstacle(step.node, DEFERRED_SUMS)
    try:
        with step.node.context():
            return FOLDS[step.name](step)
    except NeedsWidening as error:
        return Obstacle(step.node, str(error))
    except _Blocked as error:
        return error.obstacle


def _folded(value: Value) -> Operand:
    found = operand_of(value)
    if isinstance(found, Obstacle):
        raise _Blocked(found)
    return found


def _of_one_format(values: Sequence[Value], advice: str) -> list[Operand]:
    parts = [part for part in map(try_operand_of, values) if part is not None]
    if len(parts) != len(values) or len({part.format for part in parts}) != 1:
        raise NeedsWidening(advice)
    return parts


def _move(step: Step) -> list[Operand]:
    count = primitive_moves.data_count(step.node.eqn)
    if count == 1:
        data = [_folded(step.inputs[0])]
    else:
        advice = "join only arrays of one FP8 format, or make a cache with jax_fp8.quantize_cache"
        data = _of_one_format(step.inputs, advice)
    indices = [array_of(value) for value in step.inputs[count:]]
    if indices and data[0].data.ndim == 2 and step.inputs[0].provenance.is_input:
        data = [_tied_to(data[0], indices)]
    return primitive_moves.move_operands(step.node.eqn, data, indices)


def _tied_to(table: Operand, indices: Sequence[Array]) -> Operand:
    """XLA's CPU backend looks FP8 up as f16, and in a loop would widen the table beforehand."""
    if not any(isinstance(index, jax.core.Tracer) for index in indices):
        return table
    return table.replace(data=jax.lax.optimization_barrier((table.data, indices))[0])


def _scale(step: Step) -> Operand:
    output, (first, second) = step.output, step.inputs
    roles = [(first, second), (second, first)] if step.name == "mul" else [(first, second)]
    for data, factor in roles:
        fills_output = data.shape == output.shape and data.dtype == output.dtype
        if data.provenance.from_fp8 and is_wide(data.dtype) and fills_output:
            operand, scales = _folded(data), blocks_of(factor, output.shape)
            if not is_one_of(scales.values.dtype, SCALES):
                scales = scales.map(lambda values: values.astype(F32))
            scaled = operand.scaled_by(scales, divide=step.name == "div")
            primitive_moves.refuse_dense_offset(scaled, [operand])
            return scaled
    raise NeedsWidening("cast the FP8 array to a wide dtype, and multiply or divide it by a scale")


def _negate(step: Step) -> Operand:
    if not is_wide(step.output.dtype):
        raise NeedsWidening("")
    return _folded(step.inputs[0]).scaled_by(Blocks.broadcast(jnp.float32(-1), step.output.shape))


def _pad(step: Step) -> Operand:
    data, fill = step.inputs
    if constant_of(fill) != 0:
        raise NeedsWidening("only padding with zeros folds")
    return masking.pad_with_zeros(_folded(data), step.params["padding_config"])


def _select(step: Step) -> Operand:
    which, *cases = step.inputs
    advice = "select only between FP8 values of one format, or between one and zero"
    if which.dtype != BOOL or len(cases) != 2:
        raise NeedsWidening(advice)
    (if_false, if_true), mask = cases, blocks_of(which, step.output.shape)
    if constant_of(if_false) == 0:
        return masking.zero_where(_folded(if_true), keep=mask.broadcastable())
    if constant_of(if_true) == 0:
        return masking.zero_where(_folded(if_false), keep=~mask.broadcastable())
    return masking.select(mask, *_of_one_format(cases, advice))


def _computing(fold: Callable[[Step], Operand]) -> Callable[[Step], list[Operand]]:
    """The result of such a step may be sharded in a way that only its scale or its mask was."""
    return lambda step: [fold(step).placed(compat.partitions(step.output.aval))]


# A row for each primitive with the trait FOLDS.
FOLDS: dict[str, Callable[[Step], list[Operand]]] = {
    **dict.fromkeys(primitive_moves.MOVEMENTS, _move),
    "all_gather": lambda step: [collectives.all_gather(step.node.eqn, _folded(step.inputs[0]))],
    "mul": _computing(_scale),
    "div": _computing(_scale),
    "neg": _computing(_negate),
    "pad": _computing(_pad),
    "select_n": _computing(_select),
}
