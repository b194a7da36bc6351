"""Scores, softmax and the product with the values, in one pass: jax_fp8_attention."""

import dataclasses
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
from jax_fp8._src.core.formats import BF16, F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.native import cuda, targets
from jax_fp8._src.native.epilogue import Epilogue
from jax_fp8._src.native.scores import ScoreProgram
from jax_fp8._src.primitives import cudnn_attention
from jax_fp8._src.primitives.batching import batched_operand, is_batched, to_front
from jax_fp8._src.primitives.contraction import LHS, RHS, Contraction
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.gemm import Gemm, GemmArgs
from jax_fp8._src.primitives.kernel import Call, Caller, KernelOp, byte_formats
from jax_fp8._src.primitives.quantize import wide_tangent
from jax_fp8._src.primitives.shards import Axes, AxisLabels, Shard, operand_axes
from jax_fp8._src.primitives.vector_product import vector_products

# The last two axes of the keys and of the values.
POSITION, DEPTH = -2, -1
# For each head of the keys. With more, a product needs tensor cores, and the scores take about as
# much memory as a wide copy of the keys.
_FEW_ROWS = 16

Multiply = Callable[[Gemm, GemmArgs], Sequence[Array]]


class AttentionArgs(NamedTuple):
    """All begin with the query's outer axes: batch, heads and rows. Any of those has size 1 in an
    array that does not vary along it, as the keys do not along a group of heads."""

    query: Array  # Then the depth.
    key: Operand  # Then the position, and the depth.
    value: Operand
    biases: tuple[Array, ...] = ()  # Then the position.
    masks: tuple[Array, ...] = ()  # Likewise, in bool or int32.

    @property
    def length(self) -> int:
        return self.key.shape[POSITION]


