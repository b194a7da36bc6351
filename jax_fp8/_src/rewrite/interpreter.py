"""Walks a graph, and tries each step against a table of rules. The rest is bound again."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax import Array
from jax.extend import source_info_util

from jax_fp8._src.analysis import cache_flow
from jax_fp8._src.analysis.fp8_flow import (
    Provenance,
    Provenances,
    find_provenances,
    fits_an_epilogue,
)
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir.equations import has_dots, inner_equations, touches_fp8
from jax_fp8._src.ir.graph import Body, Graph, Var
from jax_fp8._src.ir.traits import WRITES
from jax_fp8._src.rewrite import (
    accounting,
    attention_plans,
    casting,
    deferral,
    layers,
    lifting,
    lookback,
    row_plans,
    siblings,
)
from jax_fp8._src.rewrite.product import Product
from jax_fp8._src.rewrite.respelling.respell import respell
from jax_fp8._src.rewrite.rules import control, meshes, writes
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Entry, Obstacle, Step, Value

# Gives the step's outputs, or None to pass it by. An Obstacle is a refusal to fold the step.
Rule = Callable[[Settings, Step], Sequence[Array | Operand | Entry | Product] | Obstacle | None]


@dataclass(frozen=True)
class Rules:
    by_primitive: Mapping[str, Rule]
    # Whether what they emit can be differentiated. If not, custom derivative rules are dropped.
    keep_derivatives: bool
    # For the steps that run a body, and whether to go into one.
    by_body: Mapping[str, control.BodyRule] = field(
        default_factory=lambda: control.RULES | meshes.RULES
    )
    enters: Callable[[Settings, Step], bool] = lambda settings, step: may_change(settings, step)


def interpret(
    rules: Rules, settings: Settings, jaxpr: Any, args: Sequence[Any], tangents: int = 0
) -> list[Any]:
    """Evaluates the jaxpr, rewritten. It must stay linear in its last `tangents` arguments.

    Each result is an array, or an Operand if it is a cache.
    """
    graph = graph_for(rules, jaxpr)
    if settings.lifts_weights and not rules.keep_derivatives:
        lifting.quantize_weights_once(graph)
    return interpret_graph(rules, settings.for_graph(graph), graph, args, tangents)


def graph_for(rules: Rules, jaxpr: Any) -> Graph:
    names = source_info_util.current_name_stack()
    graph = Graph(jaxpr, names, keeps_derivatives=rules.keep_derivatives)
    respell(graph)
    if not rules.keep_derivatives:
        layers.write_into_stacks(graph)
    return graph


def interpret_graph(
    rules: Rules, settings: Settings, graph: Graph, args: Sequence[Any], tangents: int = 0
) -> list[Any]:
    provenances = find_provenances(graph, tangents)
    if not rules.keep_derivatives:
        question = functools.partial(casting.has_fp8_dots, settings, graph, provenances)
        settings = settings.replace(has_fp8_dots=functools.cache(question))
        attention_plans.replace_attention(settings, graph, provenances)
        accounting.note_wide_results(settings, graph, provenances)
        if settings.has_fp8_dots():
            row_plans.replace_row_steps(graph, provenances)
            siblings.bring_together(graph)
    outputs = _Walk(rules, settings, provenances).run(graph, args)
    return [writes.held_as(value, value.provenance.cache) for value in outputs]


def evaluate(
    rules: Rules, graph: Graph, args: Sequence[Any], provenances: Provenances | None = None
) -> list[Any]:
    """Runs the graph as it was written, wide, but for what these rules and provenances do."""
    outputs = _Walk(rules, Settings(), provenances or defaultdict(Provenance)).run(graph, args)
    return [lookback.array_of(value) for value in outputs]


def may_change(settings: Settings, step: Step) -> bool:
    """Whether a rule could apply to anything inside the step."""
    if any(value.provenance.from_fp8 or value.provenance.lost_at for value in step.inputs):
        return True
    inside = list(inner_equations(step.node.eqn))
    if has_dots(inside) and (settings.recipe or settings.has_fp8_dots()):
        return True
    if any(eqn.primitive.name == "fp8_attention" for eqn in inside):
        return True
    written = (eqn.outvars[0].aval.dtype for eqn in inside if eqn.primitive.name in WRITES)
    if any(writes.is_widened_by_xla(settings, dtype) for dtype in written):
        return True
    return touches_fp8(inside)


@dataclass(frozen=True)
class _Walk:
    rules: Rules
    settings: Settings
    provenances: Provenances

    def run(
        self, graph: Graph, args: Sequence[Any], outer: Sequence[Value] | None = None
    ) -> list[Value]:
        """`outer` has the values that a body's arguments stand for."""
        live = {var: self._value(var, array=array) for var, array in graph.constants.items()}
        for i, (var, arg) in enumerate(zip(graph.inputs, args, strict=True)):
            if isinstance(arg, Entry):
                live[var] = self._value(var, operand=arg.operand(), entry=arg)
            elif isinstance(arg, Operand):
                live[var] = self._value(var, operand=arg)
            else:
                obstacle = outer[i].obstacle if outer and self.provenances[var].from_fp8 else None
                live[var] = self._value(var, array=arg, obstacle=obstacle)
        unvisited = {var: var.uses for var in live}

        for node in graph.nodes:
            for var in node.outputs:
                live[var], unvisited[var] = self._value(var), var.uses
            inputs, outputs = ([live[var] for var in each] for each in (node.inputs, node.outputs))
            self._visit(Step(node, inputs, [x.provenance.cache for x in outputs]), outputs)
            for var in node.inputs:
                unvisited[var] -= 1
            for var in (*node.inputs, *node.outputs):
                if not unvisited[var]:
                    live.pop(var, None)
        return [live[var] for var in graph.outputs]

    def _value(self, var: Var, **forms: Any) -> Value:
        value = Value(var, self.provenances[var], var.uses, **forms)
        if value.provenance.cache and not value.provenance.is_excerpt:
            value.on_widening = functools.partial(accounting.note_widened_cache, self.settings)
        return value

    def _visit(self, step: Step, outputs: Sequence[Value]) -> None:
        if not (_absorbed(step, outputs) or self._by_rule(step, outputs)):
            if step.name in deferral.DEFERRED:
                # Its inputs count as used only once it runs.
                _defer(step, outputs[0])
                return
            accounting.note_unreached(self.settings, step)
            for value, array in zip(outputs, lookback.compute(step), strict=True):
                value.array = array
        for value in step.inputs:
            deferral.finish_use(value)

    def _by_rule(self, step: Step, outputs: Sequence[Value]) -> bool:
        rule = self._rule_for(step)
        if rule is None:
            return False
        with step.node.context():
            results = rule(self.settings, step)
        if isinstance(results, Obstacle):
            for value in outputs:
                value.obstacle = results if value.provenance.from_fp8 else None
            return False
        if results is None:
            return False
        for value, result in zip(outputs, results, strict=True):
            if isinstance(result, Product):
                result.start(value)
            elif isinstance(result, Entry):
                value.operand, value.entry = result.operand(), result
            elif isinstance(result, Operand):
                value.operand = result
            else:
                value.array = result
        return True

    def _rule_for(self, step: Step) -> Rule | None:
        if step.node.bodies:
            return self._control_flow
        if any(step.caches) and step.name not in ("fp8_dequantize", "optimization_barrier"):
            return writes.on_cache
        return self.rules.by_primitive.get(step.name)

    def _control_flow(self, settings: Settings, step: Step) -> Sequence[Array | Operand] | None:
        # A remat may be a new one in the classic form, which cannot be bound again as it is.
        if step.name != "remat2" and not self.rules.enters(settings, step):
            return None
        walk = _Walk(self.rules, settings.inside(step.node), self.provenances)

        stacks = (
            {}
            if self.rules.keep_derivatives
            else writes.written_stacks(settings, step, self.provenances)
        )

        def enter(body: Body, args: Sequence[Any]) -> list[Any]:
            outputs = walk.run(body.graph, args, [step.inputs[i] for i in body.args])
            if not body.gives_results:
                return [lookback.array_of(value) for value in outputs]
            forms = map(cache_flow.form_across, step.caches, step.node.outputs, body.graph.outputs)
            return [
                value.entry if i in stacks else writes.held_as(value, form)
                for i, (value, form) in enumerate(zip(outputs, forms, strict=True))
            ]

        if stacks:
            return control.scan(enter, step, stacks)
        return self.rules.by_body[step.name](enter, step)


def _absorbed(step: Step, outputs: Sequence[Value]) -> bool:
    """Offers the step to the newest pending product among its inputs, and emits the others."""
    pending = {value.pending for value in step.inputs if value.pending is not None}
    if not pending:
        return False
    *older, newest = sorted(pending, key=lambda product: product.serial)
    if older and not fits_an_epilogue(step.node):
        for product in (*older, newest):
            product.emit()
        return False
    for product in older:
        if not newest.take_as_gate(product):
            product.emit(without=newest)
    if len(outputs) == 1 and newest.absorb(step, outputs[0]):
        return True
    newest.emit()
    return False


def _defer(step: Step, output: Value) -> None:
    deferral.measure(step)
    output.step = step
    if not deferral.may_wait(step):
        lookback.array_of(output)
        lookback.forget_step(output)
