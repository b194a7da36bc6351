"""A gradient is right or an error, and a frozen FP8 base stays one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from tests.support import E4M3FN, bits, calls, f64, normal, run_on_kernels

X, W = normal(0, (4, 16)), normal(1, (2, 16, 16)) / 4


def everywhere(function, recipe="rowwise"):
    return fp8.autocast(function, recipe, where=lambda _: True)


def apply(q, x):
    return jnp.tanh(x @ q[0])


CROSSINGS = {
    "scan": lambda q, x: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, q)[0],
    "jit": jax.jit(apply),
    "checkpoint_name": lambda q, x: apply(checkpoint_name(q, "w"), x),
    "remat": jax.checkpoint(apply),
    "cond": lambda q, x: lax.cond(x[0, 0] < 99, apply, apply, q, x),
    "vmap": lambda q, x: jax.vmap(lambda w: x @ w)(q),
    "a carry": lambda q, x: lax.fori_loop(0, 2, lambda _, c: (c[0], apply(*c)), (q, x))[1],
    "a barrier": lambda q, x: apply(lax.optimization_barrier(q), x),
    "tree.map": lambda q, x: apply(jax.tree.map(jnp.copy, q), x),
    "closed over by jit": lambda q, x: jax.jit(lambda x: apply(q, x))(x),
    "closed over by scan": lambda q, x: lax.scan(lambda x, _: (apply(q, x), None), x, length=2)[0],
    "nothing": apply,
}


def outcome(function):
    try:
        return jax.grad(function)(W, X)
    except TypeError as error:
        assert "frozen" in str(error)
        return None


@pytest.mark.parametrize(
    "transform", [fp8.rewrite, fp8.autocast, lambda f: jax.jit(fp8.autocast(f))]
)
@pytest.mark.parametrize("crossing", CROSSINGS)
def test_a_weight_that_is_quantized_inside_never_gets_zeros(crossing, transform):
    def loss(w, x):
        return 1e-3 * CROSSINGS[crossing](fp8.quantize(w, block=(1, None, 1)), x).sum()

    expected, actual = outcome(loss), outcome(transform(loss))
    assert (expected is None) == (not crossing.startswith(("closed", "nothing")))
    if expected is None:
        assert actual is None
    else:
        assert np.abs(expected).max() > 1e-3
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-8)


def cross_entropy(h, w, labels):
    return optax.softmax_cross_entropy_with_integer_labels(h @ w, labels).mean()


@jax.custom_vjp
def recomputing(h, w, labels):
    return cross_entropy(h, w, labels)


def backward(saved, g):
    h, w, labels = saved
    d = (jax.nn.softmax(h @ w) - jax.nn.one_hot(labels, w.shape[1])) * (g / len(h))
    return d @ w.T, h.T @ d, None


recomputing.defvjp(lambda *args: (cross_entropy(*args), args), backward)


def test_logits_that_a_rule_computes_again_are_a_forward_product():
    args = normal(0, (512, 256)), normal(1, (256, 1024)) / 4, np.arange(512)

    def gradient(loss):
        return jax.jit(jax.grad(fp8.autocast(loss, "tensorwise"), (0, 1)))

    exact = jax.grad(cross_entropy, (0, 1))(*args)
    plain, ours = (run_on_kernels(gradient(loss), *args) for loss in (cross_entropy, recomputing))
    for wide, without_rule, with_rule in zip(exact, plain, ours, strict=True):
        errors = [
            np.linalg.norm(f64(x) - wide) / np.linalg.norm(wide) for x in (without_rule, with_rule)
        ]
        assert errors[1] == pytest.approx(errors[0], rel=0.02)
    assert calls(gradient(recomputing), *args) == 3

    finished = fp8.explain(jax.grad(recomputing, (0, 1)), "tensorwise")(*args)
    assert [dot.formats[0] for dot in finished.dots] == ["e4m3fn", "e5m2", "e5m2"]


def test_a_head_stays_wide_within_its_rule():
    def loss(p, ids):
        return recomputing(p["table"][ids], p["head"], ids)

    params, ids = {"table": normal(0, (1024, 256)), "head": normal(1, (256, 1024))}, np.arange(512)
    assert calls(jax.value_and_grad(fp8.autocast(loss)), params, ids) == 0
    assert calls(fp8.autocast(jax.value_and_grad(loss)), params, ids) == 0
    assert calls(jax.value_and_grad(everywhere(loss)), params, ids) >= 3


def lora_loss(p, x):
    return jnp.square(x @ p["base"] + x @ p["a"] @ p["b"]).mean()


LABELS = {"base": "frozen", "a": "trained", "b": "trained"}
FROZEN = optax.multi_transform({"frozen": optax.set_to_zero(), "trained": optax.adam(0.1)}, LABELS)
OPTIMIZERS = {
    "set_to_zero": FROZEN,
    "then scaled": optax.chain(FROZEN, optax.clip_by_global_norm(1), optax.scale(0.5)),
    "apply_if_finite": optax.apply_if_finite(FROZEN, 3),
    "MultiSteps": optax.MultiSteps(FROZEN, 1),
}


@pytest.mark.parametrize("looped", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_base_that_the_optimizer_freezes_comes_back_as_it_went_in(name, looped):
    optimizer = OPTIMIZERS[name]

    def step(params, state):
        updates, state = optimizer.update(jax.grad(lora_loss)(params, X), state, params)
        return optax.apply_updates(params, updates), state

    def steps(*both):
        return lax.fori_loop(0, 2, lambda _, both: step(*both), both) if looped else step(*both)

    wide = {"base": W[0], "a": W[1, :, :4], "b": W[1, :4]}
    params, state = fp8.quantize_params(lora_loss, wide, X), optimizer.init(wide)
    new, _ = jax.jit(fp8.rewrite(steps))(params, state)
    assert jax.tree.structure(new) == jax.tree.structure(params)
    assert_array_equal(bits(new["base"].data), bits(params["base"].data))
    expected, _ = steps(params | {"base": params["base"].dequantize()}, state)
    assert_allclose(new["a"], expected["a"], atol=1e-5)
    assert not np.allclose(new["a"], wide["a"])


@pytest.mark.parametrize(
    "change",
    [lambda w: w + 1, lambda w: 0 - w, lambda w: w.T + 0, lambda w: w * 0, lambda w: w + w],
)
def test_a_weight_that_does_change_comes_back_wide_and_right(change):
    q = fp8.quantize(W[0])
    assert_array_equal(fp8.rewrite(change)(q), change(q.dequantize()))


def indexed(w, x):
    return jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]).sum()


def saving_all(function):
    policy = jax.checkpoint_policies.save_anything_except_these_names("nothing")
    return jax.checkpoint(function, policy=policy)


@pytest.mark.parametrize(
    "loss",
    [saving_all(indexed), fp8.rewrite(saving_all(indexed)), saving_all(fp8.rewrite(indexed))],
    ids=["alone", "under rewrite", "around rewrite"],
)
def test_remat_saves_the_largest_code_whole(loss):
    q = fp8.quantize_params(indexed, W, X)
    assert f64(q.data).max() == 448
    actual = run_on_kernels(jax.jit(jax.value_and_grad(loss, 1)), q, X)
    for ours, expected in zip(
        actual, jax.value_and_grad(indexed, 1)(q.dequantize(), X), strict=True
    ):
        assert_allclose(ours, expected, rtol=1e-4, atol=1e-6)


def test_other_uses_of_reduce_precision_still_round():
    assert lax.reduce_precision(jnp.float32(1.0625), 4, 3) == 1
    assert lax.reduce_precision(jnp.array(1.125, E4M3FN), 4, 1) == 1


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "mxfp8"])
def test_mapped_residuals_can_be_indexed_outside_jit(recipe):
    loss = everywhere(lambda w, x: jnp.tanh(x @ w).sum(), recipe)
    w, xs = normal(1, (64, 64)) / 8, normal(0, (3, 64, 64))
    pull_backs = jax.vmap(lambda x: jax.vjp(loss, w, x)[1])(xs)
    assert any("_for_" in str(leaf.dtype) for leaf in jax.tree.leaves(pull_backs))
    second = jax.tree.map(lambda a: a[1], pull_backs)
    for actual, expected in zip(second(1.0), jax.vjp(loss, w, xs[1])[1](1.0), strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
