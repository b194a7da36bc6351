"""The table of traits, and the routine that carries facts through a graph."""

import ast
import functools
import gc
import importlib
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive

import jax_fp8 as fp8
from jax_fp8._src.ir import traits
from jax_fp8._src.ir.graph import Graph
from jax_fp8._src.ir.propagate import Transfer, propagate
from jax_fp8._src.ir.traits import Trait, having
from jax_fp8._src.rewrite import attention_plans, epilogue_builder, lookback, row_plans, rule_tables


def primitives():
    return {each.name for each in gc.get_objects() if type(each).__mro__.count(Primitive)}


def test_each_name_in_the_table_is_a_primitive():
    assert having(~Trait(0)) - primitives() == set()


def names_matched_in(tree):
    """The strings that code compares with a step's `name`, or gives to `made_by`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare) and getattr(node.left, "attr", "") == "name":
            parts = node.comparators
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").endswith("made_by"):
            parts = node.args
        else:
            continue
        for part in parts:
            constants = (getattr(each, "value", None) for each in getattr(part, "elts", [part]))
            yield from (each for each in constants if isinstance(each, str))


def test_each_name_that_a_rule_matches_is_a_primitive():
    """Otherwise a rename in JAX would switch the rule off in silence."""
    importlib.import_module("jax.experimental.pallas")
    files = [*Path(fp8.__file__).parent.rglob("*.py")]
    trees = [ast.parse(each.read_text()) for each in files if "checkpoints" not in each.parts]
    matched = {name for tree in trees for name in names_matched_in(tree)}
    assert {"scan", "clamp", "select_n"} <= matched
    assert (
        matched | {*rule_tables.FUSING.by_primitive, *rule_tables.FUSING.by_body}
    ) - primitives() == {attention_plans.NODE, row_plans.NODE}


def test_the_rules_are_those_that_the_traits_promise():
    assert set(epilogue_builder._TRANSLATIONS) == having(Trait.EPILOGUE)
    assert set(lookback.FOLDS) == traits.FOLDS


class Dependencies(Transfer):
    """The inputs that a variable depends on."""

    steps = 0

    def constant(self, var, value):
        return frozenset()

    def step(self, node, inputs):
        self.steps += 1
        return [frozenset().union(*inputs)] * len(node.outputs)

    def join(self, node, first, second):
        return first | second


def dependencies(function, names):
    graph = Graph(jax.make_jaxpr(function)(*[1.0] * len(names)), keeps_derivatives=False)
    transfer = Dependencies()
    facts = propagate(graph, transfer, list(map(frozenset, names)))
    return ["".join(sorted(facts[var])) for var in graph.outputs], transfer.steps


def shifted(carry):
    _, b, c = carry
    return jnp.sin(b), jnp.sin(c), jnp.sin(c)


@pytest.mark.parametrize(
    "loop",
    [
        lambda *carry: lax.scan(lambda x, _: (shifted(x), None), carry, length=5)[0],
        lambda *carry: lax.while_loop(lambda x: x[0] > 0, shifted, carry),
    ],
    ids=["scan", "while"],
)
def test_a_carry_reaches_its_fixed_point(loop):
    assert dependencies(loop, "abc")[0] == ["abc", "bc", "c"]


def test_branches_are_joined():
    def either(p, a, b, c):
        return lax.cond(p > 0, lambda: (jnp.sin(a), -c), lambda: (jnp.sin(b), c * c))

    assert dependencies(either, "pabc")[0] == ["ab", "c"]


def test_nested_loops_do_not_multiply_the_visits():
    def nested(depth, x, y):
        if depth == 0:
            return x * y
        return lax.fori_loop(0, 2, lambda _, x: nested(depth - 1, x, y), x)

    (found,), steps = dependencies(functools.partial(nested, 12), "xy")
    assert found == "xy" and steps < 12 * 12


def calls_made(function, *args):
    """How many Python calls it takes, which unlike its time is the same on every run."""
    count = 0

    def profile(frame, event, arg):
        nonlocal count
        count += event == "call" and "jax_fp8" in frame.f_code.co_filename

    sys.setprofile(profile)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return count


def with_a_long_bias(grow, count):
    def model(w, x):
        b = x @ x.T
        for _ in range(count):
            b = grow(b)
        return jax.nn.softmax(x @ w @ x.T + b) @ x

    return model


def with_a_long_mask(count):
    def model(w, x):
        mask = jnp.tri(len(x), dtype=bool)
        for _ in range(count):
            mask &= mask.T
        return jax.nn.softmax(jnp.where(mask, x @ w @ x.T, -1e9)) @ x

    return model


def with_many_shifts(count):
    def model(w, x):
        scores = x @ w @ x.T
        for _ in range(count):
            scores -= scores.max(-1, keepdims=True)
        return jax.nn.softmax(scores) @ x

    return model


def with_routers_and_adapters(count):
    def model(w, x):
        for _ in range(count):
            gates = lax.top_k(x @ w[:, :4], 1)[0]
            x = x + gates * (x @ w + x @ w[:, :2] @ w[:2])
        return x

    return model


LONG = {
    "b + b.T": functools.partial(with_a_long_bias, lambda b: b + b.T),
    "b + 1": functools.partial(with_a_long_bias, lambda b: b + 1),
    "mask & mask.T": with_a_long_mask,
    "x - max(x)": with_many_shifts,
    "routers and adapters": with_routers_and_adapters,
}
W, X = fp8.quantize(jnp.eye(16)), jnp.ones((8, 16))


@pytest.mark.parametrize("name", LONG)
def test_the_work_is_linear_in_a_programs_length(name):
    short, long = (calls_made(fp8.explain(LONG[name](n), "rowwise"), W, X) for n in (100, 200))
    assert long < 2.2 * short


@pytest.mark.parametrize("name", ["b + b.T", "b + 1"])
def test_a_long_sum_needs_no_recursion_and_attention_still_fuses(name):
    dots = fp8.explain(LONG[name](1500))(W, X).dots
    assert "softmax" in dots[-2].epilogue and dots[-1].fused
