"""Gives a rewritten function the derivatives of the original.

Fusing inlines custom derivative rules and makes kernel calls that have none. So the fused function
sits behind one rule, which differentiates the original and folds FP8 operands into the result.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_fp8._src.core import compat, jax_internals
from jax_fp8._src.ir.equations import all_equations, has_dots, inner_equations, uses_refs
from jax_fp8._src.ir.traits import CUSTOM_DERIVATIVES
from jax_fp8._src.primitives.pullback import Pullback, PullbackArgs
from jax_fp8._src.primitives.replay import as_array
from jax_fp8._src.rewrite import lookback, rule_tables, saving, slopes
from jax_fp8._src.rewrite.interpreter import Rules, interpret, may_change
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Step

Function = Callable[..., list[Array]]


def rules_for(closed: Any) -> Rules:
    """A ref cannot be used behind a derivative rule, so a function with one only folds."""
    return _FOLDING if uses_refs(all_equations(closed)) else rule_tables.FUSING


def run_rewritten(settings: Settings, closed: Any, args: Sequence[Any]) -> list[Array]:
    """Any recipe goes in before differentiating, so that it shapes the backward products."""
    if rules_for(closed) is _FOLDING:
        return _fold(settings, closed, args)
    return _fuse(settings, closed, args, before=settings.only_casting(), after=Settings())


def _fold(settings: Settings, closed: Any, args: Sequence[Any]) -> list[Any]:
    """The function with its recipe, in a form that can be differentiated."""
    function = functools.partial(interpret, _FOLDING, settings, closed)
    if settings.casting is None or not settings.casting.saves_fp8:
        return function(args)
    folded, results = jax.make_jaxpr(function, return_shape=True)(args)
    return jax.tree.unflatten(jax.tree.structure(results), saving.run_saving_fp8(folded, args))


def _custom_derivative(settings: Settings, step: Step) -> list[Array] | None:
    """A call whose rule's dots appear only once it is applied, so any recipe goes in after."""
    inside = list(inner_equations(step.node.eqn))
    if step.has_tangent or not has_dots(inside) or uses_refs(inside):
        return None
    if not may_change(settings, step):
        return None

    def call(*args: Any) -> list[Array]:
        return compat.bind_again(step.node.eqn, [as_array(each) for each in args])

    args = [lookback.operand_or_array(value) for value in step.inputs]
    closed, leaves = jax.make_jaxpr(call)(*args), jax.tree.leaves(args)
    settings = settings.for_rule_of(step.node)
    return _fuse(settings, closed, leaves, before=Settings(), after=settings.only_casting())


_FOLDING = Rules(
    {**rule_tables.FOLDING.by_primitive, **dict.fromkeys(CUSTOM_DERIVATIVES, _custom_derivative)},
    keep_derivatives=True,
)


def _fuse(
    settings: Settings, closed: Any, args: Sequence[Any], *, before: Settings, after: Settings
) -> list[Array]:
    """`before` and `after` are for the original, either side of differentiating it."""
    jaxpr, consts = compat.open_jaxpr(closed)
    # Constants may be tracers, and a derivative rule can follow those only as arguments.
    traced = {i: const for i, const in enumerate(consts) if isinstance(const, jax.core.Tracer)}
    values = [*traced.values(), *args]
    if not any(isinstance(value, jax.core.Tracer) for value in values):
        return interpret(rule_tables.FUSING, settings, closed, args)
    positions = list(traced)
    fixed = [None if i in traced else const for i, const in enumerate(consts)]

    def close(values: Sequence[Array]) -> tuple[compat.Closed, Sequence[Array]]:
        given = dict(zip(positions, values, strict=False))
        filled = [given.get(i, const) for i, const in enumerate(fixed)]
        return compat.Closed(jaxpr, filled), values[len(positions) :]

    # The rule sees a cache among the results as its data and its scale.
    trees: list[Any] = []

    def flat(results: list[Any]) -> list[Array]:
        leaves, tree = jax.tree.flatten(results)
        trees.append(tree)
        return leaves

    def fused(*values: Array) -> list[Array]:
        return flat(interpret(rule_tables.FUSING, settings, *close(values)))

    def original(*values: Array) -> list[Array]:
        closed, args = close(values)
        if before.recipe is None and not any(map(_needs_a_walk, all_equations(jaxpr))):
            return flat(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *args))
        return flat(_fold(before, closed, args))

    # Under a recipe, the steps of a backward pass are fused by a `rewrite` around the whole step.
    derivative = _Derivative(fused, original, after, fuses=not (before.recipe or after.recipe))
    leaves = _with_jvp(fused, derivative.jvp)(*values)
    return trees[0].unflatten(leaves)


