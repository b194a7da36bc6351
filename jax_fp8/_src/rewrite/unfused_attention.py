"""Names each attention that stays as it was written: to `explain`, or as `strict`'s error."""

from collections.abc import Mapping, Sequence

from jax_fp8._src.analysis import policy
from jax_fp8._src.analysis.axes import Makers
from jax_fp8._src.analysis.fp8_flow import Provenances
from jax_fp8._src.core.errors import RewriteError
from jax_fp8._src.ir.arguments import counted_size
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.ir.traits import PRODUCTS, Trait, having
from jax_fp8._src.rewrite.ledger import UnfusedAttention, place_of
from jax_fp8._src.rewrite.settings import Settings

_EXPONENTIALS = having(Trait.EXPONENTIAL)
_REACH = 64


def account(
    settings: Settings,
    graph: Graph,
    provenances: Provenances,
    reasons: Mapping[Node, str | None],
    stops: Mapping[Node, Sequence[Node]],
) -> None:
    """For a graph whose fused attention has been replaced. The mappings are by the second dot."""
    if not settings.strict and settings.ledger is None:
        return
    makers = graph.makers()
    for mixer in graph.nodes:
        if mixer.name != "dot_general" or reasons.get(mixer, "") is None:
            continue
        way = next(filter(None, (_way_to_scores(makers, var) for var in mixer.inputs)), None)
        if way is None:
            continue
        dots = way[0], mixer
        origins = [provenances[var] for dot in dots for var in dot.inputs]
        on_a_cache = any(each.cache for each in origins)
        roles = [settings.roles.get(dot) for dot in dots]
        is_attention = all(role and role.reason == policy.ATTENTION for role in roles)
        if not (on_a_cache or (is_attention and settings.has_fp8_dots())):
            continue
        reason = reasons.get(mixer) or _in_the_way(way, stops.get(mixer, ()))
        if settings.ledger is not None:
            settings.ledger.unfused_attention.append(UnfusedAttention(mixer.source, reason))
        if settings.strict and on_a_cache:
            raise RewriteError(f"the attention at {mixer.source} is not fused: {reason}")


def _way_to_scores(makers: Makers, weights: Var) -> list[Node] | None:
    """The dot that these come from through an exponential, and the steps that come from that."""
    least = counted_size(weights.shape) / 2
    steps: dict[Node, None] = {}
    waiting, scorer = [(weights, False)], None
    while waiting and len(steps) < _REACH:
        var, is_past_exp = waiting.pop()
        node = makers.get(var)
        if node is None or node in steps or counted_size(var.shape) < least:
            continue
        if node.name not in PRODUCTS:
            steps[node] = None
            waiting += [(each, is_past_exp or node.name in _EXPONENTIALS) for each in node.inputs]
        elif is_past_exp and node.name == "dot_general":
            scorer = scorer or node
    if scorer is None:
        return None
    way, made = [scorer], set(scorer.outputs)
    while after := [x for x in steps if x not in way and not made.isdisjoint(x.inputs)]:
        way += after
        made.update(var for node in after for var in node.outputs)
    return way


def _in_the_way(way: Sequence[Node], stops: Sequence[Node]) -> str:
    """The search stops first at the step that is furthest back."""
    stop = next((node for node in stops if node in way[1:]), None)
    if stop is None:
        return "its products do not have attention's axes, or have shapes that are not known yet"
    return f"`{stop.name}` at {place_of(stop.source)} is in the way"
