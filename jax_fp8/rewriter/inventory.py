"""For `explain`: which arrays are a function's weights, and why each that is wide stayed so.

Nothing tells `explain` which arguments are parameters. It reads that from the products.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.ir.tracing import Traced
from jax_fp8._src.ir.traits import ALL_DOTS, CONVOLUTION, PRODUCTS, WRITES
from jax_fp8.array import cache_form, is_fp8_array
from jax_fp8.formats import is_floating, is_fp8, is_wide, short_name
from jax_fp8.primitives.contraction import LHS, RHS
from jax_fp8.rewriter import adapters, casting, selection
from jax_fp8.rewriter.attention_pattern import find_patterns
from jax_fp8.rewriter.dataflow import Dataflow, floating
from jax_fp8.rewriter.report import WeightReport
from jax_fp8.rewriter.settings import Settings
from jax_fp8.rewriter.weight_uses import Uses, factors_of, looks_up
from jax_fp8.rewriter.work import size_of

_NOT_QUANTIZED = "it was not quantized; see quantize_params"
_CLOSED_OVER = "the function closes over it; pass it as an argument, for quantize_params to find"
_TABLE = "it is only looked up; to save memory, give quantize_params lookup_tables=True"
_FILTER = "it is a convolution's, and those have no FP8 kernel"
_CAST = "it is held wide, and quantized on every call"
_ATTENTION = (
    "it is attention, which has no weight. That fuses in a function with FP8 dots, or on a cache "
    "from quantize_cache, unless its scores have another user"
)
_BATCHED = "it multiplies batches of activations, which have no FP8 form to keep"
_ACTIVATIONS = (
    "both operands are activations, so quantize_params has nothing to do; autocast quantizes those"
)


class _Array(NamedTuple):
    """An argument's leaf or a constant, with several axes."""

    path: str
    value: Any
    # Which argument holds it, if that is a container. Parameters nearly always are in one.
    container: Any = None
    is_closed_over: bool = False


