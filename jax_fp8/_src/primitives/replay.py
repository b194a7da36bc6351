"""Runs a JAX function on FP8 operands, by tracing it on wide stand-ins and replaying the trace.

The trace gives JAX's own shapes and errors. Steps that only move elements are replayed in FP8.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Literal

from jax_fp8._src.core import compat, primitive_moves
from jax_fp8._src.core.moves import NeedsWidening
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.quantize import dequantize

# Takes an equation, its inputs, and the position of the first argument behind each input. Gives
# the outputs, or None to leave the equation to JAX.
Rule = Callable[[Any, Sequence[Any], Sequence[int]], Sequence[Any] | None]


def as_array(value: Operand | Array) -> Array:
    return dequantize(value) if isinstance(value, Operand) else value


def replay(function: Callable[..., Any], args: Sequence[Any], rule: Rule | None = None) -> Any:
    """`function(*args)`, with an Operand for each result that stayed in FP8."""
    avals = [each.aval() if isinstance(each, Operand) else jax.typeof(each) for each in args]
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*map(compat.struct_of, avals))
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(jaxpr, args, rule))


def _evaluate(closed: Any, args: Sequence[Any], rule: Rule | None) -> list[Any]:
    jaxpr, consts = compat.open_jaxpr(closed)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))
    origins = {var: i for i, var in enumerate(jaxpr.invars)}

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    def origin(var: Any) -> int:
        return len(args) if isinstance(var, Literal) else origins.get(var, len(args))

    for eqn in jaxpr.eqns:
        inputs, positions = list(map(read, eqn.invars)), list(map(origin, eqn.invars))
        with eqn.ctx.manager:
            outputs = rule(eqn, inputs, positions) if rule else None
            if outputs is None:
                outputs = _step(eqn, inputs, rule)
        values.update(zip(eqn.outvars, outputs, strict=True))
        origins.update(dict.fromkeys(eqn.outvars, min(positions, default=len(args))))
    return list(map(read, jaxpr.outvars))


def _step(eqn: Any, inputs: Sequence[Any], rule: Rule | None) -> Sequence[Any]:
    if eqn.primitive.name == "jit":
        return _evaluate(eqn.params["jaxpr"], inputs, rule)
    if eqn.primitive.name in primitive_moves.MOVEMENTS:
        count = primitive_moves.data_count(eqn)
        if all(isinstance(each, Operand) for each in inputs[:count]):
            with contextlib.suppress(NeedsWidening):
                return primitive_moves.move_operands(eqn, inputs[:count], inputs[count:])
    return compat.bind_again(eqn, [as_array(each) for each in inputs])
