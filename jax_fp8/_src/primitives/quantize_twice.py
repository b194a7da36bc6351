"""Two quantizations of one array, from one read of it: jax_fp8_quantize with four results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax import Array

from jax_fp8._src.core.blocks import Block, grid_shape
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.native import targets
from jax_fp8._src.primitives.batching import loop_over
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.kernel import Call, KernelOp
from jax_fp8._src.primitives.quantize import Form, as_matrices, merged_axes
from jax_fp8._src.primitives.shards import AxisLabels, Shard


@dataclass(frozen=True)
class QuantizeTwice(KernelOp[Operand], name="fp8_quantize_twice"):
    """Gives the data and the scale of each form. The first lies as the wide operand does."""

    first: Form
    second: Form

    @classmethod
    def of(cls, x: Operand, forms: Sequence[Form]) -> "QuantizeTwice | None":
        """If one of the forms lies as `x` does, and the other as its transpose."""
        for first, second in forms, forms[::-1]:
            if x.scale is None and first.order == x.order and cls(first, second)._block(x):
                return cls(first, second)
        return None

    def _parts(self, x: Operand) -> list[tuple[Any, Operand]]:
        return [(form.op, form.blocked(x)) for form in (self.first, self.second)]

    def _block(self, x: Operand) -> Block | None:
        """The first form's, along the axes of the matrices that the second transposes."""
        (_, first), (op, second) = self._parts(x)
        order = x.stored_axes(op.order)
        if (matrices := as_matrices(x.stored_shape, second.block, order)) is None:
            return None
        batch = len(matrices[0]) - 2
        sides = range(batch, order[batch]), range(order[batch], x.ndim)
        rows, columns = (merged_axes(x.stored_shape, first.block, axes) for axes in sides)
        return (*first.block[:batch], rows[1], columns[1]) if rows and columns else None

    def result_avals(self, x: Operand) -> list[Any]:
        return [aval for op, part in self._parts(x) for aval in op.result_avals(part)]

    def reference(self, platform: str | None, x: Operand) -> list[Array]:
        return [each for op, part in self._parts(x) for each in op.reference(platform, part)]

    def default(self, device: Device, x: Operand) -> list[Array]:
        return [each for op, part in self._parts(x) for each in op.default(device, part)]

    def call(self, x: Operand) -> Call:
        first, second = (op.call(part) for op, part in self._parts(x))
        (matrices,), block = second.operands, self._block(x)
        assert block is not None
        shapes = matrices.shape, grid_shape(matrices.shape, block)
        results = [a.update(shape=shape) for a, shape in zip(first.results, shapes, strict=True)]

        def finish(outputs: Sequence[Array]) -> list[Array]:
            own = [y.reshape(a.shape) for y, a in zip(outputs[:2], first.results, strict=True)]
            return [*own, *second.finish(outputs[2:])]

        attributes = {"block": targets.int_array(block), "second_block": second.attributes["block"]}
        return Call(targets.QUANTIZE, [matrices], [*results, *second.results], attributes, finish)

    def labels(self, x: Operand) -> AxisLabels:
        first, second = (op.labels(part) for op, part in self._parts(x))
        args = first.args.replace(block=x.block)
        return AxisLabels(first.sizes, args, [*first.results, *second.results])

    def on_shard(self, shard: Shard, x: Operand) -> Sequence[Array]:
        scales = shard.labels.results[1::2]
        spans_devices = any(shard.cuts(*step) for axes in scales for step in axes.steps())
        if not spans_devices and self._block(x):
            return self.on_device(shard.device, x)
        return [each for op, part in self._parts(x) for each in op.on_shard(shard, part)]

    def batch(self, mapped: Any, x: Operand, axes: Any) -> tuple[Sequence[Array], int]:
        return loop_over(mapped.size, self.bind, x, axes), 0
