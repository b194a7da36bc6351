"""Other libraries' models, unchanged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jax_fp8 as fp8
from tests.support import BF16, calls, compiled, dequantized, f64, normal, run_on_kernels
from tests.support.optional import import_or_skip

X, KEY = normal(0, (2, 6, 32)), jax.random.key(0)


def assert_fused(apply, params, products, attentions=0, tolerance=1e-5):
    """Counts the calls, and compares with the stock model on the same values."""

    def fused(x):
        return fp8.rewrite(apply, strict=True)(params, x)

    assert calls(fused, X) == products
    assert calls(fused, X, target="attention") == attentions
    assert {dot.fused for dot in fp8.explain(apply)(params, X).dots} == {True}
    expected = f64(apply(dequantized(params), X))
    actual = f64(run_on_kernels(jax.jit(fused), X))
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def linen_models(nn):
    class Gated(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x + nn.Dense(32)(nn.silu(nn.Dense(48)(x)) * nn.Dense(48)(x))

    class Scanned(nn.Module):
        @nn.compact
        def __call__(self, x):
            layers = nn.scan(
                lambda layer, x, _: (layer(x), None),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=3,
            )
            return layers(nn.remat(Gated)(), x, None)[0]

    return {
        "Dense": nn.Dense(24, bias_init=nn.initializers.ones),
        "DenseGeneral": nn.DenseGeneral((4, 5), axis=(-2, -1)),
        "attention": nn.MultiHeadDotProductAttention(4),
        "gated": Gated(),
        "scanned": Scanned(),
    }


# Products with a weight, and attentions.
COUNTS = {
    "Dense": (1, 0),
    "DenseGeneral": (1, 0),
    "attention": (4, 1),
    "gated": (3, 0),
    "scanned": (3, 0),
}


@pytest.mark.parametrize("name", COUNTS)
def test_linen(name):
    model = linen_models(import_or_skip("flax.linen"))[name]
    params = fp8.quantize_params(model.apply, model.init(KEY, X), X)
    assert_fused(model.apply, params, *COUNTS[name])


def test_linen_in_bf16_fuses_through_its_casts():
    model = import_or_skip("flax.linen").Dense(24, dtype=BF16)
    params = fp8.quantize_params(model.apply, model.init(KEY, X), X)
    assert_fused(model.apply, params, 1, tolerance=2**-6)
    assert fp8.explain(model.apply)(params, X).dots[0].epilogue == ("add",)


def test_linen_takes_our_dot_general():
    model = import_or_skip("flax.linen").Dense(24, dot_general=fp8.dot_general)
    step = jax.value_and_grad(lambda params, x: (model.apply(params, x) ** 2).sum(), (0, 1))
    assert calls(step, model.init(KEY, X), X) == 3


def nnx_models(nnx):
    class Gated(nnx.Module):
        def __init__(self, rngs):
            self.gate, self.up = (nnx.Linear(32, 48, rngs=rngs) for _ in range(2))
            self.down = nnx.Linear(48, 32, rngs=rngs)

        def __call__(self, x):
            return x + self.down(nnx.silu(self.gate(x)) * self.up(x))

    class Scanned(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda key: Gated(nnx.Rngs(key)))(jax.random.split(KEY, 3))

        def __call__(self, x):
            return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)

    rngs = nnx.Rngs(0)
    return {
        "Dense": lambda: nnx.Linear(32, 24, rngs=rngs),
        "DenseGeneral": lambda: nnx.LinearGeneral((6, 32), (4, 5), axis=(-2, -1), rngs=rngs),
        "attention": lambda: nnx.MultiHeadAttention(4, 32, decode=False, rngs=rngs),
        "gated": lambda: Gated(rngs),
        "scanned": Scanned,
    }


def call(model, x):
    return model(x)


@pytest.mark.parametrize("name", COUNTS)
def test_nnx(name):
    model = nnx_models(import_or_skip("flax.nnx"))[name]()
    assert_fused(call, fp8.quantize_params(call, model, X), *COUNTS[name])


def models_of_each_library(name):
    """The model as a function of its parameters, and those."""
    if name == "linen":
        model = import_or_skip("flax.linen").Dense(24)
        return model.apply, model.init(KEY, X)
    if name == "nnx":
        return call, nnx_models(import_or_skip("flax.nnx"))["gated"]()
    return lambda w, x: jnp.einsum("btk,kn->btn", x, w), normal(1, (32, 24))


@pytest.mark.parametrize("name", ["linen", "nnx", "plain"])
def test_closed_over_parameters_are_fused(name, recwarn):
    apply, params = models_of_each_library(name)
    params = fp8.quantize_params(apply, params, X)
    closed = jax.jit(fp8.rewrite(lambda x: apply(params, x), strict=True))
    assert_allclose(run_on_kernels(closed, X), apply(dequantized(params), X), atol=1e-5)
    assert calls(closed, X, target="quantize") == 0 and " dot(" not in compiled(closed, X)
    assert not [each for each in recwarn if "widening" in str(each.message)]


@pytest.mark.parametrize("name", ["linen", "nnx", "plain"])
def test_a_forgotten_rewrite_is_right_and_says_so(name):
    apply, params = models_of_each_library(name)
    params = fp8.quantize_params(apply, params, X)
    with pytest.warns(UserWarning, match="widening a whole Fp8Array.*jax_fp8.rewrite"):
        result = jax.jit(apply)(params, X)
    assert_allclose(result, apply(dequantized(params), X), atol=1e-5)


def test_equinox():
    eqx = import_or_skip("equinox")
    layers = (
        eqx.nn.MLP(32, 32, 48, 2, jax.nn.gelu, key=KEY),
        eqx.nn.MultiheadAttention(4, 32, key=KEY),
    )

    def apply(layers, x):
        x = jax.vmap(jax.vmap(layers[0]))(x)
        return jax.vmap(layers[1])(x, x, x)

    params = fp8.quantize_params(apply, layers, X)
    assert_fused(apply, params, 7, 1)
    assert "tanh" in fp8.explain(apply)(params, X).dots[0].epilogue


@pytest.mark.slow
@pytest.mark.parametrize("op", ["Fp8DirectDotGeneralOp", "Fp8DotGeneral", "NANOOFp8DotGeneralOp"])
def test_flax_fp8_layers(op):
    nn = import_or_skip("flax.linen")
    model = nn.Dense(24, dot_general_cls=getattr(nn.fp8_ops, op))
    params = model.init(KEY, X)
    assert_fused(model.apply, params, 1)

    def loss(params, x):
        return (model.apply(params, x) ** 2).mean()

    expected = jax.grad(loss, (0, 1))(params, X)
    for step in jax.grad(fp8.rewrite(loss), (0, 1)), fp8.rewrite(jax.grad(loss, (0, 1))):
        assert calls(step, params, X) == 3
        # The new scaling state comes back among the gradients.
        for a, b in zip(*map(jax.tree.leaves, (step(params, X), expected)), strict=True):
            assert_allclose(a, b, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("activations", [None, jnp.float8_e4m3fn], ids=["weight-only", "both"])
@pytest.mark.parametrize("tile_size", [None, 16])
def test_qwix(activations, tile_size):
    nn, qwix = import_or_skip("flax.linen"), import_or_skip("qwix")
    rule = qwix.QuantizationRule(
        weight_qtype=jnp.float8_e4m3fn, act_qtype=activations, tile_size=tile_size
    )
    model = qwix.quantize_model(linen_models(nn)["gated"], qwix.PtqProvider([rule]))
    params = model.init(KEY, X)
    assert_fused(model.apply, params, 3)
    assert " dot(" not in compiled(fp8.rewrite(model.apply), params, X)