@dataclass(frozen=True)
class Attention(KernelOp[AttentionArgs], name="fp8_attention"):
    scores: ScoreProgram
    dtype: np.dtype
    # For XLA's products.
    precision: lax.Precision = lax.Precision.DEFAULT
    # Whether the logsumexp of each row's scores is a second result.
    gives_logsumexp: bool = False
    # What the model wrote for the first product's result. Only an accelerator rounds to it.
    score_dtype: np.dtype = F32
    # Whether the model wrote the softmax's weights in bf16, so that a kernel may round them too.
    bf16_weights: bool = False

    def result_avals(self, args: AttentionArgs) -> list[Any]:
        query = jax.typeof(args.query)
        outer, spec = query.shape[:-1], compat.partitions(query)[:-1]
        shape = (*outer, args.value.shape[DEPTH])
        avals = [compat.reshaped(query, shape, self.dtype, (*spec, None))]
        return [*avals, compat.reshaped(query, outer, F32, spec)] if self.gives_logsumexp else avals

    def reference(self, platform: str | None, args: AttentionArgs) -> list[Array]:
        return self._in_steps(lambda op, operands: op.reference(platform, operands), args, F32)

    def default(self, device: Device, args: AttentionArgs) -> Sequence[Array]:
        """Tensor cores take the weights in the values' dtype. An FP8 cache is widened on chip."""
        if not device.is_accelerator:
            return self.reference(device.platform, args)
        narrow = args.value.dtype == BF16 if args.value.is_fp8 else True
        rounds = narrow and self.precision == lax.Precision.DEFAULT
        weight_dtype = args.value.dtype if rounds else F32

        def multiply(op: Gemm, operands: GemmArgs) -> Sequence[Array]:
            if operands.rhs.is_fp8 and _suits_sums(device, operands):
                return [_as_sums(device, op.contraction, operands)]
            return op.default(device, operands._replace(rhs=_with_heads_together(device, operands)))

        score_dtype = self._narrow_scores(args) or F32
        if score_dtype != F32:
            args = args._replace(query=args.query.astype(score_dtype))
        return self._in_steps(multiply, args, weight_dtype, score_dtype)

    def _narrow_scores(self, args: AttentionArgs) -> np.dtype | None:
        """Their dtype, if the model wrote them in 16 bits. In f32 they take twice the memory."""
        is_as_written = args.key.format == self.score_dtype != F32
        return (
            self.score_dtype if is_as_written and self.precision == lax.Precision.DEFAULT else None
        )

    def suits_cudnn(self, args: AttentionArgs) -> bool:
        if compat.is_symbolic(args.query.shape, args.key.shape) or self.gives_logsumexp:
            return False
        # A query that the model wrote in bf16 is f32 here if it has taken the scores' factor.
        has_narrow_query = BF16 in (args.query.dtype, self.score_dtype)
        return (
            self.precision == lax.Precision.DEFAULT
            and has_narrow_query
            and self.dtype == args.key.dtype == args.value.dtype == BF16
            and all(bias.dtype == BF16 for bias in args.biases)
            and cudnn_attention.takes(self.scores, args.query, args.key, args.value)
        )

    def kernel(self, platform: str | None, args: AttentionArgs) -> str | None:
        if platform == "cuda" and self.suits_cudnn(args) and cuda.uses(cudnn_attention.SHAPE_CLASS):
            return cudnn_attention.KERNEL
        return super().kernel(platform, args)

    def on_device(self, device: Device, args: AttentionArgs) -> Sequence[Array]:
        is_lone_gpu = device.is_alone and cuda.serves(device.capability)
        if is_lone_gpu and self.kernel("cuda", args):
            return [cudnn_attention.attend(self.scores, *args)]
        return super().on_device(device, args)

    def _in_steps(
        self, multiply: Multiply, args: AttentionArgs, weight_dtype: Any, score_dtype: Any = F32
    ) -> list[Array]:
        products = self._product(multiply, args.query, args.key, DEPTH, score_dtype).astype(F32)
        scores = self.scores.evaluate(products, args.biases, args.masks)
        weights, value = jax.nn.softmax(scores), args.value
        if (scales := value.scales) is not None and not scales.varies_along([DEPTH]):
            weights = weights * scales.broadcastable()[..., 0].astype(F32)
            value = value.with_scales(None)
        mixed = self._product(multiply, weights.astype(weight_dtype), value, POSITION, F32)
        results = [mixed.astype(self.dtype)]
        return [*results, jax.nn.logsumexp(scores, -1)] if self.gives_logsumexp else results

    def _product(
        self, multiply: Multiply, rows: Array, vectors: Operand, summed: int, dtype: np.dtype
    ) -> Array:
        """Sums the last axis of `rows` against one of the last two of `vectors`."""
        outer = rows.ndim - 1
        heads = tuple(axis for axis in range(outer) if vectors.shape[axis] != 1)
        vectors = vectors.reshape((*permuted(vectors.shape, heads), *vectors.shape[POSITION:]))
        contracting = (outer,), (vectors.ndim + summed,)
        contraction = Contraction(contracting, (heads, tuple(range(len(heads)))), self.precision)
        op = Gemm(contraction, Epilogue.cast_to(dtype))
        (product,) = multiply(op, GemmArgs(Operand.of(rows), vectors))
        return lax.transpose(product, inverse((*heads, *other_axes(outer, heads), outer)))

    def callers(self, platform: str | None, args: AttentionArgs) -> list[Caller]:
        has_empty_vectors = 0 in (args.key.shape[DEPTH], args.value.shape[DEPTH])
        return [] if has_empty_vectors else super().callers(platform, args)

    def call(self, args: AttentionArgs) -> Call:
        return self._call(args)

    def _call(self, args: Any, more: Sequence[tuple[str, Array]] = (), **attributes: Any) -> Call:
        roles: list[tuple[str, Any]] = [("query", args.query), *more]
        attributes |= self.scores.attributes()
        if self.bf16_weights and self.precision == lax.Precision.DEFAULT:
            attributes["bf16_weights"] = 1
        for name, given in ("key", args.key), ("value", args.value):
            # XLA may copy an FP8 or bf16 array to give it an axis of size 1, but not to drop one.
            kept = [axis for axis, size in enumerate(given.shape) if size != 1] or [0]
            x = _readable(given).reshape(permuted(given.shape, kept))
            roles += [(name, x.data), (f"{name}_scale", x.scale), (f"{name}_index", x.index)]
            attributes[f"{name}_axes"] = targets.int_array(permuted(kept, x.order))
            if x.scale is not None:
                attributes[f"{name}_block"] = targets.int_array(x.block)
        roles += [("bias", each) for each in args.biases] + [("mask", each) for each in args.masks]
        roles = [(name, array) for name, array in roles if array is not None]
        attributes["operands"] = " ".join(name for name, _ in roles)
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.result_avals(args)]
        arrays, formats = [array for _, array in roles], byte_formats(args.key, args.value)
        return Call(targets.ATTENTION, arrays, results, attributes, formats=formats)

    def labels(self, args: AttentionArgs) -> AxisLabels:
        outer = tuple(f"i{axis}" for axis in range(args.query.ndim - 1))
        sizes = dict(zip(outer, args.query.shape, strict=False), s=args.key.shape[POSITION])

        def of_vectors(x: Operand) -> Operand:
            names = zip((*outer, "s"), x.shape, strict=False)
            return operand_axes(x, [*(None if n == 1 else name for name, n in names), None])

        def of_sides(sides: Sequence[Array]) -> tuple[Axes, ...]:
            return tuple(Axes((*outer, "s"), broadcast_block(each.shape)) for each in sides)

        rows = Axes((*outer, None))
        vectors = of_vectors(args.key), of_vectors(args.value)
        labelled = AttentionArgs._make(
            [rows, *vectors, of_sides(args.biases), of_sides(args.masks)]
        )
        return AxisLabels(sizes, labelled, [rows, Axes(outer)] if self.gives_logsumexp else [rows])

    def on_shard(self, shard: Shard, args: AttentionArgs) -> Sequence[Array]:
        devices = shard.mesh_axes(["s"])
        if not devices:
            return self.on_device(shard.device, args)
        # Each device has some of the keys, and its result counts by its share of the softmax.
        local = dataclasses.replace(self, dtype=F32, gives_logsumexp=True)
        mixed, logsumexp = local.on_device(shard.device, args)
        top = lax.pmax(logsumexp, devices)
        top = jnp.where(top == -np.inf, 0, top)
        share = jnp.exp(logsumexp - top)[..., None]
        part = jnp.where(share == 0, 0, mixed * share)
        total, shares = lax.psum((part, share), devices)
        results = [(total / shares).astype(self.dtype)]
        return [*results, top + jnp.log(shares[..., 0])] if self.gives_logsumexp else results

    def batch(self, mapped: Any, args: AttentionArgs, axes: Any) -> tuple[Sequence[Array], int]:
        def grown(x: Operand, x_axes: Any) -> Operand:
            if is_batched(x_axes):
                return batched_operand(x, x_axes, mapped.size)
            return x.reshape((1, *x.shape))

        batched = AttentionArgs(
            to_front(args.query, axes.query, mapped.size),
            grown(args.key, axes.key),
            grown(args.value, axes.value),
            tuple(map(to_front, args.biases, axes.biases)),
            tuple(map(to_front, args.masks, axes.masks)),
        )
        return self.bind(batched), 0

    def jvp(
        self, args: AttentionArgs, tangents: AttentionArgs
    ) -> tuple[Sequence[Array], Sequence[Any]]:
        def function(query: Array, key: Array, value: Array, *biases: Array) -> list[Array]:
            wide = AttentionArgs(query, Operand.of(key), Operand.of(value), biases, args.masks)
            return self.reference(None, wide)

        vectors = (args.key, tangents.key), (args.value, tangents.value)
        primals = [args.query, *(x.widened() for x, _ in vectors), *args.biases]
        given = [tangents.query, *(wide_tangent(*pair) for pair in vectors), *tangents.biases]
        filled = [
            jnp.zeros_like(x) if tangent is None else tangent.astype(x.dtype)
            for x, tangent in zip(primals, given, strict=True)
        ]
        return self.bind(args), jax.jvp(function, primals, filled)[1]


