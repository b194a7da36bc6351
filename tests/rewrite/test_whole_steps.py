"""What `rewrite` does around a whole training step, and inside `grad`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from jax_fp8._src.core.recipes import NAMED
from tests.support import (
    F32,
    calls,
    compiled,
    dequantized,
    f64,
    large_ops,
    launches,
    normal,
    run_on_kernels,
)
from tests.support.meshes import put
from tests.support.residuals import saved

MICROBATCHES, TOKENS, WIDTH, LAYERS = 4, 32, 128, 3
W = normal(0, (LAYERS, WIDTH, WIDTH)) / np.float32(11)
X = normal(1, (MICROBATCHES, TOKENS, WIDTH))


def layer(x, w):
    return jnp.tanh(x @ w)


def unrolled(weights, x, layer=layer):
    return functools.reduce(layer, list(weights), x).sum()


def scanned(weights, x, layer=layer):
    return lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0].sum()


LOSSES = {
    "unrolled": unrolled,
    "scan": scanned,
    "remat": functools.partial(unrolled, layer=jax.checkpoint(layer)),
    "scan of remat": functools.partial(scanned, layer=jax.checkpoint(layer)),
}


def cast(loss, recipe="rowwise"):
    return fp8.autocast(loss, recipe, where=lambda _: True)


def by_scan(loss, weights, batches):
    def add(total, x):
        return jax.tree.map(jnp.add, total, jax.grad(loss)(weights, x)), None

    return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batches)[0]


def by_while(loss, weights, batches):
    def add(state):
        return state[0] + 1, state[1] + jax.grad(loss)(weights, jnp.asarray(batches)[state[0]])

    return lax.while_loop(lambda state: state[0] < len(batches), add, (0, 0 * weights))[1]


def weights_quantized(function, *args):
    """How many of a layer's size go through a quantization, counting each step of a loop."""

    def count(jaxpr):
        total = 0
        for eqn in jaxpr.eqns:
            times = eqn.params.get("length", 1) if eqn.primitive.name != "while" else MICROBATCHES
            total += times * sum(map(count, jax.extend.core.jaxprs_in_params(eqn.params)))
            if eqn.primitive.name in ("fp8_prequantize", "fp8_quantize"):
                shape = eqn.invars[0].aval.shape
                total += np.prod(shape[:-2], dtype=int) * (shape[-2:] == (WIDTH, WIDTH))
            elif eqn.primitive.name == "fp8_dot" and eqn.params["op"].weight is not None:
                op, avals = eqn.params["op"], [var.aval for var in eqn.invars]
                given = eqn.params["tree"].unflatten(avals)
                is_weight = given.operands[op.weight].shape == (WIDTH, WIDTH)
                total += is_weight and op.weight_form(given) is not None
        return total

    return count(jax.make_jaxpr(function)(*args).jaxpr)


@pytest.mark.parametrize("loop", [by_scan, by_while])
@pytest.mark.parametrize("name", LOSSES)
def test_each_weight_is_quantized_once_for_each_pass(name, loop):
    step = functools.partial(loop, cast(LOSSES[name]))
    assert weights_quantized(step, W, X) >= MICROBATCHES * (2 * LAYERS - 1)
    assert weights_quantized(fp8.rewrite(step), W, X) <= 2 * LAYERS
    expected = jax.jit(step)(W, X)
    assert_allclose(run_on_kernels(jax.jit(fp8.rewrite(step)), W, X), expected, atol=1e-4)


@pytest.mark.parametrize("recipe", NAMED)
def test_fewer_kernels_quantize_under_every_recipe(recipe):
    step, counts, results = functools.partial(by_scan, cast(LOSSES["remat"], recipe)), [], []
    for function in step, fp8.rewrite(step):
        with launches() as seen:
            results.append(np.asarray(jax.jit(function)(list(W), X)))
        counts.append(sum(n for kernel, n in seen.items() if kernel.startswith("quantize")))
    assert counts[1] <= counts[0] - (MICROBATCHES - 1) * LAYERS
    assert_allclose(results[1], results[0], atol=1e-4)


