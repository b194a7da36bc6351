"""Several products of one lhs, such as q, k and v, in one call: jax_fp8_multi_gemm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jax_fp8._src.core.operand import Operand
from jax_fp8._src.native import targets
from jax_fp8._src.native.epilogue import Epilogue
from jax_fp8._src.primitives.fusion import Fusion
from jax_fp8._src.primitives.gemm import Gemm, GemmArgs
from jax_fp8._src.primitives.kernel import Call, byte_formats

_SHARED = ("lhs_contracting", "lhs_block", "precision")
_OWN = ("rhs_contracting", "rhs_block", "epilogue", "constants")


class Member(NamedTuple):
    op: Gemm
    # If it has a gate: the dtype of the gate's product, wherever that waits in memory.
    gate_dtype: np.dtype | None = None


class MemberArgs(NamedTuple):
    rhs: Operand
    sides: tuple[Array, ...] = ()
    # Another weight like the rhs. The epilogue reads its product as a side, after the others.
    gate: Operand | None = None


class MultiGemmArgs(NamedTuple):
    lhs: Operand
    members: tuple[MemberArgs, ...]


@dataclass(frozen=True)
class MultiGemm(Fusion[MultiGemmArgs], name="fp8_multi_gemm"):
    """Gives each member's results in turn. None has a batch or groups."""

    members: tuple[Member, ...]

    def _each(self, args: MultiGemmArgs) -> Iterator[tuple[Member, GemmArgs, Operand | None]]:
        for member, (rhs, sides, gate) in zip(self.members, args.members, strict=True):
            yield member, GemmArgs(args.lhs, rhs, sides=sides), gate

    def result_avals(self, args: MultiGemmArgs) -> list[Any]:
        return [aval for member, own, _ in self._each(args) for aval in member.op.result_avals(own)]

    def parts(self, args: MultiGemmArgs) -> list[Array]:
        results = []
        for (op, gate_dtype), own, gate in self._each(args):
            if gate is not None and gate_dtype is not None:
                bare = Gemm(op.contraction, Epilogue.cast_to(gate_dtype))
                own = own._replace(sides=(*own.sides, *bare.bind(GemmArgs(args.lhs, gate))))
            results += op.bind(own)
        return results

    def call(self, args: MultiGemmArgs) -> Call | None:
        calls, own_operands, weights = [], [], []
        for (op, _), own, gate in self._each(args):
            if op.callers("cpu", own) != [op.call]:
                return None
            calls.append(op.call(own))
            own_operands.append(_operands(calls[-1], "rhs") + _operands(calls[-1], "side"))
            weights.append(own.rhs)
            if gate is not None:
                as_rhs = _operands(op.call(GemmArgs(args.lhs, gate)), "rhs")
                own_operands[-1] += [(role.replace("rhs", "gate"), x) for role, x in as_rhs]
                weights.append(gate)
        if not all(_read_lhs_alike(calls[0], call) for call in calls[1:]):
            return None

        groups = [_operands(calls[0], "lhs"), *own_operands]
        attributes = {k: v for k, v in calls[0].attributes.items() if k in _SHARED}
        for i, call in enumerate(calls):
            attributes |= {f"{k}_{i}": v for k, v in call.attributes.items() if k in _OWN}
        attributes["operands"] = "; ".join(" ".join(role for role, _ in x) for x in groups)
        attributes["result_counts"] = targets.int_array([len(call.results) for call in calls])

        def finish(outputs: Sequence[Array]) -> list[Array]:
            left = iter(outputs)
            return [x for call in calls for x in call.finish([next(left) for _ in call.results])]

        arrays = [array for group in groups for _, array in group]
        results = [result for call in calls for result in call.results]
        formats = byte_formats(args.lhs, *weights)
        return Call(targets.MULTI_GEMM, arrays, results, attributes, finish, formats=formats)


def _operands(call: Call, prefix: str) -> list[tuple[str, Array]]:
    named = zip(call.attributes["operands"].split(), call.operands, strict=True)
    return [(role, array) for role, array in named if role.startswith(prefix)]


def _read_lhs_alike(a: Call, b: Call) -> bool:
    """Each product orders several contracting axes to suit its weight, which may copy the lhs."""
    pairs = zip(_operands(a, "lhs"), _operands(b, "lhs"), strict=False)
    return all(x is y for (_, x), (_, y) in pairs) and all(
        np.array_equal(a.attributes.get(name, ()), b.attributes.get(name, ())) for name in _SHARED
    )
