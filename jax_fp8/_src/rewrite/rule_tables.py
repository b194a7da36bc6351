"""The two tables of rules. Steps that run a body have theirs in control.py and meshes.py, and
a step whose result is a cache has its own in writes.py.
"""

from typing import Any

from jax import Array, lax

from jax_fp8._src.core.formats import is_wide
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir.traits import WRITES
from jax_fp8._src.rewrite import accounting, attention_plans, lookback, row_plans
from jax_fp8._src.rewrite.interpreter import Rule, Rules
from jax_fp8._src.rewrite.rules import attention, dots, experts, reductions, rows, writes
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Obstacle, Step


def _dequantize(settings: Settings, step: Step) -> list[Operand] | None:
    if step.has_tangent:
        return None
    return [dots.with_arrays(step.params["tree"].unflatten(step.inputs))]


def _split(settings: Settings, step: Step) -> list[Operand] | Obstacle | None:
    """With several outputs it cannot be deferred, so it folds at once."""
    (value,) = step.inputs
    if not value.provenance.from_fp8 or not is_wide(value.dtype) or step.has_tangent:
        return None
    return lookback.fold_step(step)


def _barrier(settings: Settings, step: Step) -> list[Array | Operand] | Obstacle:
    args = [lookback.operand_or_array(value) for value in step.inputs]
    for value in step.inputs:
        if value.obstacle and value.provenance.is_fp8_weight and is_wide(value.dtype):
            return value.obstacle
    return lax.optimization_barrier(args)


def _earlier_gemm(settings: Settings, step: Step) -> None:
    accounting.note_own(settings, step.node)


def _dot_rules(rule: Rule) -> dict[str, Rule]:
    def grouped(settings: Settings, step: Step) -> Any:
        return experts.under_recipe(settings, step) or rule(settings, step)

    return {**dict.fromkeys(dots.READABLE, rule), "ragged_dot_general": grouped}


_COMMON: dict[str, Rule] = {
    "split": _split,
    "unstack": _split,
    "optimization_barrier": _barrier,
    "fp8_dequantize": _dequantize,
    "fp8_gemm": _earlier_gemm,
    "fp8_expert_gradient": experts.note_ours,
    "fp8_attention": attention.fuse_ours,
}

# Operands fold into our differentiable dot, and nothing else changes.
FOLDING = Rules({**_COMMON, **_dot_rules(dots.fold)}, keep_derivatives=True)

# Epilogues, attention, norms, writes, reductions and quantizations become kernel calls too. Most
# of those have no derivatives.
FUSING = Rules(
    {
        **_COMMON,
        **_dot_rules(dots.fuse),
        **dict.fromkeys(("reduce_max", "reduce_min", "reduce_sum"), reductions.reduction),
        **dict.fromkeys(WRITES, writes.on_array),
        "sharding_constraint": writes.on_constraint,
        attention_plans.NODE: attention.fuse,
        row_plans.NODE: rows.fuse,
        "fp8_reduce": reductions.our_reduction,
        "convert_element_type": reductions.quantization,
    },
    keep_derivatives=False,
)