def _needs_a_walk(eqn: Any) -> bool:
    """Whether evaluating the jaxpr as it stands would give the equation another meaning."""
    is_cache = eqn.primitive.name == "fp8_dequantize" and eqn.params["op"].cache_axis is not None
    return is_cache or jax_internals.is_new_remat(eqn)


def _rewritten(function: Callable[[Sequence[Array]], Any], args: Sequence[Array]) -> Any:
    closed, results = jax.make_jaxpr(function, return_shape=True)(args)
    return jax.tree.unflatten(jax.tree.structure(results), run_rewritten(Settings(), closed, args))


def _with_jvp(function: Function, rule: Callable[..., Any]) -> Function:
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _of_some_arguments(function: Function, args: Sequence[Any], chosen: Sequence[int]) -> Function:
    def partial(*values: Array) -> list[Array]:
        given = dict(zip(chosen, values, strict=True))
        return function(*(given.get(i, arg) for i, arg in enumerate(args)))

    return partial


@dataclass(frozen=True)
class _Derivative:
    fused: Function
    original: Function
    settings: Settings
    # Whether the forward and the backward pass are each rewritten, as the function itself is.
    fuses: bool

    def jvp(
        self, primals: Sequence[Array], tangents: Sequence[Any], *, is_linearized: bool = False
    ) -> tuple[list[Array], list[Any]]:
        perturbed = [i for i, each in enumerate(tangents) if not isinstance(each, SymbolicZero)]
        given = [tangents[i] for i in perturbed]

        original = self.original
        if is_linearized and self.fuses:
            original = functools.partial(slopes.with_slopes, original)

        def both(primals: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
            function = _of_some_arguments(original, primals, perturbed)
            outputs, derivatives = jax.jvp(function, [primals[i] for i in perturbed], tangents)
            return [*outputs, *derivatives]

        closed = jax.make_jaxpr(both)(primals, given)
        if not is_linearized:
            is_reverse_only = any(map(jax_internals.is_custom_vjp_tangent, all_equations(closed)))
            # Forward mode takes functions that cannot be linearized, and has only one pass.
            is_for_grad = self.fuses and any(map(jax_internals.is_being_linearized, given))
            if is_reverse_only or (is_for_grad and has_dots(all_equations(closed))):
                return self._in_two_passes(primals, perturbed, given, is_reverse_only)
        results = interpret(_FOLDING, self.settings, closed, [*primals, *given], len(given))
        return results[: len(results) // 2], results[len(results) // 2 :]

    def _in_two_passes(
        self,
        primals: Sequence[Array],
        perturbed: Sequence[int],
        tangents: Sequence[Array],
        is_reverse_only: bool,
    ) -> tuple[list[Array], list[Any]]:
        """A fused step cannot be transposed, so the backward pass is rewritten once it exists.

        Only then, too, do the dots of a `custom_vjp`'s rule appear.
        """
        function = _with_jvp(self.fused, functools.partial(self.jvp, is_linearized=True))

        def linearize(primals: Sequence[Array]) -> Any:
            of_perturbed = _of_some_arguments(function, primals, perturbed)
            return jax.linearize(of_perturbed, *(primals[i] for i in perturbed))

        outputs, linear = _rewritten(linearize, primals) if self.fuses else linearize(primals)
        residuals, tree = jax.tree.flatten(linear)
        avals = [jax.typeof(each).to_tangent_aval() for each in outputs]
        floats = [i for i, aval in enumerate(avals) if aval.dtype != jax.dtypes.float0]
        inputs = [compat.struct_of(jax.typeof(each)) for each in tangents]

        def backward(residuals: list[Array], cotangents: list[Array | None]) -> list[Array]:
            # An output that nobody differentiates may have a NaN derivative, or none at all.
            used = {i: ct for i, ct in zip(floats, cotangents, strict=True) if ct is not None}

            def transposed(residuals: list[Array], cotangents: dict[int, Array]) -> Any:
                def to_used_outputs(*tangents: Array) -> dict[int, Array]:
                    results = jax.tree.unflatten(tree, residuals)(*tangents)
                    return {i: results[i] for i in cotangents}

                return jax.linear_transpose(to_used_outputs, *inputs)(cotangents)

            closed = jax.make_jaxpr(transposed)(residuals, used)
            settings, given = self.settings.for_backward_rule(len(used)), (residuals, used)
            return (run_rewritten if self.fuses else _fold)(
                settings, closed, jax.tree.leaves(given)
            )

        def forward(args: PullbackArgs) -> list[Array]:
            results = jax.tree.unflatten(tree, args.residuals)(*args.tangents)
            return [results[i] for i in floats]

        op = Pullback(backward, [avals[i] for i in floats], None if is_reverse_only else forward)
        found = dict(zip(floats, op.bind(PullbackArgs(residuals, list(tangents))), strict=True))
        return outputs, [
            found[i] if i in found else np.zeros(aval.shape, aval.dtype)
            for i, aval in enumerate(avals)
        ]