def test_a_weight_that_the_loop_updates_is_quantized_anew():
    def steps(weights, batches):
        def update(weights, x):
            return weights - 0.01 * jax.grad(cast(scanned))(weights, x), None

        return lax.scan(update, weights, batches)[0]

    assert_allclose(jax.jit(fp8.rewrite(steps))(W, X), jax.jit(steps)(W, X), atol=1e-5)


def test_a_stack_that_is_read_once_is_not_quantized_ahead():
    stacks = [
        len(re.findall(rf"= \(\w+\[{LAYERS},{WIDTH},{WIDTH}\].*jax_fp8_quantize", compiled(*case)))
        for case in (
            (fp8.rewrite(jax.grad(cast(scanned))), W, X[0]),
            (fp8.rewrite(functools.partial(by_scan, cast(scanned))), W, X),
        )
    ]
    assert stacks == [0, 2]


def test_sharded_weights_stay_sharded(mesh):
    @jax.shard_map(in_specs=(P(None, "x"), P(None, "x")), out_specs=P(None, "x"))
    def step(weights, batches):
        def gathering(x, w):
            return layer(x, lax.all_gather(w, "x", tiled=True))

        return by_scan(cast(functools.partial(scanned, layer=gathering)), weights, batches)

    args = put(W, None, "x"), put(X, None, "x")
    text = compiled(fp8.rewrite(step), *args)
    shapes = re.findall(r"= \(?\w+\[([\d,]+)\].*jax_fp8_quantize", text)
    assert (
        shapes.count(f"{LAYERS},{WIDTH // 2},{WIDTH}")
        + shapes.count(f"{LAYERS},{WIDTH},{WIDTH // 2}")
        == 2
    )
    assert f"[{LAYERS},{WIDTH},{WIDTH}]" not in text
    assert_allclose(jax.jit(fp8.rewrite(step))(*args), jax.jit(step)(*args), atol=1e-4)


def test_the_weight_gradient_joins_its_sum_inside_the_product():
    step = functools.partial(by_scan, cast(unrolled))
    passes = [large_ops(f, list(W), X, size=WIDTH * WIDTH) for f in (step, fp8.rewrite(step))]
    assert passes[0].count("add") == LAYERS and "add" not in passes[1]


def lora_loss(adapter, base, x):
    return jnp.square(jax.nn.gelu(x @ base + x @ adapter[0] @ adapter[1])).sum()


ADAPTER = normal(2, (WIDTH, 4)) / 11, normal(3, (4, WIDTH)) / 8


@pytest.mark.parametrize("transposed", [False, True], ids=["[K, N]", "[N, K]"])
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
def test_a_frozen_base_with_row_scales_gives_its_input_gradient_in_fp8(recipe, transposed):
    sizes = np.exp2(normal(4, (1, WIDTH)))
    base = fp8.quantize(W[0] * sizes, block=(None, 1))
    stored = jax.tree.map(jnp.asarray, base.T) if transposed else base

    def pull_back(w, x, gradient):
        product = cast(lambda w, x: x @ (w.T if transposed else w), recipe)
        return jax.vjp(functools.partial(product, w), x)[1](gradient)[0]

    (call,) = re.findall(r".*jax_fp8_gemm.*", compiled(pull_back, stored, X[0], X[1]))
    assert len(re.findall(r"(?:f8e\w+|u8)\[", call)) == 2
    assert len(re.findall(r"[lr]hs_scale", re.findall(r'operands = "(.*?)"', call)[0])) == 1
    actual, w = run_on_kernels(jax.jit(pull_back), stored, X[0], X[1]), f64(base)
    half_step = 2.0**-3 if recipe == "tensorwise" else 2.0**-4
    assert (np.abs(actual - X[1] @ w.T) <= half_step * np.abs(X[1]) @ np.abs(w).T).all()
    assert np.linalg.norm(actual - X[1] @ w.T) < half_step * np.linalg.norm(X[1] @ w.T)


