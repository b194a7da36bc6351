"""Under autocast, later tokens do not reach earlier outputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jax_fp8 as fp8
from jax_fp8.recipes import NAMED
from tests.support import bits, calls, normal, run_on_kernels

SIZE, FIRST_CHANGED = 512, 500
CAUSAL = np.tri(SIZE, dtype=bool)
X = normal(0, (SIZE, SIZE))
WEIGHTS = [normal(i, (SIZE, SIZE)) / np.float32(23) for i in range(1, 5)]
KEEP_TOKENS_APART = [name for name in NAMED if name != "tensorwise"]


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


@pytest.mark.parametrize("spelling", [name for name in ATTENTIONS if name != "linear"])
def test_attention_on_the_functions_own_arguments(spelling):
    attend = ATTENTIONS[spelling]
    report = fp8.explain(attend, "rowwise")(X, X, X)
    assert ["attention's own dots" in dot.reason for dot in report.dots] == [True, True]
    gradient = jax.grad(lambda *args: fp8.autocast(attend)(*args).sum(), (0, 1, 2))
    assert calls(gradient, X, X, X) == 0


def test_what_does_leak():
    """The same measure sees a leak where the docs say that there is one."""
    attention = functools.partial(layer, softmax_attention)
    for model in (
        fp8.autocast(lambda weights, x: x @ weights[0], "tensorwise"),
        fp8.autocast(attention, "rowwise", where=lambda _: True),
    ):
        assert np.not_equal(*earlier_outputs(model, False)).mean() > 0.5
    model = fp8.autocast(attention, "rowwise", where=lambda dot: not dot.attention)
    assert_array_equal(*earlier_outputs(model, False))


DENSE_LAYERS = {
    "a masked weight": lambda weights, x: x @ (weights[0] * CAUSAL),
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
    assert_array_equal(*earlier_outputs(fp8.autocast(DENSE_LAYERS[spelling], "blockwise"), False))


def test_a_loss_and_a_gate_are_not_attention():
    def loss(weights, x):
        hidden = x @ weights[0]
        hidden = hidden / (1 + jnp.exp(-hidden))
        return jax.nn.log_softmax(hidden @ weights[1])[:, 0].sum()

    assert calls(fp8.autocast(jax.grad(loss)), WEIGHTS, X) == 5
