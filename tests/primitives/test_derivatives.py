import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from jax_fp8._src.core.formats import E5M2
from jax_fp8._src.core.recipes import NAMED
from tests.support import (
    BF16,
    E4M3FN,
    F32,
    assert_product,
    calls,
    compiled,
    dq,
    f64,
    large_ops,
    normal,
    random_fp8,
    run_on_kernels,
)
from tests.support.recipes import ALL_FP8, by_spec
from tests.support.wrappers import WRAPPERS, layer


def exact(seed, *shape):
    """Values that every recipe quantizes without loss, along any axis."""
    return jnp.asarray(np.random.default_rng(seed).choice([-2, -1, 1, 2], shape), F32)


def assert_trees_close(actual, expected, atol=1e-4):
    jax.tree.map(
        lambda a, b: assert_allclose(f64(a), f64(b), rtol=1e-5, atol=atol), actual, expected
    )


PRODUCTS = {
    "dot": (lambda m, a, b: m.dot(a, b), (5, 6), (6, 7)),
    "vector": (lambda m, a, b: m.dot(a, b), (6,), (6, 7)),
    "matmul": (lambda m, a, b: m.matmul(a, b), (2, 1, 5, 6), (3, 6, 7)),
    "einsum": (lambda m, a, b: m.einsum("bthd,edhb->etb", a, b), (2, 5, 3, 4), (7, 4, 3, 2)),
    "dot_general": (
        lambda m, a, b: (lax if m is jnp else m).dot_general(a, b, (((0, 2), (2, 1)), ((), ()))),
        (4, 5, 3),
        (7, 3, 4),
    ),
    "ragged_dot": (
        lambda m, a, b: (lax if m is jnp else m).ragged_dot(a, b, jnp.array([2, 0, 3])),
        (6, 4),
        (3, 4, 5),
    ),
}
TRANSFORMS = {
    "vjp": lambda f, a, b: jax.vjp(f, a, b)[1](exact(2, *f(a, b).shape)),
    "jvp": lambda f, a, b: jax.jvp(f, (a, b), (normal(3, a.shape), normal(4, b.shape))),
    "jacfwd": lambda f, a, b: jax.jacfwd(f)(a, b),
    "jacrev": lambda f, a, b: jax.jacrev(f, 1)(a, b),
    "second order": lambda f, a, b: jax.grad(lambda b: jax.grad(lambda a: f(a, b).sum())(a).sum())(
        b
    ),
    "vmap lhs": lambda f, a, b: jax.vmap(jax.grad(lambda a, b: f(a, b).sum(), (0, 1)), (0, None))(
        jnp.stack([a, -a]), b
    ),
    "vmap rhs": lambda f, a, b: jax.grad(lambda a, b: jax.vmap(f, (None, -1))(a, b).sum(), (0, 1))(
        a, jnp.stack([b, b], -1)
    ),
    "scan": lambda f, a, b: jax.grad(lambda a, b: lax.map(lambda a: f(a, b), a).sum(), (0, 1))(
        jnp.stack([a, a]), b
    ),
    "remat": lambda f, a, b: jax.grad(lambda a, b: jax.checkpoint(f)(a, b).sum(), (0, 1))(a, b),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_agrees_with_jax_on_exact_inputs(product, transform):
    function, *shapes = PRODUCTS[product]
    if product == "ragged_dot" and transform.startswith(("jac", "vmap")):
        pytest.skip("JAX cannot batch these, so there is nothing to compare with")
    a, b = exact(0, *shapes[0]), exact(1, *shapes[1])
    results = [
        jax.jit(lambda a, b, m=m: TRANSFORMS[transform](lambda a, b: function(m, a, b), a, b))(a, b)
        for m in (fp8, jnp)
    ]
    assert_trees_close(*results)


@pytest.mark.parametrize("name", ALL_FP8)
@pytest.mark.parametrize("through", ["dot", "autocast"])
@pytest.mark.parametrize("size", [1, 1e-25])
def test_each_product_quantizes_along_its_own_contraction(name, through, size):
    recipe = NAMED[name]
    x, w, g = normal(0, (140, 160)), normal(1, (160, 130)), normal(2, (140, 130)) * np.float32(size)
    product = (
        fp8.autocast(jnp.dot, name, where=lambda _: True)
        if through == "autocast"
        else lambda x, w: fp8.dot(x, w, recipe=name)
    )

    def step(x, w, g):
        y, pull_back = jax.vjp(product, x, w)
        return y, *pull_back(g)

    y, dx, dw = jax.jit(step)(x, w, g)
    assert_product(y, "mk,nk->mn", by_spec(x, recipe.activation), by_spec(w.T, recipe.weight))
    assert_product(dx, "mn,kn->mk", by_spec(g, recipe.gradient), by_spec(w, recipe.weight))
    assert_product(dw, "km,nm->kn", by_spec(x.T, recipe.activation), by_spec(g.T, recipe.gradient))
    assert np.linalg.norm(f64(dx) - f64(g) @ f64(w).T) < 0.1 * np.linalg.norm(f64(dx))
    assert calls(step, x, w, g) == 3
    assert " dot(" not in jax.jit(step).lower(x, w, g).compile().as_text()


def test_einsum_keeps_the_weight_the_weight():
    x, w = normal(0, (130, 140)), normal(1, (140, 150))
    expected = fp8.dot(x, w, recipe="blockwise")
    assert_trees_close(fp8.einsum("mk,kn->mn", x, w, recipe="blockwise"), expected)
    assert_trees_close(fp8.einsum("mk,kn->nm", x, w, recipe="blockwise"), expected.T)


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
def test_vmap_gives_each_example_its_own_scales(recipe):
    xs, w = normal(0, (3, 4, 8)) * np.array([1, 1e-6, 1e6], F32)[:, None, None], normal(1, (8, 5))
    mapped = jax.vmap(lambda x: fp8.dot(x, w, recipe=recipe))(xs)
    assert_allclose(mapped, [fp8.dot(x, w, recipe=recipe) for x in xs], rtol=1e-4)


def test_dots_saveable_saves_our_result():
    def loss(policy):
        block = jax.checkpoint(lambda x, w: jnp.sin(fp8.dot(x, w)).sum(), policy=policy)
        return jax.value_and_grad(block, (0, 1))

    x, policies = normal(0, (16, 16)), jax.checkpoint_policies
    for policy, products in (policies.dots_saveable, 3), (policies.nothing_saveable, 4):
        assert str(jax.make_jaxpr(loss(policy))(x, x)).count("fp8_dot[") == products


def lora(adapter, base, x):
    for a, b in adapter:
        x = jnp.tanh(x @ base * 0.1 + x @ a @ b)
    return x.sum()


def scanned_lora(adapter, base, x):
    def step(x, weights):
        w, a, b = weights
        return jax.nn.relu(x @ w.astype(x.dtype) * 0.1 + x @ a @ b), None

    return lax.scan(step, x, (base, *map(jnp.stack, zip(*adapter, strict=True))))[0].sum()


GRADIENTS = {
    "grad of rewrite": lambda f: jax.grad(fp8.rewrite(f)),
    "rewrite of grad": lambda f: fp8.rewrite(jax.grad(f)),
}


@pytest.mark.parametrize("order", [*GRADIENTS, "operator"])
@pytest.mark.parametrize("model", [lora, scanned_lora])
def test_lora_does_not_widen_the_base(order, model):
    if (order, model) == ("operator", scanned_lora):
        pytest.skip("the model casts its weight, which needs rewrite")
    adapter = [(normal(i, (64, 2)) / 8, normal(i + 5, (2, 64)) / 8) for i in range(2)]
    base, x = random_fp8(0, (64, 64) if model is lora else (2, 64, 64), None), normal(9, (3, 64))
    gradient = jax.grad(model) if order == "operator" else GRADIENTS[order](model)
    assert_trees_close(
        jax.jit(gradient)(adapter, base, x), jax.grad(model)(adapter, base.dequantize(), x)
    )
    assert not large_ops(gradient, adapter, base, x, size=64 * 64)
    assert calls(gradient, adapter, base, x, target="quantize") == 0


@pytest.mark.parametrize("order", GRADIENTS)
@pytest.mark.parametrize("wrapper", [name for name in WRAPPERS if name != "while"])
def test_custom_rules_are_kept(order, wrapper):
    def loss(x, w):
        return jax.nn.relu(WRAPPERS[wrapper](layer)(layer(x, w), w)).sum()

    x, w = normal(0, (4, 24)), random_fp8(1, (24, 24), (None, 1))
    gradient = GRADIENTS[order](loss)
    assert_trees_close(gradient(x, w), jax.grad(loss)(x, w.dequantize()))
    if " dot(" in compiled(gradient, x, w):
        # On jax 0.10 the weight leaves a branch as a wide residual, and the report must say so.
        assert (wrapper, order) == ("cond", "rewrite of grad")
        assert any("`cond`" in dot.reason for dot in fp8.explain(jax.grad(loss))(x, w).dots)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["jit", "custom_jvp", "custom_vjp", "scan"])
