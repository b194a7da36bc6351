"""What a jaxpr holds, at any depth."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jax_fp8 import compat
from jax_fp8._src.ir.traits import ALL_DOTS
from jax_fp8.formats import is_fp8


def all_equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        yield eqn
        if eqn.params:
            yield from inner_equations(eqn)


def inner_equations(eqn: Any) -> Iterator[Any]:
    # What our own primitives carry in their parameters never runs.
    if eqn.primitive.name.startswith("fp8_"):
        return
    for inner in jaxprs_in_params(eqn.params):
        yield from all_equations(inner)
    if (expansion := compat.expansion(eqn)) is not None:
        yield from all_equations(expansion)


def uses_refs(equations: Iterable[Any]) -> bool:
    return any(isinstance(var.aval, jax.ref.AbstractRef) for eqn in equations for var in eqn.invars)


def has_dots(equations: Iterable[Any]) -> bool:
    return any(eqn.primitive.name in ALL_DOTS for eqn in equations)


def touches_fp8(equations: Iterable[Any]) -> bool:
    return any(
        eqn.primitive.name == "fp8_dot"
        or any(is_fp8(getattr(var.aval, "dtype", None)) for var in (*eqn.invars, *eqn.outvars))
        for eqn in equations
    )
