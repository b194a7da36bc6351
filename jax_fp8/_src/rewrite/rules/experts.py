"""The weight gradient of `ragged_dot`, where the function being rewritten holds a finished one."""

from jax import Array

from jax_fp8._src.core.formats import is_wide
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.contraction import Contraction, as_group_sizes
from jax_fp8._src.primitives.dot import Dot
from jax_fp8._src.primitives.expert_gradient import ExpertGradient
from jax_fp8._src.primitives.row_groups import ALONG_ROWS, GroupGemm, GroupGemmArgs
from jax_fp8._src.rewrite import accounting, casting, lookback
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Step


def under_recipe(settings: Settings, step: Step) -> list[Array] | None:
    """None for any other grouped product, and for one that the recipe does not apply to."""
    node, (lhs, rhs, sizes) = step.node, step.inputs
    if settings.recipe is None or step.params["ragged_dot_dimension_numbers"] != ALONG_ROWS:
        return None
    is_plain = len(lhs.shape) == len(rhs.shape) == 2 and step.params["group_offset"] is None
    if (
        not is_plain
        or step.has_tangent
        or not all(is_wide(x.dtype) for x in (lhs, rhs, step.output))
    ):
        return None
    precision = step.params["precision"]
    along_rows = Contraction(((0,), (0,)), precision=precision)
    if casting.why_skipped(settings, node, along_rows, (lhs.shape, rhs.shape)) is not None:
        return None

    specs = casting.backward_specs(settings.recipe)
    by_expert = Contraction(((1,), (1,)), precision=precision, grouped=True, promoted=True)
    forward = Dot(by_expert, step.output.dtype, specs, (specs, specs), is_derivative=True)
    gemm = GroupGemm(step.output.dtype, precision, step.params.get("out_sharding"))
    operands = (Operand.of(lookback.jax_array_of(each)) for each in (lhs, rhs))
    args = GroupGemmArgs._make([*operands, as_group_sizes(lookback.array_of(sizes))])
    op = ExpertGradient(gemm, specs, forward)
    accounting.note_expert_gradient(settings, node, op, args)
    return op.bind(args)


def note_ours(settings: Settings, step: Step) -> None:
    """It is bound again as it is."""
    args = step.params["tree"].unflatten(list(map(lookback.array_of, step.inputs)))
    accounting.note_expert_gradient(settings, step.node, step.params["op"], args)