def test_higher_transformations_of_rewrite(wrapper):
    def loss(x, w):
        return (WRAPPERS[wrapper](layer)(layer(x, w), w) ** 2).sum()

    x, w = normal(0, (2, 24)), random_fp8(1, (24, 24), (None, 1))
    for transform in (
        lambda f, w: jax.grad(lambda x: jax.grad(f)(x, w).sum())(x),
        lambda f, w: jax.grad(lambda xs: jax.vmap(f, (0, None))(xs, w).sum())(jnp.stack([x, -x])),
        lambda f, w: jax.vmap(jax.grad(f), (0, None))(jnp.stack([x, -x]), w),
        lambda f, w: jax.grad(jax.checkpoint(f))(x, w),
        *([] if wrapper == "custom_vjp" else [lambda f, w: jax.hessian(f)(x, w)]),
    ):
        assert_trees_close(
            jax.jit(lambda w, t=transform: t(fp8.rewrite(loss), w))(w),
            transform(loss, w.dequantize()),
        )


def test_learned_scales_and_closed_over_tracers():
    codes, x = normal(0, (8, 8), E4M3FN), normal(1, (3, 8))

    def loss(transform, scale, x):
        return transform(lambda x: jnp.sin(x @ dq(codes, scale)).sum())(x)

    scale = normal(2, (8,))
    for derivative in (jax.grad, jax.hessian):
        results = [
            derivative(lambda s, x, t=t: loss(t, s, x), (0, 1))(scale, x)
            for t in (fp8.rewrite, lambda f: f)
        ]
        assert_trees_close(*results)


