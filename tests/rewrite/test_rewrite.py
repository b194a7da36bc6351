"""The rewriter through JAX's control flow and transformations, and what it reports."""

import functools
import gc
import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from jax_fp8._src.rewrite import lookback
from tests.support import (
    BF16,
    E4M3FN,
    F32,
    assert_product,
    calls,
    compiled,
    f64,
    large_ops,
    lowered,
    normal,
    random_fp8,
    run_on_kernels,
)
from tests.support.wrappers import WRAPPERS, layer

X, W = normal(0, (4, 24)), random_fp8(1, (24, 24), (None, 1))


@pytest.mark.slow
@pytest.mark.parametrize(("outer", "inner"), [*itertools.product(WRAPPERS, repeat=2)])
def test_any_nesting(outer, inner):
    function = WRAPPERS[outer](WRAPPERS[inner](layer))
    rewritten = jax.jit(fp8.rewrite(function, strict=True))
    assert_allclose(run_on_kernels(rewritten, X, W), function(X, W.dequantize()), atol=1e-5)
    text = lowered(rewritten, X, W)
    assert text.count("@jax_fp8_gemm") == 1
    assert not any(op in text for op in ("dot_general", "stablehlo.tanh", "jax_fp8_quantize"))


@pytest.mark.parametrize("name", WRAPPERS)
def test_transformations_around_rewrite(name):
    function = WRAPPERS[name](fp8.rewrite(layer))
    if name.startswith("custom"):
        function = jax.jit(function)
    assert_allclose(
        run_on_kernels(function, X, W), WRAPPERS[name](layer)(X, W.dequantize()), atol=1e-5
    )


@pytest.mark.parametrize("block", [None, (1, None, 1), (2, 8, 5)])
@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"unroll": 2}])
def test_scan_reads_the_stack_in_place(block, options):
    def model(x, stack):
        return lax.scan(lambda x, w: (layer(x, w),) * 2, x, stack, **options)

    stack = fp8.prepack(random_fp8(0, (5, 24, 24), block), 1)
    rewritten = fp8.rewrite(model, strict=True)
    assert_allclose(
        run_on_kernels(rewritten, X, stack)[1], model(X, stack.dequantize())[1], atol=1e-5
    )
    assert not large_ops(rewritten, X, stack, size=24 * 24)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (1, 0)])
def test_vmap_of_a_fused_call(axes):
    def model(x, w):
        y = x @ w + x.sum(1, keepdims=True)
        return y, jnp.abs(y).max()

    x = X if axes[0] is None else np.stack([X, 2 * X, -X], axes[0])
    w = W if axes[1] is None else random_fp8(0, (3, 24, 24), (1, 8, 1))
    for function in model, lambda x, w: model(x, w)[:1]:
        mapped = jax.vmap(fp8.rewrite(function), axes)
        assert calls(mapped, x, w) == 1
        for actual, expected in zip(
            mapped(x, w), jax.vmap(function, axes)(x, w.dequantize()), strict=True
        ):
            assert_allclose(actual, expected, atol=1e-4)


def test_vmap_of_a_side_alone():
    biases = normal(2, (3, 24))
    mapped = jax.vmap(fp8.rewrite(lambda x, w, b: x @ w + b), (None, None, 0))
    assert_allclose(mapped(X, W, biases), X @ f64(W) + biases[:, None], atol=1e-4)


def test_platform_dependent_branches():
    def model(x, w):
        return lax.platform_dependent(x, w, cpu=layer, default=lambda x, w: x)

    assert_allclose(run_on_kernels(jax.jit(fp8.rewrite(model)), X, W), layer(X, f64(W)), atol=1e-5)


def test_remat_keeps_its_barrier():
    gradient = jax.grad(lambda x, w: jax.checkpoint(layer)(x, w).sum())
    assert "optimization_barrier" in lowered(fp8.rewrite(gradient), X, W)


def test_twice_equals_once():
    once = fp8.rewrite(WRAPPERS["scan"](layer))
    assert_array_equal(fp8.rewrite(once)(X, W), once(X, W))
    assert lowered(fp8.rewrite(once), X, W).count("stablehlo.") == lowered(once, X, W).count(
        "stablehlo."
    )
    assert [dot.fused for dot in fp8.explain(once)(X, W).dots] == [True]


def test_names_and_source_lines_survive():
    def model(x, w):
        with jax.named_scope("projection"):
            return x @ w

    text = jax.jit(fp8.rewrite(model)).lower(X, W).as_text(debug_info=True)
    assert "projection" in next(
        line for line in compiled(fp8.rewrite(model), X, W).splitlines() if "jax_fp8_gemm" in line
    )
    assert f'test_rewrite.py":{model.__code__.co_firstlineno + 2}:' in text
    assert fp8.rewrite(model).__name__ == "model"