def _readable(x: Operand) -> Operand:
    """The keys or values as they lie, unless neither a vector nor the positions are contiguous."""
    innermost = [axis for axis in x.order if x.shape[axis] != 1][-1:]
    is_outer = any(axis < x.ndim + POSITION for axis in innermost)
    return x.stored_as(range(x.ndim)) if is_outer else x


def _suits_sums(device: Device, product: GemmArgs) -> bool:
    rows, heads = math.prod(product.lhs.shape[:-1]), math.prod(product.rhs.shape[:POSITION])
    is_known = not compat.is_symbolic(product.lhs.shape, product.rhs.shape[:POSITION])
    return device.is_gpu and device.takes_layouts and is_known and 0 < rows <= _FEW_ROWS * heads


def _as_sums(device: Device, contraction: Contraction, product: GemmArgs) -> Array:
    """A dot that XLA gave to cuBLASLt would need a wide copy of the cache."""
    rows, vectors = (
        x.transpose((*batch, *contraction.free(side, x.ndim), *summed))
        for side, x, batch, summed in zip(
            (LHS, RHS), product.operands, contraction.batch, contraction.contracting, strict=True
        )
    )
    heads, k = vectors.shape[:POSITION], vectors.shape[-1]
    count = math.prod(rows.shape[len(heads) : -1])
    sums = vector_products(device, rows.codes().reshape(*heads, count, k), vectors)
    return sums.reshape(contraction.result_shape(product.operands))


def _with_heads_together(device: Device, product: GemmArgs) -> Operand:
    """XLA would widen a cache in order to bring its batch and its heads side by side for a dot."""
    vectors, heads = product.rhs, range(product.rhs.ndim + POSITION)
    places = vectors.stored_axes(heads)
    are_together = not places or max(places) - min(places) < len(places)
    has_one_row = math.prod(product.lhs.shape[:-1]) == math.prod(vectors.shape[:POSITION])
    if are_together or has_one_row or not vectors.is_fp8:
        return vectors
    copy = vectors.stored_as(range(vectors.ndim))
    return copy.replace(data=device.row_major(copy.data))
