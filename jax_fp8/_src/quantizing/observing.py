"""Runs a model so that each product with a weight shows the host its other operand."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.analysis.factors import looks_up
from jax_fp8._src.analysis.roles import Roles
from jax_fp8._src.analysis.uses import DotUse
from jax_fp8._src.core.formats import F32
from jax_fp8._src.core.primitive_moves import MOVEMENTS, data_count
from jax_fp8._src.ir.graph import Body, Node, Var
from jax_fp8._src.ir.traits import ALL_DOTS
from jax_fp8._src.ir.work import counted_steps
from jax_fp8._src.quantizing import labels
from jax_fp8._src.quantizing.labels import Made, WeightLabels
from jax_fp8._src.quantizing.weights import Weight
from jax_fp8._src.rewrite import lookback
from jax_fp8._src.rewrite.interpreter import Rules, evaluate
from jax_fp8._src.rewrite.rules import control
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Step

# Gets a weight, then for each of a product's batches: the inputs as (samples, depth), the weight's
# row at each depth, and its columns that they meet. A negative row or column is not the weight's.
# With group sizes, the samples are one batch that those divide among the rest.
Observer = Callable[[Weight, Any, Any, Any, Any], None]


def observed(
    roles: Roles, weights: Sequence[Weight], observer: Observer
) -> Callable[[Sequence[Any]], None]:
    """A compiled function of the program's inputs.

    Rows are numbered along a weight's contracting axes, and columns along its stacks and the rest.
    """
    by_position = {weight.position: weight for weight in weights}
    inputs: dict[Var, Weight] = {}
    dots: dict[Node, list[tuple[Weight, DotUse]]] = {}
    for var, source in roles.program.sources.items():
        if source.position not in by_position or source not in roles.uses:
            continue
        weight = inputs[var] = by_position[source.position]
        for use in roles.uses[source].direct:
            # If an axis is part rows and part columns, neither kind of label holds along it.
            if use.contracting == weight.contracting and set(use.kept).isdisjoint(use.contracting):
                dots.setdefault(use.node, []).append((weight, use))

    def run(args: Sequence[Any]) -> None:
        made = {var: {weight: labels.labels_of(weight)} for var, weight in inputs.items()}
        evaluate(_Watcher(dots, observer, made).rules(), roles.program.graph, args)

    return jax.jit(run)


@dataclass(frozen=True)
class _Watcher:
    """Rules that only look on. The interpreter then binds each step as it was written."""

    dots: Mapping[Node, Sequence[tuple[Weight, DotUse]]]
    observer: Observer
    made: dict[Var, Made]

    def rules(self) -> Rules:
        steps = {
            **dict.fromkeys(MOVEMENTS, self._move),
            **dict.fromkeys(ALL_DOTS, self._dot),
            "all_gather": self._all_gather,
            "optimization_barrier": self._barrier,
        }
        bodies = {
            **dict.fromkeys(("remat2", "jit"), self._call),
            "cond": lambda enter, step: control.cond(self._entering(enter, step), step),
            "while": lambda enter, step: _while_loop(self._entering(enter, step), step),
            "scan": self._scan,
            "shard_map": self._shard_map,
        }
        return Rules(steps, keep_derivatives=False, by_body=bodies, enters=self._has_dots)

    def _has_dots(self, settings: Settings, step: Step) -> bool:
        inside = (node for body in step.node.bodies for node, _ in counted_steps(body.graph))
        return any(node in self.dots for node in inside)

    def _of_inputs(self, step: Step) -> list[Made]:
        return [self.made.get(var, {}) for var in step.node.inputs]

    def _move(self, settings: Settings, step: Step) -> None:
        if any(given := self._of_inputs(step)) and not looks_up(step.node):
            indices = [lookback.array_of(x) for x in step.inputs[data_count(step.node.eqn) :]]
            moved = labels.after_step(step.node, given, indices)
            self.made.update(zip(step.node.outputs, moved, strict=True))

    def _barrier(self, settings: Settings, step: Step) -> None:
        self.made.update(zip(step.node.outputs, self._of_inputs(step), strict=True))

    def _all_gather(self, settings: Settings, step: Step) -> None:
        if step.params["tiled"]:
            self.made[step.output] = labels.gathered(step.node, self._of_inputs(step)[0])

    def _dot(self, settings: Settings, step: Step) -> None:
        for weight, use in self.dots.get(step.node, ()):
            if found := self.made.get(use.factors.operands[use.side], {}).get(weight):
                self._show(step, weight, use, found)

    def _entering(
        self, enter: control.Enter, step: Step, part: Callable[[int, Made], Made] | None = None
    ) -> control.Enter:
        """`part` gives the labels of the piece of an input that the body gets."""
        given = self._of_inputs(step)

        def with_labels(body: Body, args: Sequence[Any]) -> list[Any]:
            for i, (position, var) in enumerate(zip(body.args, body.graph.inputs, strict=True)):
                made = {} if i in body.carried else given[position]
                self.made[var] = part(i, made) if part else made
            return enter(body, args)

        return with_labels

    def _call(self, enter: control.Enter, step: Step) -> list[Any]:
        """Nothing is differentiated here, and a result's placement changes no value."""
        args = [lookback.array_of(value) for value in step.inputs]
        return self._entering(enter, step)(step.node.bodies[0], args)

    def _scan(self, enter: control.Enter, step: Step) -> list[Any] | None:
        (body,) = step.node.bodies

        def at(index: Array) -> control.Enter:
            def layer(i: int, made: Made) -> Made:
                is_sliced = i in body.sliced
                return labels.of_layer(made, step.node.inputs[i], index) if is_sliced else made

            return self._entering(enter, step, layer)

        return control.scan(enter, step, enter_at=at) if step.params["length"] else None

    def _shard_map(self, enter: control.Enter, step: Step) -> list[Any]:
        """Every device is given all of the labels, and takes its own."""
        (body,), params = step.node.bodies, step.params

        def on_device(args: Sequence[Any], grids: Any) -> list[Any]:
            def shard(i: int, made: Made) -> Made:
                pairs = zip(made.items(), grids[i], strict=True)
                whole = {w: WeightLabels(*map(labels.with_grid, x, grid)) for (w, x), grid in pairs}
                return labels.of_shard(whole, body.graph.inputs[i], params["in_specs"][i])

            return self._entering(enter, step, shard)(body, args)

        given = self._of_inputs(step)
        grids = [[tuple(map(labels.grid_of, x)) for x in made.values()] for made in given]
        return jax.shard_map(
            on_device,
            mesh=params["mesh"],
            in_specs=(list(params["in_specs"]), jax.P()),
            out_specs=list(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )([lookback.array_of(value) for value in step.inputs], grids)

    def _show(self, step: Step, weight: Weight, use: DotUse, found: WeightLabels) -> None:
        contraction, side, other = use.factors.contraction, use.side, 1 - use.side
        x = _wide_operand(step, other)
        batch = (*contraction.group_axes(side), *contraction.batch[side])
        samples = contraction.batch[other], contraction.free(other, x.ndim)
        inputs = labels.merged(x, (*samples, contraction.contracting[other]))
        rows = labels.numbers(found.rows, batch, contraction.contracting[side])
        columns = labels.numbers(found.columns, batch, contraction.free(side, found.columns.ndim))
        sizes = None
        if use.factors.group_sizes is not None:
            sizes = lookback.array_of(step.inputs[step.node.inputs.index(use.factors.group_sizes)])
        jax.debug.callback(functools.partial(self.observer, weight), inputs, rows, columns, sizes)


def _while_loop(enter: control.Enter, step: Step) -> list[Any]:
    """JAX refuses a callback in a loop whose predicate vmap has made an array, so this has one.

    Each entry of the carry stays once its own predicate is false.
    """
    (test, body), arrays = step.node.bodies, [lookback.array_of(value) for value in step.inputs]
    if not test.graph.outputs[0].shape:
        return control.while_loop(enter, step)

    def run(part: Body, carry: list[Any]) -> list[Any]:
        return enter(part, [*(arrays[i] for i in part.args[: part.carried.start]), *carry])

    def one_step(carry: list[Any]) -> list[Any]:
        (goes,) = run(test, carry)
        return [
            lax.select(lax.broadcast_in_dim(goes, new.shape, range(goes.ndim)), new, old)
            for new, old in zip(run(body, carry), carry, strict=True)
        ]

    initial = [arrays[body.args[i]] for i in body.carried]
    return lax.while_loop(lambda carry: jnp.any(run(test, carry)[0]), one_step, initial)


def _wide_operand(step: Step, side: int) -> Array:
    if step.name == "fp8_dot":
        arrays = [lookback.array_of(value) for value in step.inputs]
        return step.params["tree"].unflatten(arrays).operands[side].widened()
    return lookback.jax_array_of(step.inputs[side]).astype(F32)