class Inventory:
    def __init__(
        self, settings: Settings, graph: Graph, traced: Traced, arguments: tuple[Any, Any]
    ) -> None:
        self._settings, self._flow = settings.for_graph(graph), Dataflow(graph)
        self._arrays = _arguments(graph, traced, arguments) | _constants(self._flow.constants)
        patterns = [pattern for each in self._flow.graphs for pattern in find_patterns(each)]
        # Each dot that looks like attention's, with the one that makes its scores.
        self._attention = {dot: pattern.dots[0] for pattern in patterns for dot in pattern.dots}
        self._activations: set[Var] = set()
        # The weights behind each product.
        self._weights_of: dict[Node, set[Var]] = {}
        self._merging = set(filter(self._merges_an_adapter, self._flow.nodes))
        self._container_sizes = Counter(filter(None, (x.container for x in self._arrays.values())))
        # Those in which a weight has been found.
        self._parameter_trees: set[Any] = set()
        for node in sorted(self._flow.nodes, key=lambda node: node in self._attention):
            self._read_step(node)
        others = [var for var in self._arrays if var not in self._activations]
        self._uses = Uses(graph, [var for var in others if is_wide(var.dtype)])
        self._reasons = self._find_reasons(others)

    def weights(self) -> list[WeightReport]:
        # A constant is a new variable in each call that closes over it.
        arrays = {var: self._arrays[var] for var in self._reasons}
        once = {id(x.value) if x.is_closed_over else var: var for var, x in arrays.items()}
        return [self._describe(var) for var in once.values()]

    def advice(self) -> dict[Node, str]:
        """What to say of a dot that turns out to have no FP8, if not to quantize its weight."""
        advice = {}
        for node, found in self._weights_of.items():
            weights = [var for var in self._reasons if var in found]
            weights.sort(key=lambda var: -size_of(var.shape))
            scorer = self._attention.get(node)
            if scorer is not None and not found and not self._weights_of[scorer]:
                advice[node] = _ATTENTION
            elif not weights:
                factors = factors_of(node)
                is_batched = factors is not None and factors.contraction.batch[LHS]
                advice[node] = _BATCHED if is_batched else _ACTIVATIONS
            elif (reason := self._reasons[weights[0]]) not in ("", _NOT_QUANTIZED):
                advice[node] = f"its weight is wide: {reason}"
        return advice

    def _describe(self, var: Var) -> WeightReport:
        path, value, *_ = self._arrays[var]
        nbytes = sum(size_of(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(value))
        return WeightReport(path, value.shape, short_name(var.dtype), nbytes, self._reasons[var])

    def _read_step(self, node: Node) -> None:
        if node.name in WRITES:
            self._activations |= self._made_of(node.inputs[:1]) or set()
        if node.name not in PRODUCTS or node.name == "fp8_attention":
            return
        factors = factors_of(node)
        if node.name == "fp8_gemm":
            operands = [x.data for x in node.params["tree"].unflatten(node.inputs).operands]
        else:
            operands = list(node.inputs[:2] if factors is None else factors.operands)
        sides = [self._made_of([var]) or set() for var in operands]
        if node in self._attention:
            # A router's softmax looks like attention, but its keys are among the parameters.
            arrays = (sides[LHS] | sides[RHS]) - self._activations
            weights = {v for v in arrays if self._arrays[v].container in self._parameter_trees}
        elif node.name == CONVOLUTION:
            weights = sides[RHS]
        elif node in self._merging:
            weights = sides[LHS] | sides[RHS]
        else:
            weights = max(sides[RHS], sides[LHS], key=self._likeness_to_weights)
        containers = {self._arrays[var].container for var in weights} - {None}
        self._parameter_trees |= containers
        rest = (sides[LHS] | sides[RHS]) - weights
        beside = {var for var in rest if self._arrays[var].container in containers}
        self._weights_of[node] = weights | beside
        self._activations |= rest - beside

    def _likeness_to_weights(self, side: set[Var]) -> tuple[int, ...]:
        """Where both operands are alike, the right one is the weight."""
        arrays = [self._arrays[var] for var in side]
        are_held = all(each.container is not None or each.is_closed_over for each in arrays)
        company = max((self._container_sizes[each.container] for each in arrays), default=0)
        return bool(side), are_held, any(is_fp8(var.dtype) for var in side), company * are_held

    def _made_of(self, variables: Sequence[Var]) -> set[Var] | None:
        """The arrays from which these are computed. None if by a product or a lookup."""
        found = set()
        for each in self._flow.upstream(variables, lambda node: floating(node.inputs)):
            if isinstance(each, Var):
                found.add(each)
            elif _gives_activations(each) and each not in self._merging:
                return None
        return found & self._arrays.keys()

    def _merges_an_adapter(self, node: Node) -> bool:
        """Whether it is the `a @ b` of `x @ (w + a @ b)`."""
        factors = factors_of(node)
        if factors is None or not adapters.multiplies_low_rank(factors):
            return False
        for step in self._flow.downstream(node.outputs, adapters.is_linear):
            if step.name in adapters.SUMS and step.inputs[0].shape == step.inputs[1].shape:
                is_to_weight = any(map(self._is_stored, step.inputs))
                users = self._flow.downstream(step.outputs, adapters.is_linear)
                if is_to_weight and any(user.name in ALL_DOTS for user in users):
                    return all(map(self._is_stored, factors.operands))
        return False

    def _is_stored(self, var: Var) -> bool:
        """Whether it is one of the arrays, at most moved or scaled."""
        behind = self._flow.upstream([var], lambda node: node.inputs[:1])
        steps = (each for each in behind if isinstance(each, Node))
        return all(adapters.is_linear(step) or step.name == "fp8_dequantize" for step in steps)

    def _find_reasons(self, arrays: Sequence[Var]) -> dict[Var, str]:
        """For each weight. The reason of one in FP8 is empty."""
        products: dict[Var, Node] = {}
        for node, weights in self._weights_of.items():
            # A smaller wide array beside FP8 codes is their scale.
            codes = max((size_of(x.shape) for x in weights if is_fp8(x.dtype)), default=0)
            for var in weights:
                if is_fp8(var.dtype) or size_of(var.shape) >= codes:
                    products.setdefault(var, node)
        lookups = [node.inputs[0] for node in self._flow.nodes if looks_up(node)]
        tables = {var for each in lookups for var in self._made_of([each]) or ()}
        tables = {var for var in tables if is_fp8(var.dtype) or var in self._uses.vector_axes}
        kept, reasons = selection.kept_wide(self._flow, self._uses), {}
        for var in arrays:
            if is_fp8(var.dtype) and (var in products or var in tables):
                reasons[var] = ""
            elif var in products:
                reasons[var] = kept.get(var) or self._why_wide(var, products[var])
            elif var in tables:
                reasons[var] = _TABLE
        return reasons

    def _why_wide(self, var: Var, product: Node) -> str:
        if product.name == CONVOLUTION:
            return _FILTER
        if product.name == "fp8_dot" or self._is_autocast(product):
            return _CAST
        if self._arrays[var].is_closed_over:
            return _CLOSED_OVER
        if not is_wide(var.dtype):
            return f"it is {var.dtype}; cast it to bf16, f16 or f32"
        if any(is_fp8(each.dtype) for each in self._steps_between(product)):
            return _CAST
        step = self._uses.first_other.get(var)
        if var in self._uses.dots or step is None:
            return _NOT_QUANTIZED
        return (
            f"`{step.name}` at {step.source} comes between it and its dot; "
            "apply that to the weight beforehand, or after the product"
        )

    def _is_autocast(self, product: Node) -> bool:
        return factors_of(product) is not None and casting.is_autocast(self._settings, product)

    def _steps_between(self, product: Node) -> list[Var]:
        """What is computed on the way to the product's right operand."""
        behind = self._flow.upstream(
            product.inputs[1:2], lambda node: () if _gives_activations(node) else node.inputs
        )
        return [var for each in behind if isinstance(each, Node) for var in each.outputs]


def _gives_activations(node: Node) -> bool:
    return node.name in PRODUCTS or node.name == "fp8_attention" or looks_up(node)


def _arguments(graph: Graph, traced: Traced, arguments: tuple[Any, Any]) -> dict[Var, _Array]:
    """An Fp8Array is known by its data."""
    paths = [path for path, _ in jax.tree.leaves_with_path(arguments, is_leaf=is_fp8_array)]
    arrays = {}
    for position, var in traced.variables(graph).items():
        value, (_, argument, *inner) = traced.inputs[position], paths[position]
        is_cache = is_fp8_array(value) and cache_form(value) is not None
        if len(var.shape) >= 2 and is_floating(var.dtype) and not is_cache:
            path = jax.tree_util.keystr(tuple(inner), simple=True, separator="/")
            name = f"argument {jax.tree_util.keystr((argument,), simple=True)}"
            arrays[var] = _Array(path or name, value, argument if inner else None)
    return arrays


def _constants(constants: Mapping[Var, Any]) -> dict[Var, _Array]:
    return {
        var: _Array("a constant", value, is_closed_over=True)
        for var, value in constants.items()
        if len(var.shape) >= 2 and is_floating(var.dtype)
    }