def test_quantize_is_straight_through():
    x, w = normal(0, (4, 8)), normal(1, (8, 5))

    def loss(x, w):
        return fp8.dot(fp8.quantize(x), fp8.quantize(w.T, block=(1, None)).T).sum()

    dx, dw = jax.grad(loss, (0, 1))(x, w)
    assert_trees_close(dx, np.ones((4, 5)) @ f64(fp8.quantize(w.T, block=(1, None))))
    assert_trees_close(dw, f64(fp8.quantize(x)).T @ np.ones((4, 5)))
    assert calls(loss, x, w) == 1
    assert_array_equal(jax.grad(lambda x: fp8.sum(fp8.quantize(x)))(x), np.ones_like(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda w: fp8.dot(np.ones((2, 4), F32), w).sum(),
        jax.jit(lambda w: w.dequantize().sum()),
        fp8.rewrite(lambda w: (w @ w).sum()),
        fp8.autocast(lambda w: (w @ w).sum()),
        fp8.sum,
    ],
)
def test_fp8_arrays_are_frozen(function):
    with pytest.raises(TypeError, match="but got uint8"):
        jax.grad(function)(random_fp8(0, (4, 4)))
    with pytest.raises(TypeError, match="frozen.*master weights"):
        jax.grad(function, allow_int=True)(random_fp8(0, (4, 4)))


def test_bare_fp8_data_and_lost_sources_are_frozen():
    with pytest.raises(TypeError, match="frozen"):
        jax.grad(lambda w: fp8.dot(w, w).sum())(jnp.ones((2, 2), E4M3FN))
    with pytest.raises(TypeError, match="frozen"):
        jax.grad(lambda x: jax.jit(fp8.quantize)(x).dequantize().sum())(jnp.ones(2))


def square(size, dtype=BF16):
    return jax.ShapeDtypeStruct((size, size), dtype)


def test_autocast_default_choice():
    assert calls(fp8.autocast(jnp.dot), square(512), square(512)) == 1
    small = square(64), square(64)
    assert calls(fp8.autocast(jnp.matmul), *small) == 0
    assert "under 67,108,864" in fp8.explain(jnp.matmul, "rowwise")(*small).dots[0].reason


