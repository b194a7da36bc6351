"""What a function has beside its dots: its weights, and the heavy steps that no kernel takes."""

from jax_fp8._src.analysis import policy
from jax_fp8._src.analysis.roles import Roles
from jax_fp8._src.analysis.uses import DotUse, Uses
from jax_fp8._src.core.formats import is_fp8, is_wide, short_name
from jax_fp8._src.explain.report import HeavyStep, WeightReport
from jax_fp8._src.ir.arguments import Source
from jax_fp8._src.ir.graph import Graph
from jax_fp8._src.ir.traits import CONVOLUTION
from jax_fp8._src.ir.work import counted_steps, multiply_adds
from jax_fp8._src.primitives.contraction import DOTS
from jax_fp8._src.rewrite import casting
from jax_fp8._src.rewrite.accounting import CLOSED_OVER
from jax_fp8._src.rewrite.settings import Settings

_NOT_QUANTIZED = "it was not quantized; see quantize_params"
_LOOKED_UP = "it is only looked up"
_TABLE = f"{_LOOKED_UP}; to save memory, give quantize_params lookup_tables=True"
_NOT_TAKEN = "the recipe takes none of its dots; each says why"
_FILTER = "it is a convolution's, and those have no FP8 kernel"
_CAST = "it is held wide, and quantized on every call"
# How much work these are depends on the library that runs them.
_UNCOUNTED = ("fft", "cholesky", "triangular_solve", "lu", "geqrf", "qr", "svd", "eigh", "eig")


def weights(settings: Settings, roles: Roles) -> list[WeightReport]:
    """In the order of the arguments, and then the constants."""
    found = []
    for source in dict.fromkeys(roles.program.sources.values()):
        uses = roles.uses.get(source)
        if uses is not None and (reason := _why_wide(settings, roles, source, uses)) is not None:
            path, dtype = source.path or "a constant", short_name(source.dtype)
            found.append(WeightReport(path, source.shape, dtype, source.nbytes, reason))
    return found


def _why_wide(settings: Settings, roles: Roles, source: Source, uses: Uses) -> str | None:
    """Empty for a weight in FP8, and None for an array that is no weight."""
    # Keys and values are not weights, and nor is the data in a weight's gradient.
    dots = [use for use in uses.dots if roles.dots[use.node].reason != policy.ATTENTION]
    dots = [use for use in dots if not roles.dots[use.node].gradients] or (
        dots if source.is_held else []
    )
    if not (dots or uses.convolutions or uses.vector_axes):
        return None
    if is_fp8(source.dtype):
        return ""
    if not dots:
        return _FILTER if uses.convolutions else _LOOKED_UP if settings.recipe else _TABLE
    if any(_is_cast(settings, use) for use in dots):
        # Training must keep its weights wide between steps.
        return "" if settings.recipe else _CAST
    if reason := roles.reasons[source]:
        return reason
    if settings.recipe:
        return _NOT_TAKEN
    if source.is_constant:
        return CLOSED_OVER
    if not is_wide(source.dtype):
        return f"it is {source.dtype}; cast it to bf16, f16 or f32"
    view = dots[0].view
    if uses.direct or view.widened_by is None:
        return _NOT_QUANTIZED
    if roles.dots[dots[0].node].reason == policy.ADAPTER:
        return policy.ADAPTER
    return policy.comes_between(view.altered_by or view.widened_by)


def _is_cast(settings: Settings, use: DotUse) -> bool:
    step = use.view.widened_by
    if use.node.name == "fp8_dot" or (step is not None and step.name.endswith("quantize")):
        return True
    return use.node.name in DOTS and casting.is_autocast(settings, use.node)


def heavy_steps(graph: Graph) -> list[HeavyStep]:
    steps = []
    for node, repeats in counted_steps(graph):
        if node.name == CONVOLUTION:
            steps.append(HeavyStep(node.name, node.source, repeats * multiply_adds(node.eqn)))
        elif node.name in _UNCOUNTED:
            steps.append(HeavyStep(node.name, node.source, None))
    return steps
