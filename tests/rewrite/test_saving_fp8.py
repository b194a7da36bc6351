"""`autocast(..., save="fp8")` keeps the inputs of activations and norms in FP8, and no outputs."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from numpy.testing import assert_array_equal

import jax_fp8 as fp8
from tests.support import BF16, F32, calls, f64, normal, run_on_kernels
from tests.support.meshes import put
from tests.support.recipes import ALL_FP8
from tests.support.residuals import saved

TOKENS, WIDTH, HIDDEN, LAYERS = 512, 128, 256, 2
SHAPES = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
PARAMS = {
    name: (normal(i, (LAYERS, *shape)) / np.sqrt(shape[0])).astype(BF16)
    for i, (name, shape) in enumerate(SHAPES.items())
} | {"gain": (1 + normal(4, (LAYERS, WIDTH)) / 8).astype(BF16)}
X = normal(5, (TOKENS, WIDTH), BF16)


def block(p, x, activation=jax.nn.silu):
    wide = x.astype(F32)
    normed = (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True))).astype(x.dtype) * p["gain"]
    return x + (activation(normed @ p["gate"]) * (normed @ p["up"])) @ p["down"]


def unrolled(params, x, block=block):
    for i in range(LAYERS):
        x = block({name: stack[i] for name, stack in params.items()}, x)
    return x


def scanned(params, x, block=block):
    return lax.scan(lambda x, p: (block(p, x), None), x, params)[0]


def under(policy):
    return functools.partial(scanned, block=jax.checkpoint(block, policy=policy))


MODELS = {
    "unrolled": unrolled,
    "scan": scanned,
    "jit": jax.jit(unrolled),
    "vmap": lambda p, x: jax.vmap(unrolled, (None, 0))(p, x.reshape(4, -1, WIDTH)).reshape(x.shape),
    "relu": functools.partial(unrolled, block=functools.partial(block, activation=jax.nn.relu)),
    "gelu": functools.partial(unrolled, block=functools.partial(block, activation=jax.nn.gelu)),
}
POLICIES = {
    "nothing": None,
    "dots": jax.checkpoint_policies.dots_saveable,
    "dots without batches": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
}


def cast(model, recipe="rowwise", **options):
    return fp8.autocast(model, recipe, where=lambda _: True, **options)


def gradient(model):
    return jax.jit(jax.grad(lambda *args: jnp.square(model(*args).astype(F32)).sum(), (0, 1)))


def errors(actual, expected):
    pairs = zip(*map(jax.tree.leaves, (actual, expected)), strict=True)
    return np.array([np.linalg.norm(f64(a) - f64(b)) / np.linalg.norm(f64(b)) for a, b in pairs])


def assert_nearly_as_accurate(model, *args, recipe="rowwise"):
    """A gradient meets three roundings to FP8 or more, and this adds at most three."""
    exact = gradient(model)(*args)
    usual = errors(gradient(cast(model, recipe))(*args), exact)
    ours = errors(run_on_kernels(gradient(cast(model, recipe, save="fp8")), *args), exact)
    assert (ours < np.sqrt(2) * usual).all() and (ours != usual).any()


def activation_bytes(model, params=PARAMS, x=X):
    """What is saved for each token, which leaves the weights out."""
    return sum(saved(model, params, np.concatenate([x, x]))) - sum(saved(model, params, x))


@pytest.mark.parametrize("name", MODELS)
def test_only_the_fp8_inputs_of_the_norm_and_of_the_gating_are_saved(name):
    codes = LAYERS * TOKENS * (WIDTH + 2 * HIDDEN)
    with_scales = codes * (1 + 4 / 128)
    assert activation_bytes(cast(MODELS[name], save="fp8")) == with_scales
    assert activation_bytes(cast(MODELS[name])) > 3 * with_scales


@pytest.mark.parametrize("name", MODELS)
def test_gradients(name):
    assert_nearly_as_accurate(MODELS[name], PARAMS, X)


@pytest.mark.parametrize("recipe", ALL_FP8)
def test_the_forward_pass_does_not_change(recipe):
    usual, ours = (
        jax.jit(functools.partial(jax.vjp, cast(scanned, recipe, save=save)))(PARAMS, X)[0]
        for save in (None, "fp8")
    )
    assert_array_equal(ours, usual)


def test_no_product_is_computed_again():
    counts = [calls(gradient(cast(unrolled, save=save)), PARAMS, X) for save in (None, "fp8")]
    assert counts == [3 * 3 * LAYERS] * 2


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
def test_no_scale_spans_tokens(recipe):
    step, louder = gradient(cast(unrolled, recipe, save="fp8")), X.copy()
    louder[101:] *= 64
    assert_array_equal(step(PARAMS, louder)[1][:101], step(PARAMS, X)[1][:101])


@pytest.mark.parametrize("name", POLICIES)
def test_a_users_remat_policy_still_decides(name):
    model = under(POLICIES[name])
    assert activation_bytes(cast(model, save="fp8")) <= activation_bytes(cast(model))
    counts = [calls(gradient(cast(model, save=save)), PARAMS, X) for save in (None, "fp8")]
    assert counts[0] == counts[1]
    assert_nearly_as_accurate(model, PARAMS, X)


def test_a_named_value_is_saved_by_its_name():
    def named(p, x):
        return block(p, x, lambda y: jax.nn.silu(checkpoint_name(y, "gate")))

    policy = jax.checkpoint_policies.save_only_these_names("gate")
    model = functools.partial(scanned, block=jax.checkpoint(named, policy=policy))
    ours, without = (cast(each, save="fp8") for each in (model, under(None)))
    assert calls(gradient(ours), PARAMS, X) == calls(gradient(without), PARAMS, X) - 1


def test_on_a_mesh(mesh):
    split = {"gate": (None, None, "y"), "up": (None, None, "y"), "down": (), "gain": ()}
    params = {name: put(x, *split[name]) for name, x in PARAMS.items()}
    if mesh.explicit_axes:
        params = jax.device_put(PARAMS, P())
    assert_nearly_as_accurate(scanned, params, put(X, "x"))


def test_inside_shard_map(mesh):
    model = jax.shard_map(scanned, in_specs=(P(), P("x")), out_specs=P("x"))
    assert_nearly_as_accurate(model, jax.device_put(PARAMS, P()), put(X, "x"))


def test_a_flax_model_with_biases_and_a_layer_norm():
    dense = functools.partial(nn.Dense, dtype=BF16)
    model = nn.Sequential([nn.LayerNorm(dtype=BF16), dense(HIDDEN), nn.gelu, dense(WIDTH)])
    x = X.reshape(4, -1, WIDTH)
    params = model.init(jax.random.key(0), x)
    with_scales = TOKENS * (WIDTH + HIDDEN) * (1 + 4 / 128) + 4 * TOKENS  # And each row's mean.
    assert activation_bytes(cast(model.apply, save="fp8"), params, x) == with_scales
    assert_nearly_as_accurate(model.apply, params, x)


def mlp(activation):
    return lambda p, x: activation(x @ p["up"][0]) @ p["down"][0]


def test_dropout_keeps_its_mask():
    def dropout(h):
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, h.shape), 2 * jnp.tanh(h), 0)

    def model(p, x):
        return mlp(lambda h: dropout(h + p["bias"]))(p, x)

    params = {**PARAMS, "bias": np.zeros((TOKENS, HIDDEN), BF16)}
    of_bias = gradient(cast(model, save="fp8"))(params, X / 4)[0]["bias"]
    assert_array_equal(of_bias != 0, dropout(np.ones(of_bias.shape)) != 0)
    assert_nearly_as_accurate(mlp(dropout), {name: PARAMS[name] for name in ("up", "down")}, X)


VISIBLE = np.tril(np.ones((TOKENS, HIDDEN), bool), 3)
DELICATE = {
    "a masked softmax": lambda h: jnp.exp(
        (z := jnp.where(VISIBLE, h, -jnp.inf)) - jax.nn.logsumexp(z, -1, keepdims=True)
    ),
    "a softmax by hand": lambda h: (e := jnp.exp(8 * h)) / e.sum(-1, keepdims=True),
    "an added infinity": lambda h: jax.nn.sigmoid(h + np.where(VISIBLE, 0, -np.inf)),
    "an added -1e9": lambda h: jax.nn.sigmoid(h + np.where(VISIBLE, 0, -1e9)),
    "a root near zero": lambda h: jnp.sqrt(h - h.min(-1, keepdims=True) + 1e-6),
    "a logarithm": lambda h: jnp.tanh(jnp.log(jnp.abs(h) + 1e-9)),
    "a reciprocal": lambda h: jnp.tanh(1 / (jnp.abs(h) + 1e-9)),
    "an exponential": lambda h: jnp.exp(4 * h),
    "statistics over the tokens": lambda h: jax.nn.standardize(h + 30, axis=0),
}


@pytest.mark.parametrize("name", DELICATE)
def test_what_would_not_bear_rounding_is_saved_as_usual(name):
    args = jax.tree.map(lambda x: x.astype(F32), ({n: PARAMS[n] for n in ("up", "down")}, X))
    usual, ours = (gradient(cast(mlp(DELICATE[name]), save=save))(*args) for save in (None, "fp8"))
    assert (errors(ours, usual) < 1e-3).all()


def test_a_sigmoid_by_hand_is_an_activation():
    model, params = mlp(lambda h: h / (1 + jnp.exp(-h))), {n: PARAMS[n] for n in ("up", "down")}
    ours, by_name = (cast(each, save="fp8") for each in (model, mlp(jax.nn.silu)))
    assert activation_bytes(ours, params) == activation_bytes(by_name, params)
    assert_nearly_as_accurate(model, params, X)


def test_a_layer_norm_of_rows_with_a_large_mean():
    model = nn.Sequential([nn.LayerNorm(), nn.Dense(HIDDEN, use_bias=False)])
    x = X.astype(F32) + 100
    assert_nearly_as_accurate(model.apply, model.init(jax.random.key(0), x), x)


def test_another_value_is_refused():
    with pytest.raises(ValueError, match='save must be None or "fp8"'):
        fp8.autocast(unrolled, save=True)
