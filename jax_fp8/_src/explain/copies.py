"""The steps that copy a whole cache."""

from collections import defaultdict
from collections.abc import Iterator

from jax_fp8._src.analysis.fp8_flow import Provenances
from jax_fp8._src.explain.report import CacheCopy
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.ir.traits import Trait, having
from jax_fp8._src.ir.windows import is_write
from jax_fp8._src.rewrite.attention_plans import NODE

_COPYING = ("gather", "concatenate", "stack", "pad", "rev", "select_n")
_VIEWS = having(Trait.VIEWS | Trait.IDLE) | {"dynamic_slice", "unstack", "broadcast_in_dim"}
_STILL_READ = (
    "it writes to a cache whose old state something else reads; write first, and then attend"
)


def find_copies(graph: Graph, provenances: Provenances) -> Iterator[CacheCopy]:
    """For a graph whose attention has been fused, and so takes no pages out of their pools."""
    users: dict[Var, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for var in node.inputs:
            users[var].append(node)
    order = {node: i for i, node in enumerate(graph.nodes)}
    makers = graph.makers()

    def readers(var: Var) -> Iterator[Node]:
        for node in users[var]:
            if node.name in _VIEWS:
                yield from (each for output in node.outputs for each in readers(output))
            else:
                yield node

    def must_wait_for(write: Node, waiting: set[Node]) -> bool:
        """XLA writes in place only if what is written comes from each other reader."""
        earliest = min(map(order.__getitem__, waiting), default=order[write])
        seen, ahead = set[Node](), [write]
        while ahead:
            made = {makers[var] for var in ahead.pop().inputs if var in makers} - seen
            seen |= made
            ahead += [node for node in made if order[node] > earliest]
        return waiting <= seen

    for node in graph.nodes:
        for body in node.bodies:
            yield from find_copies(body.graph, provenances)
        if node.bodies or len(node.outputs) != 1 or not provenances[node.output].cache:
            continue
        # What attention cannot read in place is a copy, however small a part of its pool.
        is_read = node.name == "gather" and any(
            x.name in (NODE, "dot_general") for x in readers(node.output)
        )
        if provenances[node.output].is_excerpt and not is_read:
            continue
        if node.name in _COPYING:
            yield CacheCopy(node.source, node.output.shape, f"`{node.name}` makes a new array")
        elif is_write(node) and not must_wait_for(node, set(readers(node.inputs[0])) - {node}):
            yield CacheCopy(node.source, node.output.shape, _STILL_READ)
