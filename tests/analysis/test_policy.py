"""What the default takes. Each model is put to `quantize_params`, `autocast` and `explain`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fp8 as fp8
from tests.support import bits, calls, f64, models, normal, run_on_kernels
from tests.support.models import in_fp8, weights

D, V = 32, 100


def seen_by_autocast(model, *args, transform=lambda f: f):
    """What `where` is told of each dot."""
    seen = []
    jax.eval_shape(transform(fp8.autocast(model, where=lambda dot: seen.append(dot))), *args)
    return seen


def is_layer(dot):
    return dot.default or "M*N*K" in dot.reason


def body(p, x):
    return x + jax.nn.gelu(x @ p["up"]) @ p["down"]


def one_hot_tied(p, ids):
    return body(p, jax.nn.one_hot(ids, V) @ p["table"]) @ p["table"].T


def depthwise(p, x):
    h = x @ p["w"]
    windows = jnp.stack([jnp.roll(h, i, 0) for i in range(len(p["taps"]))], 1)
    return jnp.einsum("tkd,kd->td", windows, p["taps"])


def mixer(p, x):
    h = (x @ p["w"]).T
    return (jax.nn.gelu(h @ p["in"]) @ p["out"]).T @ p["v"]


def convolutional(p, images):
    maps = jax.nn.relu(lax.conv(images, p["filter"], (1, 1), "SAME"))
    return jax.nn.relu(maps.reshape(len(maps), -1) @ p["w"]) @ p["classes"]


def group_normed(p, x):
    h = (x @ p["w"]).T
    h = jax.nn.standardize(h.reshape(4, -1)).reshape(h.shape)
    return h.T @ p["v"]


def encoder(p, ids):
    return body(p, p["table"][ids] + p["positions"][jnp.arange(len(ids)) % D])


def scanned(p, ids):
    def layer(x, w):
        return x + jnp.tanh(x @ w), None

    return lax.scan(layer, p["table"][ids], p["stack"])[0] @ p["head"]


def chunked_head(p, ids):
    h = body(p, p["table"][ids])
    return [h @ part for part in jnp.split(p["head"], 4, 1)]


def with_own_rule(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *args: jax.vjp(function, *args), lambda pull_back, g: pull_back(g))
    return wrapped


def dropped_out(p, x):
    h = x @ p["up"]
    noise = jax.random.bits(jax.random.key(0), h.shape)
    return jnp.where(noise < 2**31 - 1, h, 0) @ p["down"]


def rows(n):
    return normal(0, (n, D))


def ids(n):
    return jnp.arange(n) % V


MLP = {"up": (D, 64), "down": (64, D)}
LM = {"table": (V, D), **MLP}
# The model, its weights' shapes, its input by batch size, and a word of each wide one's reason.
CASES = {
    "a plain product": (lambda p, x: x @ p["w"], {"w": (D, 48)}, rows, {}),
    "PyTorch's layout": (
        lambda p, x: jnp.tanh(x @ p["w"].T) @ p["v"].T,
        {"w": (48, D), "v": (8, 48)},
        rows,
        {},
    ),
    "a column for each token": (
        lambda p, x: p["v"] @ jnp.tanh(p["w"] @ x),
        {"w": (48, D), "v": (48, 48)},
        lambda n: rows(n).T,
        {},
    ),
    "a classifier": (
        convolutional,
        {"filter": (4, 3, 3, 3), "w": (4 * 6 * 6, D), "classes": (D, 10)},
        lambda n: normal(0, (n, 3, 6, 6)),
        {"filter": "convolution"},
    ),
    "pixels as integers": (lambda p, x: body(p, x / 255), MLP, lambda n: np.uint8(rows(n) > 0), {}),
    "stacked coordinates": (
        lambda p, t: body(p, jnp.stack([t * i for i in range(D)], -1)),
        MLP,
        lambda n: normal(0, (n,)),
        {},
    ),
    "coordinates that are stacked under vmap": (
        jax.vmap(lambda p, t: body(p, jnp.stack([t * i for i in range(D)])), (None, 0)),
        MLP,
        lambda n: normal(0, (n,)),
        {},
    ),
    "a timestep's embedding": (
        lambda p, t: body(p, jnp.sin(t[:, None] * jnp.arange(D))),
        MLP,
        lambda n: normal(0, (n,)),
        {},
    ),
    "dropout by integers": (dropped_out, MLP, rows, {}),
    "a norm over tokens and features": (group_normed, {"w": (D, D), "v": (D, D)}, rows, {}),
    "batched experts": (
        lambda p, x: jnp.einsum("ecf,efm->ecm", jnp.einsum("ecm,emf->ecf", x, p["a"]), p["b"]),
        {"a": (4, D, 48), "b": (4, 48, D)},
        lambda n: normal(0, (4, n, D)),
        {},
    ),
    "mapped experts": (
        jax.vmap(body, (0, None)),
        {"up": (4, D, 64), "down": (4, 64, D)},
        rows,
        {},
    ),
    "an untied head": (
        lambda p, ids: body(p, p["table"][ids]) @ p["head"].T,
        {**LM, "head": (V, D)},
        ids,
        {"table": "looked up", "head": "vocabulary"},
    ),
    "a head with fewer tokens than inputs": (
        lambda p, ids: jax.nn.log_softmax(body(p, p["table"][ids % 16]) @ p["head"]),
        {**MLP, "table": (16, D), "head": (D, 16)},
        ids,
        {"table": "looked up", "head": "vocabulary"},
    ),
    "a head with no table": (
        lambda p, x: body(p, x) @ p["head"],
        {**MLP, "head": (D, 20000)},
        rows,
        {"head": "vocabulary"},
    ),
    "a padded head": (
        lambda p, ids: body(p, p["table"][ids]) @ p["head"],
        {**LM, "head": (D, 128)},
        ids,
        {"table": "looked up", "head": "vocabulary"},
    ),
    "a head after a scan": (
        scanned,
        {"table": (V, D), "stack": (3, D, D), "head": (D, V)},
        ids,
        {"table": "looked up", "head": "vocabulary"},
    ),
    "a head in chunks": (
        chunked_head,
        {**LM, "head": (D, V)},
        ids,
        {"table": "looked up", "head": "vocabulary"},
    ),
    "a head with a rule of its own": (
        lambda p, ids: with_own_rule(jnp.matmul)(body(p, p["table"][ids]), p["head"]),
        {**LM, "head": (D, V)},
        ids,
        {"table": "looked up", "head": "vocabulary"},
    ),
    "a layer as wide as the table is long": (
        lambda p, ids: body(p, p["table"][ids % 64]),
        {**MLP, "table": (64, D)},
        ids,
        {"table": "looked up"},
    ),
    "a square table of positions": (
        encoder,
        {**LM, "positions": (D, D)},
        ids,
        {"table": "looked up", "positions": "looked up"},
    ),
    "a tied table, by one_hot": (one_hot_tied, LM, ids, {"table": "tied table"}),
    "a table, by eye": (
        lambda p, ids: body(p, jnp.eye(V)[ids] @ p["table"]),
        LM,
        ids,
        {"table": "one-hot"},
    ),
    "a table, by a scatter": (
        lambda p, i: body(p, jnp.zeros((len(i), V)).at[jnp.arange(len(i)), i].set(1) @ p["table"]),
        LM,
        ids,
        {"table": "one-hot"},
    ),
    "a bag of words": (
        lambda p, i: body(p, jax.nn.one_hot(jnp.stack([i, i + 1], 1), V).mean(1) @ p["table"]),
        LM,
        ids,
        {"table": "one-hot"},
    ),
    "a router": (models.dense_mixture, {"a": (D, 4), "b": (4, D, 48)}, rows, {"a": "router"}),
    "a ragged router": (
        models.ragged_mixture,
        {"a": (D, 4), "b": (4, D, 48)},
        rows,
        {"a": "router"},
    ),
    "an adapter": (
        models.separate_lora,
        {"w": (D, 48), "a": (D, 8), "b": (8, 48)},
        rows,
        {"a": "adapter", "b": "adapter"},
    ),
    "an adapter as one matrix": (
        lambda p, x: x @ p["w"] + x @ (p["a"] @ p["b"]),
        {"w": (D, 48), "a": (D, 8), "b": (8, 48)},
        rows,
        {"a": "adapter", "b": "adapter"},
    ),
    "a thin weight": (
        lambda p, x: jnp.sin(x[:, :3] @ p["b"]) @ p["w"],
        {"b": (3, D), "w": (D, D)},
        rows,
        {"b": "fewer than 8 inputs"},
    ),
    "a high precision": (
        lambda p, x: jnp.dot(x, p["b"], precision="highest") @ p["w"],
        {"b": (D, D), "w": (D, D)},
        rows,
        {"b": "precision"},
    ),
    "a depthwise filter": (depthwise, {"w": (D, D), "taps": (4, D)}, rows, {"taps": "tokens"}),
    "a long depthwise filter": (
        depthwise,
        {"w": (D, D), "taps": (31, D)},
        rows,
        {"taps": "tokens"},
    ),
    "a computed weight": (
        lambda p, x: x @ p["w"] @ jnp.tanh(p["v"]),
        {"w": (D, D), "v": (D, D)},
        rows,
        {"v": "`tanh` at"},
    ),
}


@pytest.mark.parametrize("batch", [1, D, V])
@pytest.mark.parametrize("name", CASES)
def test_inference_and_training_agree_at_any_batch_size(name, batch):
    model, shapes, make, wide = CASES[name]
    if (name, batch) == ("a column for each token", 1):
        batch = 2
    params, x, layers = weights(**shapes), make(batch), shapes.keys() - wide.keys()
    params8 = fp8.quantize_params(model, params, x)
    assert in_fp8(params8) == layers

    reasons = {weight.path: weight.reason for weight in fp8.explain(model)(params8, x).weights}
    assert {path for path, reason in reasons.items() if not reason} == layers
    for path, word in wide.items():
        assert word in reasons[path]

    def differentiated(function):
        return lambda p, x: jax.vjp(lambda p: function(p, x), p)[0]

    for transform in (lambda f: f), differentiated:
        seen = seen_by_autocast(model, params, x, transform=transform)
        assert {dot.path for dot in seen if is_layer(dot)} == layers


@pytest.mark.parametrize("name", ["an untied head", "a router", "an adapter", "batched experts"])
def test_a_finished_gradient_follows_its_forward_products(name):
    model, shapes, make, wide = CASES[name]
    gradient = jax.grad(lambda p, x: jnp.sin(model(p, x)).sum())
    seen = seen_by_autocast(gradient, weights(**shapes), make(24))
    backward = [dot for dot in seen if "transpose(" in dot.name]
    assert {dot.path for dot in backward if is_layer(dot)} == shapes.keys() - wide.keys()
    assert all(is_layer(dot) == (dot.path in shapes.keys() - wide.keys()) for dot in backward)


def test_layers_that_mix_tokens():
    params = weights(**{"w": (D, D), "in": (16, 24), "out": (24, 16), "v": (D, D)})
    assert in_fp8(fp8.quantize_params(mixer, params, rows(16))) == {"w", "v"}
    seen = {dot.path: dot.attention for dot in seen_by_autocast(mixer, params, rows(16))}
    assert seen == {"w": False, "in": True, "out": True, "v": False}


SERIES = {
    "a layer of one input": lambda p, x: x[..., None] @ p["first"][:1],
    "an outer product": lambda p, x: x[..., None] * p["first"][0],
    "patches": lambda p, x: jnp.tile(x, 8).reshape(-1, 16, 8) @ p["first"],
}


@pytest.mark.parametrize("embedding", SERIES)
def test_a_series_has_its_tokens_last_until_it_is_embedded(embedding):
    def model(p, x):
        return jnp.einsum("ts,bsd->btd", p["mix"], SERIES[embedding](p, x)) @ p["w"]

    params = weights(first=(8, D), mix=(16, 16), w=(D, D))
    seen = {dot.path: dot for dot in seen_by_autocast(model, params, normal(0, (3, 16)))}
    assert seen["mix"].attention and is_layer(seen["w"])


def test_a_masked_matrix_on_a_flattened_sequence_mixes_tokens():
    def model(p, x):
        return (x @ p["w"]).ravel() @ (p["mix"] * np.repeat(np.tri(4).T, D, 0))

    seen = seen_by_autocast(model, weights(w=(D, D), mix=(4 * D, 4)), rows(4))
    assert {dot.path: dot.attention for dot in seen} == {"w": False, "mix": True}


def test_two_inputs_beside_the_parameters_make_no_layer():
    params, square = weights(**MLP), normal(1, (D, D))
    first, *rest = seen_by_autocast(lambda p, x, mask: body(p, mask @ x), params, rows(D), square)
    assert first.attention and not first.path and all(map(is_layer, rest))
    seen = seen_by_autocast(lambda p, w, x: x @ w + body(p, x), params, square, rows(D))
    assert seen[0].path == "argument 1" and all(map(is_layer, seen))


@pytest.mark.parametrize(
    ("model", "args", "path"),
    [
        (lambda w, x: x @ w, (normal(0, (D, D)), rows(D)), "argument 0"),
        (lambda x, w: x @ w, (rows(D), normal(0, (D, D))), "argument 1"),
        (lambda w, b: b["x"] @ w, (normal(0, (D, D)), {"x": rows(D), "y": rows(D)}), "argument 0"),
        (lambda w: rows(D) @ w, (normal(0, (D, D)),), "argument 0"),
        (lambda x: x @ normal(1, (D, D)), (rows(D),), ""),
        (lambda both: both[0] @ both[1], ((rows(D), normal(0, (D, D))),), "1"),
        (lambda p, x: x @ p["a"]["b"].T, ({"a": {"b": normal(0, (D, D))}}, rows(D)), "a/b"),
    ],
)
def test_where_is_told_the_weight_of_a_first_layer(model, args, path):
    (dot,) = seen_by_autocast(model, *args)
    assert dot.path == path and is_layer(dot) and not dot.attention


def test_where_is_told_the_default_and_may_take_more():
    def model(p, ids):
        return p["table"][ids] @ p["w"] @ p["head"]

    params, tokens = weights(table=(1024, 256), w=(256, 256), head=(256, 1024)), jnp.arange(1024)
    layer, head = seen_by_autocast(model, params, tokens)[:2]
    assert (layer.default, layer.reason, layer.path) == (True, "", "w")
    assert (head.default, head.path) == (False, "head") and "vocabulary" in head.reason
    assert "vocabulary" in fp8.explain(model, "rowwise")(params, tokens).dots[1].reason
    for where, count in (None, 1), (lambda dot: dot.default, 1), (lambda dot: True, 2):
        assert calls(fp8.autocast(model, where=where), params, tokens) == count
    with pytest.raises(TypeError, match="where must be a function"):
        fp8.autocast(model, where="head")


def test_fourier_features_keep_their_frequencies():
    def model(p, x):
        return jnp.sin(2 * np.pi * jnp.dot(x, p["b"], precision="highest")) @ p["w"]

    params, x = {"b": 10 * normal(1, (3, 128)), **weights(w=(128, 64))}, normal(0, (256, 3))
    actual = run_on_kernels(fp8.rewrite(model), fp8.quantize_params(model, params, x), x)
    expected = f64(model(params, x))
    assert np.linalg.norm(f64(actual) - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("tokens", [1023, 1024])
def test_no_token_goes_to_another_expert(tokens):
    def route(w, x):
        return lax.top_k(x @ w, 2)[1]

    args = normal(1, (1024, 64)), normal(0, (tokens, 1024))
    np.testing.assert_array_equal(fp8.autocast(route)(*args), route(*args))


def test_a_one_hot_product_gives_its_row():
    table = jnp.broadcast_to(jnp.arange(1024.0)[:, None], (1024, 512))
    look_up = fp8.autocast(lambda table, ids: jax.nn.one_hot(ids, 1024) @ table)
    assert (look_up(table, jnp.full(512, 690)) == 690).all()


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
@pytest.mark.parametrize(
    "experts",
    [lambda x, w: jnp.einsum("ecm,emf->ecf", x, w), jax.vmap(jnp.matmul)],
    ids=["einsum", "vmap"],
)
def test_each_expert_trains_on_the_kernels_with_scales_of_its_own(experts, recipe):
    x, w = normal(0, (2, 512, 256)), normal(1, (2, 256, 256)) * np.float32([[[1]], [[1e-8]]])
    model = fp8.autocast(experts, recipe)
    by_hand = jax.vmap(lambda x, w: fp8.dot(x, w, recipe=recipe))
    np.testing.assert_array_equal(bits(run_on_kernels(jax.jit(model), x, w)), bits(by_hand(x, w)))
    assert calls(jax.grad(lambda *args: jnp.sin(model(*args)).sum(), (0, 1)), x, w) == 3
