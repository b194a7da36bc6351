"""Runs a model with its FP8 caches wide, or with what is written to some of them rounded.

Which are rounded is an argument, so one compiled program serves them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fp8._src.analysis.fp8_flow import Provenance, Provenances, find_provenances
from jax_fp8._src.core.blocks import Block, Blocks
from jax_fp8._src.core.formats import BYTE, F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.ir.propagate import Transfer, propagate
from jax_fp8._src.primitives.cache_form import CacheForm
from jax_fp8._src.primitives.quantize import dequantize
from jax_fp8._src.rewrite.interpreter import Rules, evaluate
from jax_fp8._src.rewrite.rule_tables import FUSING

_RULES = Rules({"fp8_dequantize": FUSING.by_primitive["fp8_dequantize"]}, keep_derivatives=False)


@dataclass(frozen=True)
class _WideForm(CacheForm):
    """A cache whose new values are their own scales, under codes of one.

    So the rewriter's rules for caches serve, and bring the right offset to each write.
    """

    is_rounded: Any = field(compare=False)

    def block(self, ndim: int) -> Block:
        return (1,) * ndim

    def can_hold(self, x: Operand) -> bool:
        return x.format == self.dtype

    def quantize(self, vectors: Array, offset: Array | None = None) -> Operand:
        rounded = CacheForm(self.axis, self.dtype).quantize(vectors, offset)
        exact = vectors.astype(F32) - (0 if offset is None else offset)
        values = jnp.where(self.is_rounded, dequantize(rounded.centred().replace(dtype=F32)), exact)
        ones = jnp.full_like(rounded.data, np.ones((), self.dtype).view(BYTE))
        return rounded.replace(data=ones).with_scales(
            Blocks(values, self.block(ones.ndim), ones.shape)
        )


def with_wide_caches(graph: Graph, caches: Sequence[Var]) -> Callable[..., list[Any]] | None:
    """A function of the graph's inputs, and of a truth for each of `caches`: whether to round it.

    None if the graph has no cache. One that the function makes for itself stays wide.
    """
    provenances = find_provenances(graph, 0)
    if not any(each.cache for each in provenances.values()):
        return None
    numbers = {var: frozenset([i]) for i, var in enumerate(caches)}
    inputs = [numbers.get(var, frozenset()) for var in graph.inputs]
    owners = propagate(graph, _Owners(provenances), inputs)

    def run(args: Sequence[Any], is_rounded: Array) -> list[Any]:
        def kept_wide(var: Var, origin: Provenance) -> Provenance:
            if origin.cache is None:
                return origin
            rounds = is_rounded[np.array(sorted(owners[var]), int)].any()
            return origin._replace(cache=_WideForm(origin.cache.axis, origin.cache.dtype, rounds))

        return evaluate(_RULES, graph, args, {x: kept_wide(x, y) for x, y in provenances.items()})

    return run


class _Owners(Transfer[frozenset[int]]):
    """For each variable that is a cache, the arguments that it continues."""

    def __init__(self, provenances: Provenances) -> None:
        self._provenances = provenances

    def constant(self, var: Var, value: Any) -> frozenset[int]:
        return frozenset()

    def step(self, node: Node, inputs: Sequence[frozenset[int]]) -> Sequence[frozenset[int]]:
        if node.name == "optimization_barrier":
            return inputs
        owners = frozenset[int]().union(*inputs)
        return [owners if self._provenances[var].cache else frozenset() for var in node.outputs]

    def join(self, node: Node, first: frozenset[int], second: frozenset[int]) -> frozenset[int]:
        return first | second
