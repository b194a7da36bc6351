"""Sends reductions over FP8, and handwritten quantization, to their targets."""

from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.formats import BF16, F16, F32, SCALES, is_fp8, is_one_of, is_wide, largest
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.quantize import Quantize, reciprocal
from jax_fp8._src.primitives.scaled_reduce import reduce_operand
from jax_fp8._src.rewrite import lookback
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Step, Value


def _before_casts(value: Value) -> Value:
    """Looks through casts between wide dtypes, whose roundings may be dropped."""
    while cast := value.made_by("convert_element_type"):
        if not (is_wide(cast.inputs[0].dtype) and is_wide(value.dtype)):
            break
        value = cast.inputs[0]
    return value


def _without_offset(value: Value) -> Operand | None:
    """The kernels reduce codes, which an offset may put in another order."""
    x = lookback.try_operand_of(value)
    return x if x is not None and x.offset is None else None


def reduction(settings: Settings, step: Step) -> list[Array] | None:
    kind, value = step.name.removeprefix("reduce_"), step.inputs[0]
    if 0 in value.shape or step.params.get("out_sharding") is not None:
        return None
    if kind == "max" and (magnitude := _before_casts(value).made_by("abs")):
        kind, value = "absmax", magnitude.inputs[0]
    x = _without_offset(value)
    if x is None and kind == "absmax" and is_one_of(_before_casts(value).dtype, (BF16, F16)):
        x = Operand.of(lookback.jax_array_of(_before_casts(value)))
    # A scale as large as the data leaves nothing to reduce in codes.
    if x is None or (x.scale is not None and x.scale.shape == x.stored_shape and x.scale.size != 1):
        return None
    axes = step.params["axes"]
    (result,) = reduce_operand(kind, x.replace(dtype=step.output.dtype), axes)
    return [lax.squeeze(result, axes).astype(step.output.dtype)]


def our_reduction(settings: Settings, step: Step) -> list[Array] | None:
    x, op = _without_offset(step.inputs[0]), step.params["op"]
    if x is None or x.scale is None or not set(op.block) <= {1, None}:
        return None
    return reduce_operand(op.kind, x, [axis for axis, size in enumerate(op.block) if size is None])


def _clipped(value: Value, limit: float) -> Value | None:
    """The input of a clip to exactly [-limit, limit]."""
    if step := value.made_by("clamp"):
        low, inner, high = step.inputs
        is_exact = lookback.constant_of(low) == -limit and lookback.constant_of(high) == limit
        return inner if is_exact else None
    bounds = {"min": limit, "max": -limit}
    while step := value.made_by(*bounds):
        bound = bounds.pop(step.name)
        others = [each for each in step.inputs if lookback.constant_of(each) != bound]
        if len(others) != 1:
            return None
        value = others[0]
    return None if bounds else value


def quantization(settings: Settings, step: Step) -> list[Array] | None:
    """A cast to FP8 of a scaled and clipped array. The scale stays as it was written."""
    dtype, shape = step.output.dtype, step.output.shape
    if not (is_fp8(dtype) and is_wide(step.inputs[0].dtype)):
        return None
    scaled = _clipped(_before_casts(step.inputs[0]), largest(dtype))
    scaling = None if scaled is None else _before_casts(scaled).made_by("div", "mul")
    if scaling is None:
        return None
    first, second = scaling.inputs
    roles = [(first, second), (second, first)] if scaling.name == "mul" else [(first, second)]
    for data, factor in roles:
        scales = lookback.blocks_of(factor, shape, keep_rounding=True)
        if data.shape != shape or scales.values.shape == shape:
            continue
        if scaling.name == "mul":
            scales = scales.map(reciprocal)
        elif not is_one_of(scales.values.dtype, SCALES):
            scales = scales.map(lambda values: values.astype(F32))
        x = lookback.wide_operand_of(data).with_scales(scales)
        op = Quantize(dtype, scales.values.dtype, tuple(range(x.ndim)), clips=True)
        return [compat.placed_as(op.bind(x)[0], compat.partitions(step.output.aval))]
    return None
