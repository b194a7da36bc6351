"""Binds the steps that row_plans.py has put into one node."""

import functools
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jax_fp8._src.core.blocks import Shape
from jax_fp8._src.core.formats import F32, is_wide
from jax_fp8._src.ir.graph import Node
from jax_fp8._src.native.epilogue import Result
from jax_fp8._src.primitives.rows import Rows
from jax_fp8._src.rewrite import lookback
from jax_fp8._src.rewrite.epilogue_builder import EpilogueBuilder, translate
from jax_fp8._src.rewrite.row_plans import SLICES, SPREADS, width_of
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Step, Value


def fuse(settings: Settings, step: Step) -> list[Array]:
    program, output = EpilogueBuilder(), step.output
    names = {value.var: _input(program, value, output.shape[:-1]) for value in step.inputs}
    for node in step.params["nodes"]:
        results = _translate(program, node, [names[var] for var in node.inputs])
        names.update(zip(node.outputs, results, strict=True))
    op = Rows(program.finish([Result(names[output], output.dtype)]), output.shape)
    return op.bind(tuple(program.sides.values()))


def _input(program: EpilogueBuilder, value: Value, rows: Shape) -> str:
    """At its own size, but with whole rows."""
    width = width_of(value.var, rows)
    if width == 1 and (constant := lookback.constant_of(value)) is not None:
        return program.constant(constant)
    array = lookback.blocks_of(value, value.shape, keep_rounding=True).broadcastable()
    array = array if is_wide(array.dtype) else array.astype(F32)
    array = array.reshape((*array.shape, *(1,) * (len(rows) + 1 - array.ndim)))
    return program.side(value.var, jnp.broadcast_to(array, (*array.shape[:-1], width)))


def _translate(program: EpilogueBuilder, node: Node, inputs: Sequence[str]) -> Sequence[str]:
    if node.name in SPREADS:
        return inputs
    if node.name == "reduce_sum":
        return [program.step("sum", *inputs)]
    if node.name == "concatenate":
        return [functools.reduce(functools.partial(program.step, "join"), inputs)]
    if node.name in SLICES:
        first = node.params["start_indices"][-1] if node.name == "slice" else 0
        cuts = itertools.accumulate((var.shape[-1] for var in node.outputs), initial=first)
        return [program.step("slice", *inputs, *map(str, x)) for x in itertools.pairwise(cuts)]
    return [translate(program, node, inputs)]
