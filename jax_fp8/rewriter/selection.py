"""Which weights `quantize_params` leaves wide by default, and why."""

from jax_fp8._src.ir.graph import Var
from jax_fp8.rewriter.adapters import find_adapters
from jax_fp8.rewriter.dataflow import Dataflow
from jax_fp8.rewriter.routers import find_routers
from jax_fp8.rewriter.weight_uses import Uses

# Version 1 leaves only tied tables wide. Trees that Orbax stored restore into the same selection.
VERSIONS = (1, 2)

TIED = "its rows are also looked up, and rounding a tied table costs far more than a layer"
ROUTER = "it scores a choice as a router does, and rounding it would change what is chosen"
ADAPTER = "it is a factor of a low-rank adapter, which is too small for FP8 to pay"


def kept_wide(flow: Dataflow, uses: Uses, version: int = VERSIONS[-1]) -> dict[Var, str]:
    """Of the weights of dots."""
    reasons = {weight: TIED for weight in uses.dots if "gather" in uses.kinds[weight]}
    if version > 1:
        reasons |= dict.fromkeys(find_adapters(flow, uses), ADAPTER)
        reasons |= dict.fromkeys(find_routers(flow, uses), ROUTER)
    return reasons


def lookup_tables(uses: Uses) -> list[Var]:
    """The weights of which only vectors are ever read."""
    return [var for var, axes in uses.vector_axes.items() if axes and uses.kinds[var] == {"gather"}]
