"""What a jaxpr holds, at any depth."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jax_fp8._src.core import compat, jax_internals
from jax_fp8._src.core.formats import BYTE, is_fp8, is_one_of
from jax_fp8._src.ir.traits import ALL_DOTS

SHARED_CALL = "fp8_multi_gemm"


def all_equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        yield eqn
        if eqn.params:
            yield from inner_equations(eqn)


def inner_equations(eqn: Any) -> Iterator[Any]:
    if eqn.primitive.name == SHARED_CALL:
        yield from all_equations(parts_of(eqn))
    # What our own primitives carry in their parameters never runs.
    if eqn.primitive.name.startswith("fp8_"):
        return
    for inner in jaxprs_in_params(eqn.params):
        yield from all_equations(inner)
    if (expansion := jax_internals.expansion(eqn)) is not None:
        yield from all_equations(expansion)


def parts_of(eqn: Any) -> Any:
    """The jaxpr of the separate products that a shared call stands for."""
    structs = [compat.struct_of(var.aval) for var in eqn.invars]
    return jax.make_jaxpr(eqn.params["op"].parts)(eqn.params["tree"].unflatten(structs))


def uses_refs(equations: Iterable[Any]) -> bool:
    return any(isinstance(var.aval, jax.ref.AbstractRef) for eqn in equations for var in eqn.invars)


def has_dots(equations: Iterable[Any]) -> bool:
    return any(eqn.primitive.name in ALL_DOTS for eqn in equations)


def touches_fp8(equations: Iterable[Any]) -> bool:
    return any(eqn.primitive.name == "fp8_dot" or _has_codes(eqn) for eqn in equations)


def _has_codes(eqn: Any) -> bool:
    """To our own primitives, bytes are codes too."""
    dtypes = [getattr(var.aval, "dtype", None) for var in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive.name.startswith("fp8_") and any(is_one_of(x, (BYTE,)) for x in dtypes):
        return True
    return any(map(is_fp8, dtypes))
