"""Products and attention on operands with offsets, from the same ops on the centred operands.

A product is linear, so an offset adds a small product of its own. In attention, the keys' offset
adds the same to each of a row's scores, and the values' offset adds itself to the result.
"""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import inserted
from jax_fp8._src.core.formats import F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.native.scores import ScoreBuilder, ScoreStep
from jax_fp8._src.primitives.attention import POSITION, Attention, AttentionArgs
from jax_fp8._src.primitives.contraction import LHS, RHS, Contraction, pair
from jax_fp8._src.primitives.dot import Dot, DotArgs
from jax_fp8._src.primitives.quantize import dequantize

# A mask's fill below this hides its key whatever is added to the scores. f32 cannot hold scores of
# that size to the nearest unit, so no model that works has them.
_FAR_BELOW_ANY_SCORE = -1e8


def centred_dot(contraction: Contraction, args: DotArgs) -> tuple[DotArgs, Array | None]:
    """The arguments without offsets, and what to add to their product: f32 that broadcasts."""
    if args.lhs.offset is None and args.rhs.offset is None:
        return args, None
    lhs, rhs = args.lhs.centred(), args.rhs.centred()
    of_lhs, of_rhs = (_as_factor(contraction, side, args.operands[side]) for side in (LHS, RHS))
    terms = [
        _exact_product(contraction, a, b, args.group_sizes)
        for a, b in ((of_lhs, rhs), (lhs, of_rhs), (of_lhs, of_rhs))
        if a is not None and b is not None
    ]
    # A residual was quantized from the whole value, with the offset in it.
    pairs = zip(args.operands, args.residuals, strict=True)
    residuals = pair(LHS, *(saved if x.offset is None else None for x, saved in pairs))
    return DotArgs(lhs, rhs, args.group_sizes, residuals), sum(terms[1:], terms[0])


def _as_factor(contraction: Contraction, side: int, x: Operand) -> Operand | None:
    """The offset, repeated along all but the operand's free axes."""
    if x.offset is None:
        return None
    # Each row of a grouped product may meet another group.
    free = () if contraction.grouped and side == LHS else contraction.free(side, x.ndim)
    shape = [x.offset.shape[axis] if axis in free else x.shape[axis] for axis in range(x.ndim)]
    spread = x.replace(offset=jnp.broadcast_to(x.offset.astype(F32), shape))
    assert spread.offset is not None
    spec = spread.offset_spec(compat.partitions(x.aval()))
    return Operand.of(compat.placed_as(spread.offset, spec))


def _exact_product(
    contraction: Contraction, lhs: Operand, rhs: Operand, group_sizes: Array | None
) -> Array:
    """An offset can be far larger than the rest, so no accelerator may round it."""
    sharding = contraction.out_sharding
    if sharding is not None:
        shape = contraction.result_shape((lhs, rhs))
        entries = zip(compat.padded_spec(sharding.spec, len(shape)), shape, strict=True)
        sharding = sharding.update(spec=jax.P(*(None if n == 1 else x for x, n in entries)))
    exact = contraction.replace(precision=(lax.Precision.HIGHEST,) * 2, out_sharding=sharding)
    args = DotArgs(lhs.replace(dtype=F32), rhs.replace(dtype=F32), group_sizes)
    return Dot(exact, F32).bind(args)[0]


def bind_dot(op: Dot, args: DotArgs) -> list[Array]:
    args, term = centred_dot(op.contraction, args)
    if term is None:
        return op.bind(args)
    return [(op.replace(dtype=F32).bind(args)[0] + term).astype(op.dtype)]


def bind_attention(op: Attention, args: AttentionArgs) -> list[Array]:
    op, args = _with_centred_keys(op, args)
    value, offset = args.value, args.value.offset
    if offset is None:
        return op.bind(args)
    if offset.shape[POSITION] != 1 or value.shape[POSITION] == 0:
        return op.bind(args._replace(value=Operand.of(dequantize(value))))
    # A row's weights sum to one.
    mixed, *rest = dataclasses.replace(op, dtype=F32).bind(args._replace(value=value.centred()))
    return [(mixed + offset[..., 0, :].astype(F32)).astype(op.dtype), *rest]


def _with_centred_keys(op: Attention, args: AttentionArgs) -> tuple[Attention, AttentionArgs]:
    offset, steps = args.key.offset, op.scores.steps
    if offset is None:
        return op, args
    centred = args._replace(key=args.key.centred())
    if offset.shape[POSITION] == 1 and not op.gives_logsumexp and all(map(_ignores_shift, steps)):
        return op, centred

    # The kernels fold a leading factor into the queries, so the new step goes after it.
    leading = list(itertools.takewhile(lambda step: step.op == "mul", steps))
    factor = math.prod(step.constant or 0 for step in leading)
    shift = factor * jnp.sum(args.query.astype(F32)[..., None, :] * offset.astype(F32), -1)
    program = ScoreBuilder([], list(op.scores.conditions), list(args.biases), list(args.masks))
    program.steps += inserted(steps, len(leading), ScoreStep("add", program.bias(shift)))
    if not program.fits():
        return op, args._replace(key=Operand.of(dequantize(args.key)))
    shifted = dataclasses.replace(op, scores=program.finish())
    return shifted, centred._replace(biases=tuple(program.biases))


def _ignores_shift(step: ScoreStep) -> bool:
    """Whether, through this step, softmax ignores a number that is added to all of a row."""
    if step.op == "where":
        return (step.constant or 0) <= _FAR_BELOW_ANY_SCORE
    return step.op in ("mul", "add", "penalty")
