"""Under autocast, later tokens do not reach earlier outputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jax_fp8 as fp8
from tests.support import bits, calls, normal, run_on_kernels
from tests.support.recipes import KEEP_TOKENS_APART

SIZE, FIRST_CHANGED = 512, 500
CAUSAL = np.tri(SIZE, dtype=bool)
DECAY = np.float32(np.tril(0.99 ** np.subtract.outer(np.arange(SIZE), np.arange(SIZE))))
X = normal(0, (SIZE, SIZE))
WEIGHTS = [normal(i, (SIZE, SIZE)) / np.float32(23) for i in range(1, 5)]


def scores(q, k):
    return jnp.where(CAUSAL, q @ k.T / 23, -jnp.inf)


def softmax_attention(q, k, v):
    return jax.nn.softmax(scores(q, k)) @ v


def with_dropout(q, k, v):
    kept = jax.random.bernoulli(jax.random.key(0), 0.9, CAUSAL.shape)
    return jnp.where(kept, jax.nn.softmax(scores(q, k)) / 0.9, 0) @ v


def normalized_afterwards(q, k, v):
    powers = jnp.exp(scores(q, k))
    return powers @ v / powers.sum(-1, keepdims=True)


def by_logsumexp(q, k, v):
    logits = scores(q, k)
    return jnp.exp(logits - jax.nn.logsumexp(logits, -1, keepdims=True)) @ v


def with_a_sink(q, k, v):
    return jax.nn.softmax(jnp.pad(scores(q, k), ((0, 0), (0, 1))))[:, :-1] @ v


@jax.custom_jvp
def own_softmax(x):
    return jax.nn.softmax(x)


own_softmax.defjvp(lambda primals, tangents: jax.jvp(jax.nn.softmax, primals, tangents))
ATTENTIONS = {
    "softmax": softmax_attention,
    "dropout": with_dropout,
    "normalized afterwards": normalized_afterwards,
    "a softmax with its own rule": lambda q, k, v: own_softmax(scores(q, k)) @ v,
    "softmax in a remat": lambda q, k, v: jax.checkpoint(jax.nn.softmax)(scores(q, k)) @ v,
    "linear": lambda q, k, v: (q @ k.T * CAUSAL / SIZE) @ v,
    "linear, with a decay": lambda q, k, v: (q @ k.T * DECAY / SIZE) @ (v + WEIGHTS[0]),
    "sigmoid": lambda q, k, v: jnp.tril(jax.nn.sigmoid(q @ k.T / 23)) @ v,
    "by logsumexp": by_logsumexp,
    "with a sink": with_a_sink,
}


def layer(attend, weights, x):
    return attend(*(x @ w for w in weights[:3])) @ weights[3]


def earlier_outputs(function, differentiated):
    """Before and after the later tokens change."""

    def run(x):
        return jax.vjp(function, WEIGHTS, x)[0] if differentiated else function(WEIGHTS, x)

    changed = np.concatenate([X[:FIRST_CHANGED], 7 * X[FIRST_CHANGED:]])
    return [bits(run_on_kernels(jax.jit(run), x))[:FIRST_CHANGED] for x in (X, changed)]


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("recipe", KEEP_TOKENS_APART)
def test_one_head_with_no_batch_axis(recipe, differentiated):
    model = fp8.autocast(functools.partial(layer, softmax_attention), recipe)
    assert_array_equal(*earlier_outputs(model, differentiated))


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("spelling", ATTENTIONS)
def test_other_spellings_of_attention(spelling, differentiated):
    model = fp8.autocast(functools.partial(layer, ATTENTIONS[spelling]), "blockwise")
    assert_array_equal(*earlier_outputs(model, differentiated))
    assert calls(model, WEIGHTS, X) == 4


@pytest.mark.parametrize("spelling", ["softmax", "dropout", "normalized afterwards"])
def test_attention_on_the_functions_own_arguments(spelling):
    attend = ATTENTIONS[spelling]
    report = fp8.explain(attend, "rowwise")(X, X, X)
    assert ["attention's own dots" in dot.reason for dot in report.dots] == [True, True]
    gradient = jax.grad(lambda *args: fp8.autocast(attend)(*args).sum(), (0, 1, 2))
    assert calls(gradient, X, X, X) == 0


@pytest.mark.parametrize("spelling", ATTENTIONS)
def test_values_that_come_from_no_product(spelling):
    def model(weights, x):
        return ATTENTIONS[spelling](x, x, x) @ weights[0]

    assert_array_equal(*earlier_outputs(fp8.autocast(model, "blockwise"), False))


@pytest.mark.parametrize("mask", [lambda w: w * CAUSAL, jnp.tril], ids=["constant", "tril"])
def test_a_weight_that_mixes_earlier_tokens(mask):
    model = fp8.autocast(lambda weights, x: mask(weights[0]) @ (x @ weights[1]) @ weights[2])
    assert_array_equal(*earlier_outputs(model, False))
    assert calls(model, WEIGHTS, X) == 2


def test_what_does_leak():
    """The same measure sees a leak where the docs say that there is one."""
    attention = functools.partial(layer, softmax_attention)
    for model in (
        fp8.autocast(lambda weights, x: x @ weights[0], "tensorwise"),
        fp8.autocast(attention, "rowwise", where=lambda _: True, mix_tokens=True),
        fp8.autocast(attention, "rowwise", mix_tokens=True),
    ):
        assert np.not_equal(*earlier_outputs(model, False)).mean() > 0.5
    model = fp8.autocast(attention, "rowwise", where=lambda dot: not dot.attention, mix_tokens=True)
    assert_array_equal(*earlier_outputs(model, False))


@pytest.mark.parametrize("recipe", KEEP_TOKENS_APART)
def test_a_filter_on_shapes_cannot_leak(recipe):
    def model(weights, x):
        x = jnp.einsum("...k,k->...k", x, weights[0][0])
        return layer(softmax_attention, weights, x)

    options = {"where": lambda dot: dot.shapes[1][-1] != 50257}
    assert_array_equal(*earlier_outputs(fp8.autocast(model, recipe, **options), False))
    dots = fp8.explain(model, recipe, **options)(WEIGHTS, X).dots
    assert "elementwise" in dots[0].reason
    assert calls(fp8.autocast(model, recipe, **options), WEIGHTS, X) == 4


POSITIONS = np.arange(SIZE)
DISPATCH = np.float32(np.eye(SIZE).reshape(SIZE, 4, -1))
MIXERS = {
    "a difference of positions": lambda w, h: (
        jnp.where(jnp.arange(SIZE)[:, None] - jnp.arange(SIZE) >= 0, w, 0) @ h
    ),
    "positions from outside": lambda w, h: jnp.where(POSITIONS[:, None] >= POSITIONS, w, 0) @ h,
    "a dispatch": lambda w, h: jnp.einsum("tec,td->ecd", DISPATCH, h).reshape(h.shape),
}


@pytest.mark.parametrize("where", [None, lambda _: True], ids=["by default", "selected"])
@pytest.mark.parametrize("first", [jnp.matmul, lambda x, w: x], ids=["after a layer", "first"])
@pytest.mark.parametrize("spelling", MIXERS)
def test_a_product_along_the_tokens_stays_wide(spelling, first, where):
    def model(weights, x):
        return MIXERS[spelling](weights[1], first(x, weights[0])) @ weights[2]

    assert_array_equal(*earlier_outputs(fp8.autocast(model, where=where), False))
    dot = fp8.explain(model, "rowwise", where=where)(WEIGHTS, X).dots[-2]
    assert "tokens" in dot.reason and ("mix_tokens=True" in dot.reason) == bool(where)


DENSE_LAYERS = {
    "a masked weight": lambda weights, x: x @ (weights[0] * (weights[1] > 0)),
    "a clipped weight": lambda weights, x: (x + x @ weights[0]) @ jnp.clip(weights[1], -1, 1),
    "a computed weight": lambda weights, x: x @ jnp.tanh(weights[0]),
    "a looked-up weight": lambda weights, x: x @ jnp.take(jnp.stack(weights), jnp.int32(1), 0),
    "a factorized weight": lambda weights, x: x @ (weights[0] @ weights[1]),
    "tokens as columns": lambda weights, x: (weights[1] @ (weights[0] @ x.T)).T,
    "a weight in a loop's carry": lambda weights, x: lax.scan(
        lambda w, _: (w * 0.9, x @ w), weights[0], length=2
    )[1][1],
    "a merged adapter": lambda weights, x: x @ (weights[0] + weights[1][:, :4] @ weights[2][:4]),
    "the weight on the left": lambda weights, x: jax.vmap(lambda row: weights[0] @ row)(x),
    "a computed weight on the left": lambda weights, x: (
        jnp.einsum("nk,tk->nt", weights[0] * 2, x).T
    ),
    "a loop's carry": lambda weights, x: lax.scan(
        lambda x, w: (x @ jnp.tanh(w), None), x, jnp.stack(weights)
    )[0],
}


@pytest.mark.parametrize("spelling", DENSE_LAYERS)
def test_the_weights_blocks_never_go_to_the_activation(spelling):
    model = fp8.autocast(DENSE_LAYERS[spelling], "blockwise", where=lambda _: True)
    assert_array_equal(*earlier_outputs(model, False))


def test_a_loss_and_a_gate_are_not_attention():
    def loss(weights, x):
        hidden = x @ weights[0]
        hidden = hidden / (1 + jnp.exp(-hidden))
        return jax.nn.log_softmax(hidden @ weights[1])[:, 0].sum()

    assert calls(fp8.autocast(jax.grad(loss)), WEIGHTS, X) == 5


def after_a_dense_layer(layer):
    return lambda weights, x: layer(weights, jnp.tanh(x @ weights[0]))


def with_merged_adapter(weights, x):
    return x @ jnp.clip(weights[1] + weights[2][:, :8] @ weights[3][:8], -1, 1)


def after_causal_attention(weights, x):
    heads = x.reshape(SIZE, 4, -1)
    mixed = fp8.dot_product_attention(heads, heads, heads, mask=jnp.tri(SIZE, dtype=bool))
    return (mixed.reshape(x.shape) / jnp.tri(SIZE).sum(-1, keepdims=True)) @ weights[1]


@pytest.mark.parametrize(
    "layer",
    [
        lambda weights, x: x @ weights[1],
        lambda weights, x: x @ weights[1].T,
        lambda weights, x: jax.vmap(lambda row: weights[1] @ row)(x),
        lambda weights, x: x @ (weights[1] / (weights[2][0] @ weights[1] @ weights[2][1])),
        with_merged_adapter,
        after_causal_attention,
    ],
)
def test_a_weight_that_is_known_gets_the_weights_blocks(layer):
    explain = fp8.explain(after_a_dense_layer(layer), "blockwise", where=lambda _: True)
    dots = explain(WEIGHTS, X).dots
    for dot in dots[0], dots[-1]:
        assert sum("(128, 128)" in scale for scale in dot.scales) == 1


def test_weights_that_a_loop_trains_are_still_weights():
    def loss(weights, x):
        return jnp.square(jnp.tanh(x @ weights[0]) @ weights[1]).mean()

    def train(weights, x):
        def step(_, weights):
            return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights, x))

        return lax.fori_loop(0, 2, step, weights)

    assert [dot.fused for dot in fp8.explain(train, "rowwise")(WEIGHTS[:2], X).dots] == [True] * 5
