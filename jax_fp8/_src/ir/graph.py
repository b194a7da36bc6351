"""A jaxpr as a flat list of nodes, with calls inlined and dead code dropped.

A graph does not change once a walk begins. What that learns of its variables is kept elsewhere.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jax_fp8._src.core import compat, jax_internals
from jax_fp8._src.core.blocks import Shape
from jax_fp8._src.core.formats import WIDE, is_one_of
from jax_fp8._src.ir.equations import SHARED_CALL, inner_equations, parts_of
from jax_fp8._src.ir.sources import users_line
from jax_fp8._src.ir.traits import CUSTOM_DERIVATIVES, WRITES

_NUMBERS = (*WIDE, *map(np.dtype, (np.int32, np.int64, np.float64)))
_PLAIN_CALLS = ("closed_call", "eval_jaxpr")
_CALLS = frozenset(
    (*_PLAIN_CALLS, *CUSTOM_DERIVATIVES, "jit", "scan", "while", "cond", "remat2", "shard_map")
)


class Var:
    __slots__ = ("aval", "dtype", "shape", "uses")

    def __init__(self, aval: Any) -> None:
        self.aval = aval
        self.shape: Shape = getattr(aval, "shape", ())
        self.dtype: Any = getattr(aval, "dtype", None)
        self.uses = 0  # By nodes, and as an output.


@dataclass(frozen=True)
class Body:
    """A jaxpr that a node runs: a loop's body or predicate, a branch, or a call's function."""

    graph: "Graph"
    # For each of its inputs, the position of the node's input that it stands for.
    args: Sequence[int]
    # Its inputs that are a loop's carry, and those that are one step's slice of a stack.
    carried: range = range(0)
    sliced: range = range(0)
    # Whether its outputs are the node's, as a predicate's is not. A carry's come first.
    gives_results: bool = True


@dataclass(eq=False, slots=True)
class Node:
    eqn: Any
    name: str
    inputs: list[Var]
    outputs: list[Var]
    name_stack: Any
    bodies: Sequence[Body] = ()
    # The call or the loop that it lies in, and the one around that.
    callers: tuple[Any, ...] = ()
    # For a call that is kept whole for its derivative rule: its function, once that is asked for.
    definition: Sequence[Body] | None = None

    def inner_bodies(self) -> Sequence[Body]:
        """Its bodies, or else the function that it has a derivative rule for."""
        if self.name not in CUSTOM_DERIVATIVES:
            return self.bodies
        if self.definition is None:
            jaxpr, self.definition = _definition(self.eqn), ()
            if jaxpr is not None:
                graph = Graph(jaxpr, self.name_stack, keeps_derivatives=False)
                self.definition = (Body(graph, range(len(self.inputs))),)
        return self.definition

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def output(self) -> Var:
        return self.outputs[0]

    @property
    def defers_sums(self) -> bool:
        variables = (*self.inputs, *self.outputs)
        return any(compat.defers_sums(getattr(var.aval, "sharding", None)) for var in variables)

    @property
    def source_infos(self) -> list[Any]:
        return [eqn.source_info for eqn in (self.eqn, *self.callers)]

    @property
    def source(self) -> str:
        """An equation inside one of JAX's own jitted functions has the line that called that."""
        return users_line(self.source_infos)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Gives whatever is traced within the equation's names, source line and settings."""
        traceback = self.eqn.source_info.traceback
        with (
            source_info_util.user_context(traceback, name_stack=self.name_stack),
            self.eqn.ctx.manager,
        ):
            yield


def is_zero_literal(var: Var, value: Any) -> bool:
    """Whether a constant is a zero that is known while tracing."""
    is_number = not var.shape and is_one_of(var.dtype, _NUMBERS)
    return is_number and not isinstance(value, jax.Array) and bool(value == 0)


def has_layouts(params: dict[str, Any]) -> bool:
    return any(each is not None for each in (*params["in_layouts"], *params["out_layouts"]))


def _definition(call: Any) -> Any:
    return call.params.get("call_jaxpr") or jax_internals.expansion(call)


def _is_plain_jit(params: dict[str, Any]) -> bool:
    shardings = (*params["in_shardings"], *params["out_shardings"])
    has_shardings = any(isinstance(each, jax.sharding.Sharding) for each in shardings)
    return not has_shardings and not has_layouts(params)