def test_effects_keep_their_order():
    seen = []

    def model(x, w):
        y = x @ w
        jax.debug.callback(lambda y: seen.append(("product", float(y))), y[0, 0], ordered=True)
        jax.debug.callback(lambda: seen.append(("then", 0)), ordered=True)
        return y + 1

    result = jax.jit(fp8.rewrite(model))(X, W)
    jax.effects_barrier()
    assert seen == [("product", pytest.approx(float(result[0, 0]) - 1, abs=1e-5)), ("then", 0)]


def test_argument_and_result_trees():
    def model(params, x, mode, *, gain=1.0):
        assert isinstance(params["w"], jax.Array) and mode == "eval"
        return {"y": x @ params["w"] * gain, "w": params["w"], "mode": mode, "none": None}

    result = fp8.rewrite(model)({"w": W, "act": jnp.tanh}, X, "eval", gain=2.0)
    assert_allclose(result["y"], 2 * X @ f64(W), atol=1e-4)
    assert result["w"] is W
    assert (result["mode"], result["none"]) == ("eval", None)


@pytest.mark.parametrize("wrapper", ["jit", "scan"])
def test_our_functions_see_the_original_array(wrapper):
    inside = WRAPPERS[wrapper](lambda x, w: fp8.dot(x, w) + 1)
    assert calls(fp8.rewrite(inside), X, W, target="quantize") == 0
    assert_array_equal(fp8.rewrite(inside)(X, W), inside(X, W))
    packed = fp8.rewrite(lambda w: fp8.prepack(w, 0))(W)
    assert_array_equal(f64(packed), f64(W))


def test_looking_up_rows_widens_only_those():
    table = random_fp8(0, (500, 24), (1, None))
    lookup = fp8.rewrite(lambda table, i: jnp.sin(table[i]) @ X.T, strict=True)
    rows = np.array([3, 499, 7])
    assert_allclose(lookup(table, rows), np.sin(f64(table)[rows]) @ X.T, atol=1e-5)
    assert "500x24xf32" not in lowered(lookup, table, rows)


def test_second_call_traces_nothing():
    traces = []
    function = jax.jit(fp8.rewrite(lambda x, w: traces.append(1) or x @ w))
    function(X, W), function(X + 1, W)
    assert len(traces) == 1


def shifted(x, w):
    return x @ (w - 1)


@pytest.mark.parametrize("wrapper", ["jit", "scan", "cond"])
def test_strict_names_the_step_and_the_line(wrapper):
    line = shifted.__code__.co_firstlineno + 1
    with pytest.raises(fp8.RewriteError, match=rf"test_rewrite.py:{line}.*`sub`"):
        fp8.rewrite(WRAPPERS[wrapper](shifted), strict=True)(X, W)
    with pytest.raises(fp8.RewriteError, match="`sub`"):
        fp8.rewrite(lambda x, w: WRAPPERS[wrapper](layer)(x, w - 1), strict=True)(X, W)


def test_strict_sees_dots_that_it_cannot_reach():
    def solve(x, w):
        return lax.custom_linear_solve(lambda v: v @ w, x, lambda _, b: b)

    with pytest.raises(fp8.RewriteError, match="custom_linear_solve"):
        fp8.rewrite(solve, strict=True)(X, W)


def test_wide_dots_never_fail_strict():
    function = fp8.rewrite(lambda x, w: WRAPPERS["scan"](layer)(x, w) @ x.T, strict=True)
    assert calls(function, X, W) == 1


@pytest.mark.parametrize("head_first", [False, True])
def test_few_row_bf16_products_join_fp8_ones(head_first):
    head, x = normal(2, (3000, 24), BF16), X[:1].astype(BF16)

    def wide(x, head):
        return jnp.dot(x, head.T, preferred_element_type=F32)

    def model(x, w, head):
        return (wide(x, head), x @ w) if head_first else (x @ w, wide(x, head))[::-1]

    assert_product(fp8.rewrite(model, strict=True)(x, W, head)[0], "mk,nk->mn", x, head)
    assert [dot.fused for dot in fp8.explain(model)(x, W, head).dots] == [True, True]
    assert calls(fp8.rewrite(model), x, W, head) == 2
    assert calls(fp8.rewrite(model), jnp.tile(x, (64, 1)), W, head) == 1
    assert calls(fp8.rewrite(lambda x, w, head: (wide(x, head), w.max())), x, W, head) == 0


def reported_model(x, w):
    for i in range(3):
        with jax.named_scope(f"<b>layer{i}"):
            x = layer(x, w)
    return shifted(x, w) @ x.T


def test_report_entries():
    first, _, _, lost, wide = fp8.explain(reported_model)(X, W).dots
    assert (first.fused, first.reason, first.name) == (True, "", "<b>layer0")
    assert (first.shapes, first.formats) == (((4, 24), (24, 24)), ("f32", "e4m3fn"))
    assert first.scales == (None, "f32[1, 24] in blocks of (None, 1)")
    assert first.epilogue == ("mul", "add", "tanh")
    assert first.kernel.endswith("stream_kn")
    assert f"wrappers.py:{layer.__code__.co_firstlineno + 1}" in first.source
    assert not lost.fused and "apply it before quantizing" in lost.reason
    assert not wide.fused and "no weight" in wide.reason


