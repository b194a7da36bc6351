"""Products and attention on operands with offsets, from the same ops on the centred operands.

A product is linear, so an offset adds a small product of its own. In attention, the keys' offset
adds the same to each of a row's scores, and the values' offset adds itself to the result.
"""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.formats import F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.native.scores import FAR_BELOW_ANY_SCORE, ScoreBuilder, ScoreStep
from jax_fp8._src.primitives.attention import POSITION, Attention, AttentionArgs
from jax_fp8._src.primitives.contraction import LHS, RHS, Contraction, pair
from jax_fp8._src.primitives.dot import Dot, DotArgs
from jax_fp8._src.primitives.paged_attention import PagedArgs, PagedAttention
from jax_fp8._src.primitives.quantize import dequantize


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
    of_key, of_value = args.key.offset, args.value.offset
    if of_value is not None and (of_value.shape[POSITION] != 1 or args.length == 0):
        args, of_value = args._replace(value=Operand.of(dequantize(args.value))), None
    return _bind_centred(op, args, _program_of(op, args), of_key, of_value)


def bind_paged_attention(op: PagedAttention, args: PagedArgs) -> list[Array]:
    """An offset that a sequence's pages share is that of its vectors."""
    of_key = _offset_of(args.key, args.key_pages)
    # The kernel's page of zeros would get the offset too.
    of_value = None if op.strays[1] == "zeros" else _offset_of(args.value, args.value_pages)
    key, value = (
        Operand.of(dequantize(x)) if offset is None and x.offset is not None else x
        for x, offset in zip(args.pools, (of_key, of_value), strict=True)
    )
    program = _program_of(op, args)
    if of_key is not None and op.strays[0] == "zeros":
        is_page = (args.key_pages >= 0) & (args.key_pages < key.shape[0])
        mask = program.mask(jnp.repeat(is_page, key.shape[POSITION], -1))
        program.steps.insert(len(_leading_factors(program)), ScoreStep("where", mask, 0.0))
    return _bind_centred(op, args._replace(key=key, value=value), program, of_key, of_value)


def _bind_centred(
    op: Attention, args: Any, program: ScoreBuilder, of_key: Array | None, of_value: Array | None
) -> list[Array]:
    """The offsets have the axes of dense keys and values."""
    shift = None
    if of_key is not None:
        shift = jnp.sum(args.query.astype(F32)[..., None, :] * of_key.astype(F32), -1)
    if shift is not None and not (shift.shape[-1] == 1 and all(map(_ignores_shift, program.steps))):
        factors = _leading_factors(program)
        step = ScoreStep("add", program.bias(math.prod(factors) * shift))
        program.steps.insert(len(factors), step)
        shift = None
    if program.fits():
        op = dataclasses.replace(op, scores=program.finish())
        args = args._replace(biases=tuple(program.biases), masks=tuple(program.masks))
    else:
        args, shift = args._replace(key=Operand.of(dequantize(args.key))), None
    centred = args._replace(key=args.key.centred(), value=args.value.centred())
    dtype = op.dtype if of_value is None else F32
    mixed, *logsumexp = dataclasses.replace(op, dtype=dtype).bind(centred)

    if of_value is not None:  # A row's weights sum to one.
        mixed = (mixed + of_value[..., 0, :].astype(F32)).astype(op.dtype)
    if shift is not None and logsumexp:
        factor = math.prod(step.constant or 0 for step in program.steps if step.op == "mul")
        logsumexp = [logsumexp[0] + factor * shift[..., 0]]
    return [mixed, *logsumexp]


def _offset_of(pool: Operand, table: Array) -> Array | None:
    """With the axes of dense keys. None if there is none, or if it varies along a sequence."""
    offset = pool.offset
    if offset is None or offset.shape[POSITION] != 1:
        return None
    if offset.shape[0] == 1:
        return offset[0]
    if table.shape[-1] != 1:
        return None
    pages = jnp.clip(table, 0, offset.shape[0] - 1)
    return jnp.take_along_axis(offset, pages[None, ..., None], 0)[0]


def _program_of(op: Attention, args: AttentionArgs | PagedArgs) -> ScoreBuilder:
    scores = op.scores
    return ScoreBuilder([*scores.steps], [*scores.conditions], [*args.biases], [*args.masks])


def _leading_factors(program: ScoreBuilder) -> list[float]:
    """The kernels fold these into the queries, so a new step goes after them."""
    leading = itertools.takewhile(lambda step: step.op == "mul", program.steps)
    return [step.constant or 0 for step in leading]


def _ignores_shift(step: ScoreStep) -> bool:
    """Whether, through this step, softmax ignores a number that is added to all of a row."""
    if step.op == "where":
        return (step.constant or 0) <= FAR_BELOW_ANY_SCORE
    return step.op in ("mul", "add", "penalty")