def test_autocast_where():
    seen = []

    def model(x, w):
        with jax.named_scope("first"):
            x = x @ w
        return x @ w

    chosen = fp8.autocast(model, where=lambda dot: seen.append(dot) or "first" in dot.name)
    assert calls(chosen, square(8), square(8)) == 1
    assert seen[0].shapes == ((8, 8), (8, 8)) and "test_derivatives.py" in seen[0].source
    assert (
        calls(jax.grad(lambda x, w: (chosen(x, w) ** 2).sum(), (0, 1)), square(8), square(8)) == 3
    )


def test_autocast_quantizes_the_wide_side_of_a_weight_only_dot():
    x, w = normal(0, (4, 8)), random_fp8(1, (8, 8))
    for function in jnp.dot, fp8.dot:
        result = fp8.autocast(function, where=lambda _: True)(x, w)
        assert_product(result, "mk,kn->mn", fp8.quantize(x, block=(1, None)), w)


def test_autocast_finds_a_weight_on_the_left():
    def model(w, xs):
        return jax.vmap(lambda x: w @ jnp.tanh(w @ jnp.tanh(x)))(xs)

    report = fp8.explain(model, "blockwise")(square(512), square(512))
    assert report.dots[1].scales == (
        "f32[4, 4] in blocks of (128, 128)",
        "f32[4, 512] in blocks of (128, 1)",
    )


def test_autocast_around_a_finished_gradient():
    gradient = jax.grad(
        lambda x, w: jax.checkpoint(lambda x, w: jnp.sin(x @ w))(x, w).sum(), (0, 1)
    )
    report = fp8.explain(gradient, "tensorwise")(square(512), square(512))
    assert [dot.formats for dot in report.dots] == [("e4m3fn",) * 2, ("e5m2",) * 2, ("e5m2",) * 2]


@pytest.mark.parametrize("wrapper", ["scan", "remat", "cond", "vmap"])
def test_autocast_through_control_flow(wrapper):
    x, w = normal(0, (4, 24)), normal(1, (24, 24))
    by_hand = WRAPPERS[wrapper](lambda x, w: jnp.tanh(fp8.dot(x, w, recipe="rowwise") * 0.125 + 1))
    cast = fp8.autocast(WRAPPERS[wrapper](layer), where=lambda _: True)
    assert_trees_close(
        *(jax.grad(lambda x, w, f=f: f(x, w).sum(), (0, 1))(x, w) for f in (cast, by_hand))
    )


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_autocast_reaches_the_dots_of_a_custom_rule(mode):
    if mode == "jvp":
        product = jax.custom_jvp(lambda x, w: x @ w)
        product.defjvp(lambda p, t: (product(*p), 2 * (t[0] @ p[1] + p[0] @ t[1])))
    else:
        product = jax.custom_vjp(lambda x, w: x @ w)
        product.defvjp(
            lambda x, w: (x @ w, (x, w)), lambda r, g: (2 * (g @ r[1].T), 2 * (r[0].T @ g))
        )

    def step(product):
        return jax.value_and_grad(lambda x, w: jnp.sin(product(x, w)).sum(), (0, 1))

    x, w = normal(0, (4, 24)), normal(1, (24, 24))
    cast = step(fp8.autocast(product, where=lambda _: True))
    value, gradients = step(lambda x, w: fp8.dot(x, w, recipe="rowwise"))(x, w)
    assert_trees_close(cast(x, w), (value, tuple(2 * each for each in gradients)))
    assert " dot(" not in compiled(cast, x, w)
    assert_trees_close(step(fp8.autocast(product))(x, w), step(product)(x, w))


def test_recipes_are_checked():
    with pytest.raises(ValueError, match="tensorwise, rowwise, blockwise, mxfp8"):
        fp8.autocast(jnp.dot, "rowise")
    with pytest.raises(TypeError, match="weight must be a Spec"):
        fp8.Recipe(fp8.Spec(), E5M2, fp8.Spec())
    with pytest.raises(ValueError, match="kept, contracted"):
        fp8.Spec(block=(1, 2, 3))


X, W = normal(0, (4, 24)), random_fp8(1, (24, 24), (None, 1))


def both_jvps(function):
    return [
        jax.jvp(lambda x, f=f, w=w: f(x, w), (X,), (X,))
        for f, w in ((fp8.rewrite(function, strict=True), W), (function, W.dequantize()))
    ]


