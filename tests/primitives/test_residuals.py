"""What the forward pass saves, and the products that a recipe keeps wide."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from jax_fp8 import ffi
from jax_fp8._src.core.recipes import NAMED, PRODUCTS
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F32,
    assert_product,
    bits,
    calls,
    compiled,
    f64,
    launches,
    normal,
    run_on_kernels,
)
from tests.support.recipes import ALL_FP8, by_spec
from tests.support.residuals import saved

TOKENS, WIDTH = 384, 128


def cast(function, recipe="rowwise"):
    return fp8.autocast(function, recipe, where=lambda _: True)


def unrolled(weights, x, dot=jnp.dot):
    for w in weights:
        x = dot(x, w.astype(x.dtype))
    return x


def scanned(weights, x, dot=jnp.dot):
    return lax.scan(lambda x, w: (dot(x, w.astype(x.dtype)), None), x, weights.astype(x.dtype))[0]


def branched(weights, x, dot=jnp.dot):
    return lax.cond(x[0, 0] < 9, lambda: unrolled(weights, x, dot), lambda: x)


def mapped(weights, x, dot=jnp.dot):
    return jax.vmap(lambda row: unrolled(weights, row, dot))(x)


WEIGHTS, X = normal(0, (3, WIDTH, WIDTH)) / np.float32(11), normal(1, (TOKENS, WIDTH), BF16)


@pytest.mark.parametrize("through", ["autocast", "dot"])
@pytest.mark.parametrize("chain", [unrolled, scanned, branched, mapped])
@pytest.mark.parametrize("recipe", ALL_FP8)
def test_a_chain_saves_little_over_half_of_bf16s_bytes(recipe, chain, through):
    ours = cast(chain, recipe)
    if through == "dot":
        ours = functools.partial(chain, dot=functools.partial(fp8.dot, recipe=recipe))
    assert 0.5 < sum(saved(ours, WEIGHTS, X)) / sum(saved(chain, WEIGHTS, X)) < 0.53


@pytest.mark.parametrize("chain", [scanned, branched])
@pytest.mark.parametrize("recipe", NAMED)
def test_residuals_cross_loops_branches_and_jit(recipe, chain):
    expected = jax.jit(lambda *args: jax.vjp(cast(unrolled, recipe), *args)[1](X))(WEIGHTS, X)
    eagerly = jax.vjp(cast(chain, recipe), WEIGHTS, X)[1]
    from_jit = jax.jit(lambda *args: jax.vjp(cast(chain, recipe), *args)[1])(WEIGHTS, X)
    as_argument = jax.jit(lambda pull_back: pull_back(X))(from_jit)
    for gradients in eagerly(X), jax.jit(lambda g: eagerly(g))(X), as_argument:
        for actual, each in zip(gradients, expected, strict=True):
            assert_allclose(f64(actual), f64(each), rtol=2**-7, atol=1e-4)


def test_a_scan_stacks_its_residuals_without_widening_them():
    gradient = jax.grad(lambda w, x: cast(scanned, "mxfp8")(w, x).astype(F32).sum())
    text = compiled(gradient, WEIGHTS, X)
    assert f"u8[3,{WIDTH},{TOKENS},1]" in text
    assert f"16[3,{WIDTH},{TOKENS}" not in text and f"16[3,{WIDTH},{TOKENS // 32}]" not in text


@pytest.mark.parametrize("recipe", NAMED)
def test_nothing_is_saved_for_a_frozen_weights_gradient(recipe):
    w = jnp.asarray(WEIGHTS[0], BF16)
    for base in w, fp8.quantize(w):
        pull_back = jax.vjp(lambda x, base=base: fp8.dot(x, base, recipe=recipe), X)[1]
        kept = [x for x in jax.tree.leaves(pull_back) if x.size > 1]
        assert [x.dtype for x in kept] == [jax.tree.leaves(base)[0].dtype]
        assert kept[0].shape == w.shape


def test_products_of_one_activation_share_its_residual():
    def projections(weights, x):
        return lax.map(lambda x: [x @ w for w in weights], x[None])

    sizes = saved(cast(projections), list(WEIGHTS.astype(BF16)), X)
    assert sizes.count(X.size) == 1 and max(sizes) == X.size


@pytest.mark.parametrize("shape", [(TOKENS, WIDTH), (3, 128, WIDTH)], ids=str)
@pytest.mark.parametrize("recipe", ALL_FP8)
def test_one_call_quantizes_an_activation_for_both_products(recipe, shape):
    def forward(w):
        return jax.vjp(lambda w: fp8.dot(X.reshape(shape), w, recipe=recipe), w)

    assert calls(forward, WEIGHTS[0], target="quantize") == 2  # The other is the weight's.


def test_remat_quantizes_each_time_only_for_the_product_that_needs_it():
    def loss(w, x):
        return jnp.sin(jax.checkpoint(fp8.dot)(x, w)).sum()

    text = compiled(jax.grad(loss), WEIGHTS[0], X)
    assert text.count('"jax_fp8_quantize"') == 4 and "second_block" not in text


@pytest.mark.parametrize("size", [1e-12, 1, 1e9])
@pytest.mark.parametrize("recipe", NAMED)
def test_second_derivatives_pass_through_residuals_unrounded(recipe, size):
    """A cotangent that was held in FP8 would vanish or overflow."""
    x, w = normal(0, (64, 32)), normal(1, (32, 48))

    def penalty(dot, x):
        gradient = jax.jit(jax.grad(lambda w, x: jnp.square(dot(x, w)).sum()))
        return size * jnp.square(gradient(w, x) / 1e4).sum()

    for derivative in jax.grad, lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x,))[1]:
        ours, stock = (
            f64(jax.jit(derivative(functools.partial(penalty, dot)))(x))
            for dot in (functools.partial(fp8.dot, recipe=recipe), jnp.dot)
        )
        assert np.linalg.norm(ours - stock) < 0.12 * np.linalg.norm(stock)


def test_forward_mode_keeps_each_rows_own_scale():
    x = normal(0, (8, 32)) * np.float32(10.0 ** np.arange(-12, 12, 3))[:, None]
    w, tangent = normal(1, (32, 16)), normal(2, (32, 16))
    _, derivative = jax.jvp(functools.partial(fp8.dot, x), (w,), (tangent,))
    assert_product(derivative, "mk,kn->mn", fp8.quantize(x, block=(1, None)), tangent)


BLOCK_PAIRS = [
    ((1, None), (1, None)),
    ((1, 128), (1, 128)),
    ((1, 32), (1, 32)),
    ((1, 32), (None, None)),
    ((16, 48), (3, 7)),
    ((None, None), (1, 300)),
]


@pytest.mark.parametrize("shape", [(300, 200), (2, 70, 2100), (1, 5), (0, 4)], ids=str)
@pytest.mark.parametrize(("first", "second"), BLOCK_PAIRS, ids=str)
@pytest.mark.parametrize(("wide", "scale_dtype"), [(BF16, F32), (F32, E8M0)], ids=str)
def test_two_quantizations_in_a_call_have_the_bits_of_two_calls(
    level, wide, scale_dtype, first, second, shape
):
    x = normal(0, shape, wide)
    x.flat[3:4] = np.nan
    first, second = ((*(1,) * (x.ndim - 2), *block) for block in (first, second))
    expected = jax.tree.leaves(
        [
            fp8.quantize(each, block=block, scale_dtype=scale_dtype)
            for each, block in ((x, first), (np.swapaxes(x, -1, -2), second))
        ]
    )
    both = jax.ffi.ffi_call(ffi.QUANTIZE, list(map(jax.typeof, expected)))
    blocks = {"block": ffi.int_array(first), "second_block": ffi.int_array(second)}
    with launches() as seen:
        results = jax.block_until_ready(both(x, version=1, formats="e4m3fn e4m3fn", **blocks))
    assert sum(seen.values()) >= (x.size > 0)
    for actual, each in zip(results, expected, strict=True):
        assert_array_equal(bits(actual), bits(each))


SUBSETS = [names for count in range(4) for names in itertools.combinations(PRODUCTS, count)]


@pytest.mark.parametrize("through", ["dot", "autocast", "weight on the left"])
@pytest.mark.parametrize("wide", SUBSETS, ids=str)
def test_a_recipe_keeps_any_product_wide(wide, through):
    rows = fp8.Spec(block=(1, None))
    recipe = fp8.Recipe(rows, rows, rows, wide=wide)
    product = {
        "dot": functools.partial(fp8.dot, recipe=recipe),
        "autocast": cast(jnp.dot, recipe),
        "weight on the left": cast(
            jax.vmap(lambda x, w: w.T @ jnp.minimum(x, 99), (0, None)), recipe
        ),
    }[through]
    x, w, g = normal(0, (40, 60)), normal(1, (60, 30)), normal(2, (40, 30))

    def step(x, w, g):
        y, pull_back = jax.vjp(product, x, w)
        return y, *pull_back(g)

    factors = (x, w.T), (g, w), (x.T, g.T)
    for name, result, operands in zip(PRODUCTS, jax.jit(step)(x, w, g), factors, strict=True):
        operands = operands if name in wide else [by_spec(each, rows) for each in operands]
        assert_product(result, "mk,nk->mn", *operands)
    assert calls(step, x, w, g) == 3 - len(wide)
    assert calls(product, x, w) == ("forward" not in wide)


def test_a_wide_weight_gradient_saves_the_wide_activation():
    assert NAMED["rowwise_wide_wgrad"].wide == ("weight_gradient",)
    assert saved(cast(unrolled, "rowwise_wide_wgrad"), WEIGHTS, X).count(X.nbytes) == 3


def test_explain_says_that_the_recipe_keeps_a_product_wide():
    recipe = fp8.Recipe(fp8.Spec(), fp8.Spec(), fp8.Spec(), wide="forward")
    (dot,) = fp8.explain(jnp.dot, recipe, where=lambda _: True)(X, WEIGHTS[0]).dots
    assert not dot.fused and "recipe keeps this product wide" in dot.reason


def test_around_a_finished_gradient_a_wide_product_stays_wide():
    gradient = jax.grad(lambda w, x: jnp.sin(x @ w).sum())
    x = normal(1, (TOKENS, WIDTH))
    report = fp8.explain(gradient, "rowwise_wide_wgrad", where=lambda _: True)(WEIGHTS[0], x)
    assert [dot.fused for dot in report.dots] == [True, False]


@pytest.mark.parametrize("wide", [["wgrad"], "backward", 3])
def test_an_unknown_product_is_refused(wide):
    with pytest.raises(ValueError, match="forward.*input_gradient.*weight_gradient"):
        fp8.Recipe(fp8.Spec(), fp8.Spec(), fp8.Spec(), wide=wide)


@pytest.mark.parametrize("recipe", NAMED)
def test_rewrite_reads_the_residuals_of_a_finished_gradient(recipe):
    gradient = jax.grad(lambda w, x: jnp.sin(fp8.dot(x, w, recipe=recipe)).sum(), (0, 1))
    x = normal(1, (TOKENS, WIDTH))
    actual = run_on_kernels(jax.jit(fp8.rewrite(gradient, strict=True)), WEIGHTS[0], x)
    for a, b in zip(actual, gradient(WEIGHTS[0], x), strict=True):
        assert np.linalg.norm(a - b) < 1e-3 * np.linalg.norm(b)
    formats = fp8.explain(gradient)(WEIGHTS[0], x).dots[0].formats
    assert formats == (E4M3FN.name.removeprefix("float8_"),) * 2


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_sharded_residuals_leave_a_program_and_enter_the_next(recipe, kind):
    layer = cast(lambda x, w: x @ w, recipe)

    def gradient(vjp, *args):
        y, pull_back = vjp(*args)
        return pull_back(y)[1]

    args = X.astype(F32), WEIGHTS[0]
    expected = gradient(functools.partial(jax.vjp, layer), *args)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        args = jax.device_put(args, (jax.P("data"), jax.P()))
        eager, inner = (functools.partial(jax.vjp, each) for each in (layer, jax.jit(layer)))
        for vjp in eager, inner, jax.jit(eager):
            assert_allclose(gradient(vjp, *args), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("setting", [jax.debug_nans, jax.debug_infs])
def test_residuals_under_a_check_for_invalid_values(setting):
    gradient = jax.grad(lambda w, x: fp8.dot(x, w).sum())
    expected = gradient(WEIGHTS[0], X)
    with setting(True):
        assert_array_equal(gradient(WEIGHTS[0], X), expected)


def test_a_nan_is_caught_where_its_residual_is_made():
    x = jnp.asarray(X).at[3, 5].set(np.nan)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        jax.vjp(lambda w: fp8.dot(x, w), WEIGHTS[0])
