"""Which weights `quantize_params` takes."""

from unittest.mock import Mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fp8 as fp8
from jax_fp8._src.rewrite import lookback
from tests.support import bits, dequantized, models, run_on_kernels
from tests.support.models import LORA, MIXTURE, TIED, TOKENS, D, X, in_fp8, tied, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.mark.parametrize("model", models.MIXTURES)
def test_routers_stay_wide(model):
    assert in_fp8(fp8.quantize_params(model, MIXTURE, X)) == {"b"}
    assert in_fp8(fp8.quantize_params(model, MIXTURE, X, where=lambda c: True)) == {"a", "b"}


def test_a_router_whose_experts_are_elsewhere():
    params = weights(w=(1024, 32))
    route = lambda p, t: lax.top_k(t @ p["w"], 4)  # noqa: E731
    assert not in_fp8(fp8.quantize_params(route, params, jnp.ones((8, 1024))))


def top_k_sample(logits):
    values, tokens = lax.top_k(logits, 5)
    picked = jax.random.categorical(jax.random.key(0), values)
    return jnp.take_along_axis(tokens, picked[:, None], 1)[:, 0]


SAMPLERS = {
    "greedy": lambda logits: logits.argmax(-1),
    "categorical": lambda logits: jax.random.categorical(jax.random.key(0), logits),
    "top k": top_k_sample,
    "sorted": lambda logits: jnp.argsort(-logits)[:, 0],
}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("vocabulary", [8, 200])
def test_a_head_that_is_sampled_from_is_known_as_one(sampler, vocabulary):
    params = weights(table=(vocabulary, D), w=(D, D), head=(D, vocabulary))

    def step(p, tokens):
        return SAMPLERS[sampler](jnp.tanh(p["table"][tokens] @ p["w"]) @ p["head"])

    def twice(p, tokens):
        return step(p, step(p, tokens))

    def looped(p, tokens):
        return lax.fori_loop(0, 3, lambda _, tokens: step(p, tokens), tokens)

    for model in step, twice, looped:
        assert in_fp8(fp8.quantize_params(model, params, TOKENS)) == {"w"}
        chosen = fp8.quantize_params(model, params, TOKENS, where=lambda c: "vocab" in c.reason)
        assert in_fp8(chosen) == {"head"}


# An adapter of a lower rank would stay wide just for being thin.
RANK_8 = weights(w=(D, 48), a=(D, 8), b=(8, 48))


def test_adapters_stay_wide():
    assert in_fp8(fp8.quantize_params(models.separate_lora, RANK_8, X)) == {"w"}
    assert in_fp8(fp8.quantize_params(models.merged_lora, LORA, X)) == set()


@pytest.mark.parametrize(
    "model",
    [
        lambda p, x: x @ p["w"] + jax.nn.relu(x @ p["a"]) @ p["b"],
        lambda p, x: jnp.tanh(x @ p["w"]) * (x @ p["a"] @ p["b"]),
    ],
    ids=["a bottleneck", "a factorized layer"],
)
def test_other_narrow_layers_are_quantized(model):
    assert in_fp8(fp8.quantize_params(model, RANK_8, X)) == {"w", "a", "b"}


ADAPTED = {
    "with biases": lambda p, x: x @ p["w"] + ((x @ p["a"] + 1) @ p["b"] + x[0, :1]),
    "added to a slice": lambda p, x: (x @ p["w"]).at[:8].add(x[:8] @ p["a"] @ p["b"]),
    "as one matrix": lambda p, x: x @ p["w"] + x @ (p["a"] @ p["b"]),
}


@pytest.mark.parametrize("form", ADAPTED)
def test_other_forms_of_adapter(form):
    assert in_fp8(fp8.quantize_params(ADAPTED[form], RANK_8, X)) == {"w"}