def _is_forward_write(remat: Any) -> bool:
    """Undifferentiated, a remat does nothing but hide a layer's write from the scan around it."""
    has_write = any(eqn.primitive.name in WRITES for eqn in inner_equations(remat))
    return has_write and not remat.params["differentiated"]


def forwarded(node: Node, output: int) -> Var | None:
    """The input that an output is, if every body passes it through.

    Later uses then see a weight itself, and not a widened copy that came out of the body.
    """
    positions = set()
    for body in node.bodies:
        if not body.gives_results:
            continue
        inner = body.graph.input_positions.get(body.graph.outputs[output])
        if inner is None:
            return None
        if output < len(body.carried):
            is_same = inner == body.carried[output]
        else:
            is_same = node.name != "scan" or inner in body.sliced
        if not is_same:
            return None
        positions.add(body.args[inner])
    position = positions.pop()
    if positions or node.inputs[position].aval != node.outputs[output].aval:
        return None
    if node.name in ("jit", "shard_map"):
        kind = "shardings" if node.name == "jit" else "specs"
        if node.params[f"in_{kind}"][position] != node.params[f"out_{kind}"][output]:
            return None
    return node.inputs[position]


class Graph:
    def __init__(
        self,
        jaxpr: Any,
        name_stack: Any = None,
        callers: tuple[Any, ...] = (),
        *,
        keeps_derivatives: bool,
    ) -> None:
        """Unless it `keeps_derivatives`, calls with derivative rules of their own are inlined."""
        self._keeps_derivatives = keeps_derivatives
        self.nodes: list[Node] = []
        self.inputs = [Var(var.aval) for var in compat.open_jaxpr(jaxpr)[0].invars]
        self.input_positions = {var: i for i, var in enumerate(self.inputs)}
        self.constants: dict[Var, Any] = {}
        self._added: dict[Any, list[Var]] = {}
        names = source_info_util.new_name_stack() if name_stack is None else name_stack
        self.outputs = self._add(jaxpr, self.inputs, names, callers)
        self.replace_nodes({})

    def _constant(self, aval: Any, value: Any) -> Var:
        var = Var(aval)
        self.constants[var] = value
        return var

    def _add(
        self, closed: Any, args: Sequence[Var], name_stack: Any, callers: tuple[Any, ...] = ()
    ) -> list[Var]:
        jaxpr, consts = compat.open_jaxpr(closed)
        known = {v: self._constant(v.aval, c) for v, c in zip(jaxpr.constvars, consts, strict=True)}
        known.update(zip(jaxpr.invars, args, strict=True))

        def read(var: Any) -> Var:
            return self._constant(var.aval, var.val) if isinstance(var, Literal) else known[var]

        for eqn in jaxpr.eqns:
            name, inputs = eqn.primitive.name, [read(var) for var in eqn.invars]
            own = eqn.source_info.name_stack
            names = name_stack + own if name_stack else own
            if name == "fp8_prequantize":
                outputs = self._add_once(Node(eqn, name, inputs, [], names, (), callers))
            elif name == SHARED_CALL:
                outputs = self._add(parts_of(eqn), inputs, names, (eqn, *callers))
            elif name not in _CALLS:
                outputs = [Var(var.aval) for var in eqn.outvars]
                self.nodes.append(Node(eqn, name, inputs, outputs, names, (), callers))
            else:
                outputs = self._add_call(eqn, inputs, names, callers)
            known.update(zip(eqn.outvars, outputs, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _add_once(self, node: Node) -> list[Var]:
        """Products that share an operand, as the query's and the key's do, share its residual."""
        key = (node.params["op"], node.params["tree"], *node.inputs)
        if key not in self._added:
            node.outputs = self._added[key] = [Var(var.aval) for var in node.eqn.outvars]
            self.nodes.append(node)
        return self._added[key]

    def _add_call(
        self, eqn: Any, inputs: list[Var], names: Any, callers: tuple[Any, ...]
    ) -> list[Var]:
        if self._keeps_derivatives and jax_internals.is_new_remat(eqn):
            eqn = jax_internals.as_classic_remat(eqn)
        name = eqn.primitive.name
        if (callee := self._callee_to_inline(eqn, inputs)) is not None:
            inner = names.extend(eqn.params["name"]) if name == "jit" else names
            return self._add(callee, inputs, inner, (eqn, *callers))
        outputs = [Var(var.aval) for var in eqn.outvars]
        node = Node(eqn, name, inputs, outputs, names, self._bodies(eqn, (eqn, *callers)), callers)
        self.nodes.append(node)
        if not node.bodies:
            return outputs
        return [forwarded(node, i) or var for i, var in enumerate(outputs)]

    def _callee_to_inline(self, eqn: Any, inputs: Sequence[Var]) -> Any:
        name = eqn.primitive.name
        if name == "jit":
            stays = not _is_plain_jit(eqn.params) or self._shields_a_rule(eqn, inputs)
            return None if stays else eqn.params["jaxpr"]
        if name == "remat2" and not self._keeps_derivatives and _is_forward_write(eqn):
            return eqn.params["jaxpr"]
        if name in _PLAIN_CALLS:
            return eqn.params["call_jaxpr"]
        if name in CUSTOM_DERIVATIVES and not self._keeps_derivatives:
            return _definition(eqn)
        return None

    def _shields_a_rule(self, eqn: Any, inputs: Sequence[Var]) -> bool:
        """Whether, without this jit, a rule that is yet to run might meet a NumPy constant."""
        return (
            self._keeps_derivatives
            and any(var.shape and var in self.constants for var in inputs)
            and any(map(jax_internals.holds_backward_rule, inner_equations(eqn)))
        )

    def _bodies(self, eqn: Any, callers: tuple[Any, ...]) -> list[Body]:
        name, params, count = eqn.primitive.name, eqn.params, len(eqn.invars)
        if name == "scan":
            constants, carries = compat.scan_counts(eqn)
            end = constants + carries
            graph = self._graph(params["jaxpr"], callers)
            return [Body(graph, range(count), range(constants, end), range(end, count))]
        if name == "while":
            return self._while_bodies(params, count, callers)
        if name == "cond":
            return [
                Body(self._graph(branch, callers), range(1, count)) for branch in params["branches"]
            ]
        if name in ("remat2", "jit", "shard_map"):
            return [Body(self._graph(params["jaxpr"], callers), range(count))]
        return []

    def _while_bodies(
        self, params: dict[str, Any], count: int, callers: tuple[Any, ...]
    ) -> list[Body]:
        """The inputs are the predicate's constants, the body's constants, and the carry."""
        first = params["cond_nconsts"]
        last = first + params["body_nconsts"]
        bodies = []
        for part, constants in ("cond", range(first)), ("body", range(first, last)):
            args = (*constants, *range(last, count))
            graph = self._graph(params[f"{part}_jaxpr"], callers)
            carried = range(len(constants), len(args))
            bodies.append(Body(graph, args, carried, gives_results=part == "body"))
        return bodies

    def _graph(self, jaxpr: Any, callers: tuple[Any, ...]) -> "Graph":
        return Graph(jaxpr, None, callers, keeps_derivatives=self._keeps_derivatives)

    def add_function(self, node: Node, function: Any, inputs: Sequence[Var]) -> list[Var]:
        """Appends the steps of a JAX function, under the node's name and source line."""

        def traced() -> Any:
            with node.context():
                return jax.make_jaxpr(function)(*(compat.struct_of(var.aval) for var in inputs))

        jaxpr = compat.where_they_vary([var.aval for var in inputs], traced)
        return self._add(jaxpr, inputs, node.name_stack, (node.eqn, *node.callers))

    def take_nodes(self) -> list[Node]:
        """Empties the graph, for a pass that appends its nodes again with new ones between."""
        nodes, self.nodes, self._added = self.nodes, [], {}
        return nodes

    def live_nodes(self, replacements: Mapping[Node, Node]) -> list[Node]:
        """Those that would still be needed after these replacements."""
        needed, live = set(self.outputs), []
        for written in reversed(self.nodes):
            node = replacements.get(written, written)
            # It has no result, but refuses a gradient that FP8 would flush to zero.
            is_guard = node.name == "fp8_frozen" and self._keeps_derivatives
            if node.eqn.effects or is_guard or not needed.isdisjoint(node.outputs):
                live.append(node)
                needed.update(node.inputs)
        return live[::-1]

    def replace_nodes(self, replacements: Mapping[Node, Node]) -> None:
        """Drops the nodes that are then dead, and counts the uses of each variable."""
        for var in self._reads():
            var.uses = 0
        self.nodes = self.live_nodes(replacements)
        for var in self._reads():
            var.uses += 1

    def makers(self) -> dict[Var, Node]:
        return {var: node for node in self.nodes for var in node.outputs}

    def _reads(self) -> list[Var]:
        return [*self.outputs, *(var for node in self.nodes for var in node.inputs)]