def test_report_prints_within_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "72")
    report = fp8.explain(reported_model)(X, W)
    lines = str(report).splitlines()
    assert lines[2] == "3 of 5 dots fused"
    assert max(map(len, lines)) <= 72
    assert lines[5].startswith("3 ") and "<b>layer*" in str(report)
    assert "&lt;b&gt;layer*" in report._repr_html_() and "<b>" not in report._repr_html_()


def test_explain_executes_nothing():
    def model(x, w):
        jax.debug.callback(functools.partial(pytest.fail, "it ran"))
        return x @ w.astype(F32)

    shapes = (
        jax.ShapeDtypeStruct((1 << 20, 1 << 20), F32),
        jax.ShapeDtypeStruct((1 << 20, 8), E4M3FN),
    )
    assert fp8.explain(model)(*shapes).dots[0].fused


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lambda f: jax.jit(jax.grad(f))])
def test_refs(transform):
    def accumulate(x, w):
        total = jax.new_ref(jnp.zeros_like(x))

        def step(carry, _):
            total[...] += layer(x, w)
            return carry, None

        lax.scan(step, None, length=2)
        return total[...].sum()

    actual = run_on_kernels(transform(fp8.rewrite(accumulate, strict=True)), X, W)
    assert_allclose(actual, transform(accumulate)(X, W.dequantize()), rtol=1e-5, atol=1e-5)
    (dot,) = fp8.explain(accumulate)(X, W).dots
    assert dot.fused and not dot.epilogue and "jax.Ref" in dot.reason


def in_custom_vmap(f):
    wrapped = jax.custom_batching.custom_vmap(f)
    wrapped.def_vmap(lambda size, batched, *args: (f(*args), True))
    return wrapped


def scaled_dot(x, w):
    return lax.scaled_dot(x.astype(E4M3FN), w.astype(E4M3FN), preferred_element_type=F32)


@pytest.mark.parametrize("inner", [jnp.dot, scaled_dot, jax.jit(jax.checkpoint(jnp.dot))])
@pytest.mark.parametrize("before", [lambda w: w, jnp.sin], ids=["folds", "lost"])
def test_a_dot_that_cannot_be_entered_is_listed_and_fails_strict(inner, before):
    def function(x, w):
        return in_custom_vmap(inner)(x, before(w))

    (dot,) = fp8.explain(function)(X, W).dots
    assert not dot.fused and "inside `custom_vmap_call`" in dot.reason
    with pytest.raises(fp8.RewriteError, match="cannot enter"):
        fp8.rewrite(function, strict=True)(X, W)


def test_a_wide_dot_that_cannot_be_entered_is_only_listed():
    def function(x, w):
        return in_custom_vmap(jnp.dot)(x @ w, x.T)

    assert [dot.fused for dot in fp8.explain(function)(X, W).dots] == [True, False]
    assert calls(fp8.rewrite(function, strict=True), X, W) == 1


@pytest.mark.parametrize("step", [lambda v: jnp.roll(v, 1, 0), lambda v: jnp.where(v > 0, v, -v)])
def test_each_fold_is_tried_once(step, monkeypatch):
    tried = Counter()
    fold_step = lookback.fold_step
    monkeypatch.setattr(lookback, "fold_step", lambda s: tried.update([s.node]) or fold_step(s))

    def function(x, w):
        v = jnp.concatenate([w, x])
        for _ in range(12):
            v = step(v)
        return x @ v.T

    assert_allclose(fp8.rewrite(function)(X, W), function(X, W.dequantize()), atol=1e-4)
    assert len(tried) >= 12 and set(tried.values()) == {1}


def live_bytes():
    return sum(each.nbytes for each in jax.live_arrays())


def thirty(step):
    def function(x, w, probe):
        y, kept = x @ w, []
        for _ in range(30):
            y = step(jnp.sin(y), kept)
        return probe(y), kept

    return function


@pytest.mark.parametrize(
    "step",
    [
        lambda y, kept: y,
        lambda y, kept: (y * 2).T.T * 3,
        lambda y, kept: kept.append(y[0]) or y,
        lambda y, kept: y * jnp.cos(y),
    ],
)
def test_without_jit_arrays_are_freed_after_their_last_use(step):
    x, peaks = jnp.asarray(normal(0, (4096, 24))), []
    probe = Primitive("probe")
    probe.def_abstract_eval(lambda aval: aval)
    probe.def_impl(lambda y: peaks.append(live_bytes()) or y)
    function = thirty(lambda y, kept: probe.bind(step(y, kept)))

    gc.collect()
    gc.disable()
    try:
        wide = W.dequantize()
        before = live_bytes()
        function(x, wide, probe.bind)
        original, peaks[:] = max(peaks), []
        fp8.rewrite(function)(x, W, probe.bind)
        assert max(peaks) <= original and live_bytes() - before < x.nbytes
    finally:
        gc.enable()