def test_narrow_layers_on_a_residual_are_no_adapters():
    def model(p, x):
        x = x @ p["first"]
        x += (jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"] + x @ p["beside"]
        x += x @ p["u"] @ p["v"]
        return x + jnp.tanh(x) @ p["last"]

    square = dict.fromkeys(["first", "beside", "last"], (D, D))
    params = weights(**square, gate=(D, 8), up=(D, 8), down=(8, D), u=(D, 8), v=(8, D))
    assert in_fp8(fp8.quantize_params(model, params, X)) == set(params)


def beam_search(p, x):
    def step(beams, _):
        tokens, scores, state = beams
        state += p["table"][tokens] @ p["w"]
        scores, best = lax.top_k((state @ p["head"] + scores[:, None]).ravel(), len(x))
        return (best % 10, scores, state[best // 10]), best

    return lax.scan(step, (TOKENS % 10, x[:, 0], x), length=3)[1]


@pytest.mark.parametrize(
    "model",
    [
        lambda p, x: lax.top_k(jnp.tanh(x @ p["w"]) @ p["head"], 5),
        lambda p, x: jnp.where((h := x @ p["w"]) >= x, h, 0) * (x @ p["head"]).sum(),
        jax.grad(lambda p, x: ((x @ p["w"]).max(0) @ p["head"]).sum() ** 2, 1),
    ],
    ids=["a classifier's top five", "a threshold", "a max-pool's gradient"],
)
def test_other_choices_are_no_routers(model):
    assert in_fp8(fp8.quantize_params(model, weights(w=(D, D), head=(D, 10)), X)) == {"w", "head"}


def test_a_beam_search_has_a_head_and_no_router():
    params = weights(table=(10, D), w=(D, D), head=(D, 10))
    assert in_fp8(fp8.quantize_params(beam_search, params, X)) == {"w"}
    chosen = fp8.quantize_params(beam_search, params, X, where=lambda c: "vocab" in c.reason)
    assert in_fp8(chosen) == {"head"}


UNTIED = weights(table=(100, D), w=(D, D), head=(D, 100))


@pytest.mark.parametrize(
    ("model", "params", "x", "paths"),
    [
        (models.dense_mixture, MIXTURE, X, {"a", "b"}),
        (models.separate_lora, LORA, X, {"w", "a", "b"}),
        (lambda p, ids: p["table"][ids] @ p["w"] @ p["head"], UNTIED, TOKENS, {"w", "head"}),
        (lambda p, x: p["w"] @ x.T.T, weights(w=(16, 16)), X, {"w"}),
    ],
    ids=["a router", "an adapter", "a head", "a matrix that mixes tokens"],
)
def test_a_tree_from_earlier_defaults_is_upgraded_as_it_was(model, params, x, paths):
    stored = fp8.quantize_params(model, params, x, where=lambda c: c.path in paths)
    # No array had an offset then.
    stored |= {p: fp8.Fp8Array(stored[p].data, stored[p].scale, stored[p].block) for p in paths}

    def as_it_was_stored(q):
        order = sorted(range(q.ndim), key=lambda axis: q.block[axis] is None)
        return {"data": q.data.transpose(order), "scale": q.scale.transpose(order)}

    restored = stored | {path: as_it_was_stored(stored[path]) for path in paths}
    upgraded = fp8.upgrade(restored, model, jax.eval_shape(lambda: params), x)
    assert in_fp8(upgraded) == paths != in_fp8(fp8.quantize_params(model, params, x))
    jax.tree.map(np.testing.assert_array_equal, dequantized(upgraded), dequantized(stored))


def test_a_candidate_tells_the_default():
    seen = {}

    def where(candidate):
        seen[candidate.path] = candidate.default, candidate.reason
        return candidate.default and candidate.path != "w"

    assert in_fp8(fp8.quantize_params(tied, TIED, TOKENS, where=where)) == {"v"}
    assert seen["v"] == seen["w"] == (True, "")
    assert seen["table"][0] is False and "tied table" in seen["table"][1]


def test_where_may_take_what_the_default_leaves():
    params = fp8.quantize_params(tied, TIED, TOKENS, where=lambda c: c.path != "w")
    assert in_fp8(params) == {"table", "v"}
    with pytest.raises(TypeError, match="where must be a function"):
        fp8.quantize_params(tied, TIED, TOKENS, where={"w"})


@pytest.mark.parametrize("turned", [False, True])
def test_a_head_that_is_a_copy_of_the_table_stays_wide(turned):
    def model(p, tokens):
        return p["table"][tokens] @ (p["head"] if turned else p["head"].T)

    table = TIED["table"]
    params = {"table": table, "head": table.T if turned else table.copy()}
    assert not in_fp8(fp8.quantize_params(model, params, TOKENS))


LOOKUPS = {
    "indexed": lambda p, tokens: p["table"][tokens],
    "taken": lambda p, tokens: jnp.take(p["table"], tokens, 0) * 2,
    "cast first": lambda p, tokens: p["table"].astype(jnp.bfloat16)[tokens],
    "flax": lambda p, tokens: nn.Embed(4096, D, dtype=jnp.bfloat16).apply(
        {"params": {"embedding": p["table"]}}, tokens
    ),
    "sliced": lambda p, tokens: lax.dynamic_slice_in_dim(p["table"], tokens[1], 1),
    "in a loop": lambda p, tokens: lax.map(lambda token: p["table"][token], tokens),
}


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8", "tensorwise"])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_lookup_tables_on_request(lookup, recipe):
    model, params = LOOKUPS[lookup], weights(table=(4096, D))
    assert not in_fp8(fp8.quantize_params(model, params, TOKENS, where=lambda c: True))
    params8 = fp8.quantize_params(model, params, TOKENS, recipe=recipe, lookup_tables=True)
    assert params8["table"].scale.shape == (4096, 1)
    rewritten = fp8.rewrite(model, strict=True)
    rows = run_on_kernels(jax.jit(rewritten), params8, TOKENS)
    np.testing.assert_array_equal(bits(rows), bits(model(dequantized(params8), TOKENS)))
    memory = jax.jit(rewritten).lower(params8, TOKENS).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * D / 4


def test_a_lookup_looks_back_along_one_path(monkeypatch):
    def model(p, x):
        y = x[:4]
        for _ in range(16):
            y = y * y
        return y[:2] + (x @ p["w"])[:2]

    asked = Mock(wraps=lookback._is_fp8_table)
    monkeypatch.setattr(lookback, "_is_fp8_table", asked)
    fp8.explain(model)(fp8.quantize_params(model, TIED, X), X)
    assert 0 < asked.call_count <= 20