def test_epilogues_fuse_under_grad():
    base, x = fp8.quantize(W[0], block=(None, 1)), X.reshape(-1, WIDTH)

    def residual_block(bias, base, x):
        return (x + jnp.tanh(x @ base + bias) @ base).astype(F32)

    def pull_back(*args, transform=fp8.rewrite):
        y, backward = jax.vjp(
            lambda b, x: transform(residual_block)(b, args[1], x), args[0], args[2]
        )
        return y, backward(x)

    args = W[0, 0], base, x
    text = compiled(pull_back, *args)
    assert calls(pull_back, *args) == 4 and "tanh" in " ".join(re.findall("epilogue = .*", text))
    assert " tanh(" not in text
    assert not re.search(r'epilogue = "out acc"', text)
    expected = pull_back(*dequantized(args), transform=lambda f: f)
    actual = run_on_kernels(jax.jit(pull_back), *args)
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-3), actual, expected)


ACTIVATIONS = {
    "GELU": (lambda a, b: jax.nn.gelu(a + b), 1),
    "exact GELU": (lambda a, b: jax.nn.gelu(a + b, approximate=False), 1),
    "gating": (lambda a, b: jax.nn.silu(a) * b, 2),
    "a frozen gate": (lambda a, b: jax.nn.silu(lax.stop_gradient(a)) * b, None),
    "a broadcast factor": (lambda a, b: jnp.tanh(a * b[:1]), None),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_keeps_only_its_slopes(name):
    (activation, slopes), base = ACTIVATIONS[name], fp8.quantize(W[0], block=(None, 1))

    def model(base, x):
        return activation(x @ base, x @ base.T) @ base

    ours = functools.partial(fp8.rewrite(model), base)
    assert slopes is None or saved(ours, X).count(X.nbytes) == slopes
    actual = run_on_kernels(lambda: jax.vjp(ours, X[0])[1](X[1]))
    expected = jax.vjp(functools.partial(model, base.dequantize()), X[0])[1](X[1])
    assert_allclose(actual, expected, atol=1e-4)


def test_a_fused_derivative_still_runs_forwards_and_twice():
    base, x = fp8.quantize(W[0], block=(None, 1)), X[0]

    def derivatives(loss, base):
        of_x = functools.partial(loss, ADAPTER, base)
        return jax.jvp(of_x, [x], [X[1]])[1], jax.jvp(jax.grad(of_x), [x], [X[1]])[1]

    actual = run_on_kernels(derivatives, fp8.rewrite(lora_loss), base)
    expected = derivatives(lora_loss, base.dequantize())
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-3, atol=1e-3), actual, expected)


def test_a_fused_backward_pass_can_be_transposed():
    def transposed(model, base):
        pull_back = jax.vjp(functools.partial(model, base), X[0])[1]
        return jax.linear_transpose(pull_back, X[0])((X[1],))

    def model(base, x):
        hidden = jnp.tanh(x @ base) * (x @ base.T) @ base
        return hidden * lax.rsqrt(jnp.mean(hidden**2, -1, keepdims=True))

    base = fp8.quantize(W[0], block=(None, 1))
    actual = run_on_kernels(transposed, fp8.rewrite(model), base)
    assert_allclose(actual, transposed(model, base.dequantize()), rtol=1e-3, atol=1e-4)
    linear = jax.linear_transpose(fp8.rewrite(lambda x: 2 * (x @ base)), X[0])
    assert_allclose(linear(X[1])[0], 2 * X[1] @ f64(base).T, atol=1e-4)


def test_a_custom_vjp_hides_nothing_from_the_step():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, gradient: (jnp.clip(gradient, -1, 1),))
    loss = functools.partial(scanned, layer=jax.checkpoint(lambda x, w: clip(layer(x, w))))
    step = functools.partial(by_scan, cast(loss))
    assert weights_quantized(fp8.rewrite(step), W, X) == 2 * LAYERS
    assert_allclose(jax.jit(fp8.rewrite(step))(W, X), jax.jit(step)(W, X), atol=1e-4)


def test_a_step_with_no_fp8_does_not_change():
    step = functools.partial(by_scan, LOSSES["scan of remat"])
    assert_array_equal(jax.jit(fp8.rewrite(step))(W, X), jax.jit(step)(W, X))
