"""`save="fp8"`: the backward pass keeps only the FP8 inputs of activations and norms.

The forward pass does not change. Each activation, and each product that reads one, gets a
derivative rule that works from the saved input inside `jax.checkpoint`. So all that it computes
there is computed in the backward pass, and nothing else is kept.
"""

import functools
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_fp8._src.analysis.activations import Activation, Reader, find_readers
from jax_fp8._src.core import compat
from jax_fp8._src.core.formats import E4M3FN, E4M3FNUZ, F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir import regions
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.primitives.dot import mark_saveable
from jax_fp8._src.primitives.quantize import Form
from jax_fp8._src.primitives.residuals import Prequantize, PrequantizeArgs, Restore
from jax_fp8._src.rewrite import lookback
from jax_fp8._src.rewrite.interpreter import Rules, evaluate
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Step

ACTIVATION, READER = "saved_activation", "dot_of_saved_activation"
# XLA finds so short a block's scale in the pass that converts it.
_BLOCK = 128


class _Saved(NamedTuple):
    """An activation's inputs as they are kept, and what makes its result of those."""

    inputs: list[Any]
    compute: Callable[[list[Any]], Array]


class _Rounded(NamedTuple):
    codes: Operand
    # If the codes are of what is left without each row's mean.
    mean: Array | None

    @classmethod
    def of(cls, x: Array, spec: Any, centres: bool) -> "_Rounded":
        """Each token has scales of its own."""
        mean = lax.stop_gradient(x).mean(-1, F32, keepdims=True) if centres else None
        is_fnuz = spec is not None and spec.dtype.name.endswith("fnuz")
        block = (*(1,) * (x.ndim - 1), None if x.shape[-1] % _BLOCK else _BLOCK)
        form = Form(E4M3FNUZ if is_fnuz else E4M3FN, F32, block, tuple(range(x.ndim)))
        rest = Operand.of(x if mean is None else x.astype(F32) - mean)
        return cls(Prequantize((form,)).apply(PrequantizeArgs(rest))[0], mean)

    def restored(self, dtype: np.dtype) -> Array:
        (rest,) = Restore().bind(self.codes)
        return rest if self.mean is None else (rest + self.mean).astype(dtype)


def run_saving_fp8(closed: Any, args: Sequence[Any]) -> list[Array]:
    """For a jaxpr whose dots have had their recipe."""
    graph = Graph(closed, keeps_derivatives=True)
    _replace_activations(graph)
    rules = Rules({ACTIVATION: _activation, READER: _reader}, keep_derivatives=True)
    return evaluate(rules, graph, args)


def _replace_activations(graph: Graph) -> None:
    for node in graph.nodes:
        for body in node.bodies:
            _replace_activations(body.graph)
    replacements: dict[Node, Node] = {}
    for reader in find_readers(graph):
        dot, last = reader.dot, reader.activation.nodes[-1]
        if last not in replacements:
            # The second result is no array, but a _Saved.
            outputs, inputs = [last.output, Var(None)], list(reader.activation.inputs)
            params = {"activation": reader.activation, "spec": dot.params["op"].backward[0][1]}
            eqn = last.eqn.replace(params={**params, "constants": graph.constants})
            replacements[last] = Node(eqn, ACTIVATION, inputs, outputs, last.name_stack)
        inputs = [*dot.inputs, replacements[last].outputs[1]]
        eqn = dot.eqn.replace(params={"reader": reader})
        replacements[dot] = Node(eqn, READER, inputs, dot.outputs, dot.name_stack)
    graph.replace_nodes(replacements)


def _activation(settings: Settings, step: Step) -> list[Any]:
    activation: Activation = step.params["activation"]

    def function(*args: Array) -> Array:
        given = ChainMap(dict(zip(activation.inputs, args, strict=True)), step.params["constants"])
        return regions.run(activation.nodes, given)[0]

    def restored(kept: list[Any]) -> list[Array]:
        pairs = zip(activation.inputs, kept, strict=True)
        return [x.restored(var.dtype) if isinstance(x, _Rounded) else x for var, x in pairs]

    args = [lookback.jax_array_of(value) for value in step.inputs]
    kept = [
        _Rounded.of(x, step.params["spec"], activation.centres) if var in activation.rounded else x
        for var, x in zip(activation.inputs, args, strict=True)
    ]
    saved = _Saved(kept, lambda kept: function(*restored(kept)))
    return [_with_derivative_at(restored, kept, function, args), saved]


def _reader(settings: Settings, step: Step) -> list[Array]:
    reader: Reader = step.params["reader"]
    *args, saved = (lookback.array_of(value) for value in step.inputs)
    assert isinstance(saved, _Saved)

    def product(*args: Array) -> Array:
        (result,) = compat.bind_again(reader.dot.eqn, args)
        return mark_saveable(result, reader.dot.params["op"].contraction)

    def point(kept: tuple[list[Any], list[Array]]) -> list[Array]:
        x, others = saved.compute(kept[0]), kept[1]
        for view in reader.views:
            (x,) = compat.bind_again(view.eqn, [x])
        return [*others[: reader.position], x, *others[reader.position :]]

    others = [x for i, x in enumerate(args) if i != reader.position]
    return [_with_derivative_at(point, (saved.inputs, others), product, args)]


def _with_derivative_at(
    point: Callable[[Any], list[Array]],
    kept: Any,
    function: Callable[..., Array],
    args: Sequence[Array],
) -> Array:
    """`function(*args)`, with the derivative that the function has at `point(kept)`."""

    # No barrier, so that the products that read one activation share its second computation.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def tangent(kept: Any, given: dict[int, Array]) -> Array:
        at = point(kept)

        def of_some(some: dict[int, Array]) -> Array:
            return function(*(some.get(i, x) for i, x in enumerate(at)))

        return jax.jvp(of_some, [{i: at[i] for i in given}], [given])[1]

    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        args, kept = primals
        given = {i: t for i, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero)}
        return function(*args), tangent(kept, given)

    with_rule = jax.custom_jvp(lambda args, kept: function(*args))
    with_rule.defjvp(rule, symbolic_zeros=True)
    return with_rule(list(args), kept)
