"""`explain`, which runs the rewriter's passes abstractly."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_fp8._src.analysis.fp8_flow import find_provenances
from jax_fp8._src.analysis.roles import Roles
from jax_fp8._src.core.recipes import Recipe
from jax_fp8._src.cuda_tuning import forecast
from jax_fp8._src.explain import inventory, runners
from jax_fp8._src.explain.copies import find_copies
from jax_fp8._src.explain.report import Report
from jax_fp8._src.ir.arguments import arguments_of
from jax_fp8._src.ir.program import Program
from jax_fp8._src.ir.tracing import trace
from jax_fp8._src.ir.work import counted_steps
from jax_fp8._src.rewrite.derivatives import rules_for
from jax_fp8._src.rewrite.interpreter import graph_for, interpret_graph
from jax_fp8._src.rewrite.ledger import Ledger
from jax_fp8._src.rewrite.settings import Casting, DotInfo, Settings


def explain(
    fn: Callable[..., Any],
    recipe: Recipe | str | None = None,
    *,
    where: Callable[[DotInfo], bool] | None = None,
    mix_tokens: bool = False,
    device: str | None = None,
) -> Callable[..., Report]:
    """Reports what `rewrite`, or `autocast` with `recipe`, does to each dot and each weight.

    Nothing runs. With a `device`, such as "H100", it describes that GPU from any machine.
    """
    casting = None if recipe is None else Casting.checked(recipe, where, mix_tokens)
    gpu = None if device is None else forecast.named(device)

    def explained(*args: Any, **kwargs: Any) -> Report:
        traced = trace(fn, args, kwargs)
        rules = rules_for(traced.jaxpr)
        graph = graph_for(rules, traced.jaxpr)
        # These read the graph as it was written, before the walk changes it.
        roles = Roles(Program(graph, arguments_of(traced, args, kwargs)))
        ledger = Ledger(functools.partial(runners.runner_of, gpu))
        settings = Settings(
            casting=casting, ledger=ledger, roles=roles.dots, cache_types=traced.cache_types
        )
        weights, heavy = inventory.weights(settings, roles), inventory.heavy_steps(graph)
        has_while = any(node.name == "while" for node, _ in counted_steps(graph))
        jax.eval_shape(functools.partial(interpret_graph, rules, settings, graph), traced.args)
        described = gpu or runners.gpu_in_use()
        return Report(
            tuple(ledger.dots),
            tuple(ledger.widenings),
            tuple(weights),
            tuple(heavy),
            has_while,
            described.name if described else None,
            tuple(ledger.unfused_attention),
            tuple(find_copies(graph, find_provenances(graph, 0))),
        )

    return explained
