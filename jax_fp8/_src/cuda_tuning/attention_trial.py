"""cuDNN's attention as a trial. One key takes all of a row's weight, so each result is exact."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp8._src.core.formats import BF16, F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.cuda_tuning.trial import Case, Data, Trial
from jax_fp8._src.native.scores import ScoreProgram, ScoreStep
from jax_fp8._src.primitives import cudnn_attention
from jax_fp8._src.primitives.attention import Attention, AttentionArgs

_SCALE, _MASKED = 0.5, -1e30
# A key's first elements spell its position within a run of 64, and the next one counts the runs.
_BITS = 6


@dataclass(frozen=True)
class ManyRows(Trial):
    """Axes are (batch, head of the keys, head of its group, row)."""

    tokens: int = 2048
    family: str = "cudnn"

    def cases(self) -> list[Case]:
        tokens = self.tokens
        return [
            _case((1, 8, 4, tokens), tokens, 128, mask=(1, 1, 1, tokens)),
            _case((3, 2, 2, tokens // 8 + 45), tokens // 4 + 8, 64, mask=(3, 1, 1, 1)),
            _case((2, 3, 1, tokens // 4), tokens // 4, 80, mask=None),
        ]

    def shape_class(self, architecture: int, multiprocessors: int, case: int = 0) -> str | None:
        return cudnn_attention.SHAPE_CLASS if architecture >= 80 else None

    def fill(self, case: Case, data: Data) -> Any:
        rng, args = np.random.default_rng(list(data.encode())), case.args
        query, key, value = (
            rng.standard_normal(x.shape, F32) for x in (args.query, args.key, args.value)
        )
        rows, positions = np.arange(query.shape[-2]), np.arange(key.shape[-2])
        if data != "normal":
            # A row picks the last visible key with its own spelling. Hidden ones would beat that.
            wanted = rng.integers(0, np.minimum(rows + 1, 2**_BITS), query.shape[:-1])
            query[...], value = 0, rng.integers(1, 8, value.shape)
            query[..., :_BITS], query[..., _BITS] = 512 * _spelled(wanted), 256
            key[..., :_BITS], key[..., _BITS] = _spelled(positions), positions >> _BITS
        masks = []
        for mask in args.masks:
            is_causal = mask.shape[-2] != 1
            lengths = rng.integers(2**_BITS, len(positions), (*mask.shape[:-1], 1))
            visible = positions <= rows[:, None] if is_causal else positions < lengths
            masks.append(visible.reshape(mask.shape))
        vectors = (Operand.of(x.astype(BF16)) for x in (key, value))
        return AttentionArgs._make([query.astype(BF16), *vectors, (), tuple(masks)])

    def in_bf16(self, case: Case, args: Any) -> tuple[Callable[[Any], Any], Any]:
        def as_written(args: AttentionArgs) -> jax.Array:
            keys, values = (x.data[:, :, 0, 0] for x in (args.key, args.value))
            scores = jnp.einsum("bhgtd,bhsd->bhgts", args.query, keys) * _SCALE
            weights = jax.nn.softmax(jnp.where(args.masks[0], scores, _MASKED))
            return jnp.einsum("bhgts,bhsd->bhgtd", weights, values)

        return as_written, args


def _spelled(numbers: np.ndarray) -> np.ndarray:
    return (numbers[..., None] >> np.arange(_BITS) & 1) * 2 - 1


def _case(outer: tuple[int, ...], keys: int, depth: int, mask: tuple[int, ...] | None) -> Case:
    vectors = Operand.of(jax.ShapeDtypeStruct((*outer[:2], 1, 1, keys, depth), BF16))
    steps, masks = [ScoreStep("mul", constant=_SCALE)], []
    if mask is not None:
        steps.append(ScoreStep("where", "m0", _MASKED))
        masks.append(jax.ShapeDtypeStruct((*mask, keys), bool))
    query = jax.ShapeDtypeStruct((*outer, depth), BF16)
    args = AttentionArgs._make([query, vectors, vectors, (), tuple(masks)])
    return Case(Attention(ScoreProgram(tuple(steps)), BF16), args)