@pytest.mark.parametrize("wrapper", ["while", "scan", "remat", "cond"])
def test_jvp_runs_each_effect_as_often(wrapper):
    fired = []

    def noisy(x, w):
        jax.debug.callback(lambda: fired.append(1))
        return layer(x, w)

    counts = []
    for f, w in (fp8.rewrite(WRAPPERS[wrapper](noisy)), W), (WRAPPERS[wrapper](noisy), f64(W)):
        jax.block_until_ready(jax.jvp(lambda x, f=f, w=w: f(x, w), (X,), (X,)))
        jax.effects_barrier()
        counts.append(len(fired) - sum(counts))
    assert counts[0] == counts[1] > 0


def test_a_rule_with_a_constant_tangent():
    constant = jax.custom_jvp(jnp.sin)
    constant.defjvp(lambda primals, _: (jnp.sin(*primals), jnp.full((4, 24), 7.0)))
    ours, theirs = both_jvps(lambda x, w: constant(x @ w))
    assert_trees_close(ours, theirs)
    assert (ours[1] == 7).all()


def test_jvp_through_custom_vmap():
    squash = jax.custom_batching.custom_vmap(jnp.tanh)
    squash.def_vmap(lambda size, batched, x: (jnp.tanh(x), True))
    assert_trees_close(*both_jvps(lambda x, w: squash(x @ w / 8)))


def test_jvp_beside_a_custom_vjp():
    assert_trees_close(*both_jvps(lambda x, w: layer(x, w) + WRAPPERS["custom_vjp"](layer)(X, w)))
    with pytest.raises(TypeError, match="forward-mode"):
        both_jvps(WRAPPERS["custom_vjp"](layer))


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (1, 0)])
def test_gradient_of_a_mapped_custom_vjp(axes):
    def function(x, bias, w):
        y = WRAPPERS["custom_vjp"](layer)(x + bias, w)
        return (y**2).sum(), y.argmax()

    x = X if axes[0] is None else np.stack([X, -X, 2 * X], axes[0])
    bias = X[0] if axes[1] is None else X[:3]

    def gradient(f, w):
        return jax.grad(lambda *args: jax.vmap(f, (*axes, None))(*args, w)[0].sum(), (0, 1))(
            x, bias
        )

    assert_trees_close(gradient(fp8.rewrite(function), W), gradient(function, W.dequantize()))


@pytest.mark.slow
def test_gradient_of_odeint():
    def solve(x, w):
        return odeint(lambda y, t: layer(y, w), x, jnp.array([0.0, 1.0]))[-1].sum()

    gradient = run_on_kernels(jax.grad(fp8.rewrite(solve, strict=True)), X, W)
    assert_trees_close(gradient, jax.grad(solve)(X, W.dequantize()))


def test_a_jitted_quantize_names_the_spelling_that_works():
    def loss(x, quantize):
        return quantize(x).dequantize().sum()

    with pytest.raises(TypeError, match="in the same jitted function that uses its result"):
        jax.grad(loss)(X, jax.jit(fp8.quantize))
    assert (jax.grad(jax.jit(loss, static_argnums=1))(X, fp8.quantize) == 1).all()


@pytest.mark.parametrize("recipe", NAMED)
def test_autocast_keeps_a_wide_operands_own_scale(recipe):
    def product(x, w):
        scales = {"lhs_scale": jnp.full((512, 16), 4, BF16), "rhs_scale": jnp.ones((16, 512), BF16)}
        return lax.scaled_dot(x, w, **scales, preferred_element_type=F32)

    x, w = jnp.ones((512, 512), BF16), jnp.ones((512, 512), E4M3FN)
    assert_allclose(run_on_kernels(fp8.autocast(product, recipe), x, w), 2048, rtol=1e-6)


def test_an_output_that_is_not_differentiated_stays_out_of_the_gradient():
    def loss(x, w):
        y = WRAPPERS["custom_vjp"](layer)(x, w)
        halved = lax.while_loop(lambda total: total > 1, lambda total: total / 2, y.sum())
        return y.sum(), (jnp.linalg.norm(y * 0), halved)

    ours = jax.grad(fp8.rewrite(loss), has_aux=True)(X, W)
    assert_trees_close(ours, jax.grad(loss, has_aux=True)(X, W.dequantize()))
