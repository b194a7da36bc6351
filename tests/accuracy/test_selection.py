"""Which weights `quantize_params` takes."""

from unittest.mock import Mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fp8 as fp8
from jax_fp8.rewriter import sources
from tests.accuracy import models
from tests.accuracy.models import LORA, MIXTURE, TIED, TOKENS, D, X, in_fp8, tied, weights
from tests.optional import import_or_skip
from tests.support import bits, dequantized, run_on_kernels

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.mark.parametrize("model", models.MIXTURES)
def test_routers_stay_wide(model):
    assert in_fp8(fp8.quantize_params(model, MIXTURE, X)) == {"b"}
    assert in_fp8(fp8.quantize_params(model, MIXTURE, X, selection_version=1)) == {"a", "b"}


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
def test_a_head_that_is_sampled_from_is_no_router(sampler, vocabulary):
    params = weights(table=(vocabulary, D), w=(D, D), head=(D, vocabulary))

    def step(p, tokens):
        return SAMPLERS[sampler](jnp.tanh(p["table"][tokens] @ p["w"]) @ p["head"])

    def twice(p, tokens):
        return step(p, step(p, tokens))

    def looped(p, tokens):
        return lax.fori_loop(0, 3, lambda _, tokens: step(p, tokens), tokens)

    for model in step, twice, looped:
        assert in_fp8(fp8.quantize_params(model, params, TOKENS)) == {"w", "head"}


def test_adapters_stay_wide():
    assert in_fp8(fp8.quantize_params(models.separate_lora, LORA, X)) == {"w"}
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
    assert in_fp8(fp8.quantize_params(model, LORA, X)) == {"w", "a", "b"}


ADAPTED = {
    "with biases": lambda p, x: x @ p["w"] + ((x @ p["a"] + 1) @ p["b"] + x[0, :1]),
    "added to a slice": lambda p, x: (x @ p["w"]).at[:8].add(x[:8] @ p["a"] @ p["b"]),
    "as one matrix": lambda p, x: x @ p["w"] + x @ (p["a"] @ p["b"]),
}


@pytest.mark.parametrize("form", ADAPTED)
def test_other_forms_of_adapter(form):
    assert in_fp8(fp8.quantize_params(ADAPTED[form], LORA, X)) == {"w"}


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
        beam_search,
        lambda p, x: lax.top_k(jnp.tanh(x @ p["w"]) @ p["head"], 5),
        lambda p, x: jnp.where((h := x @ p["w"]) >= x, h, 0) * (x @ p["head"]).sum(),
        jax.grad(lambda p, x: ((x @ p["w"]).max(0) @ p["head"]).sum() ** 2, 1),
    ],
    ids=["a beam search", "a classifier's top five", "a threshold", "a max-pool's gradient"],
)
def test_other_choices_are_no_routers(model):
    params = weights(table=(10, D), w=(D, D), head=(D, 10))
    assert in_fp8(fp8.quantize_params(model, params, X)) == {"w", "head"}


@pytest.mark.parametrize(
    ("model", "params"), [(models.dense_mixture, MIXTURE), (models.separate_lora, LORA)]
)
def test_a_tree_stored_with_the_first_selection_restores(model, params, tmp_path):
    ocp = import_or_skip("orbax.checkpoint")
    stored = fp8.quantize_params(model, params, X, where=lambda c: True)
    target = fp8.quantize_params(model, jax.eval_shape(lambda: params), X, selection_version=1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "params", stored)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "params", target)
    assert in_fp8(restored) == set(params)
    jax.tree.map(np.testing.assert_array_equal, dequantized(restored), dequantized(stored))


def test_a_candidate_tells_the_default():
    seen = {}

    def where(candidate):
        seen[candidate.path] = candidate.default, candidate.reason
        return candidate.default and candidate.path != "w"

    assert in_fp8(fp8.quantize_params(tied, TIED, TOKENS, where=where)) == {"v"}
    assert seen["v"] == seen["w"] == (True, "")
    assert seen["table"][0] is False and "tied table" in seen["table"][1]


def test_a_filter_that_loses_the_default_is_told():
    with pytest.warns(UserWarning, match="also quantizes table.*c.default and") as caught:
        params = fp8.quantize_params(tied, TIED, TOKENS, where=lambda c: c.path != "w")
    assert in_fp8(params) == {"table", "v"} and caught[0].filename == __file__
    for where in (
        lambda c: True,
        lambda c: c.path == "table",
        lambda c: not c.default or c.path == "v",
    ):
        assert "table" in in_fp8(fp8.quantize_params(tied, TIED, TOKENS, where=where))


@pytest.mark.parametrize("turned", [False, True])
def test_a_head_that_is_a_copy_of_the_table_is_told(turned):
    def model(p, tokens):
        return p["table"][tokens] @ (p["head"] if turned else p["head"].T)

    table = TIED["table"]
    params = {"table": table, "head": table.T if turned else table.copy()}
    with pytest.warns(UserWarning, match="head is a copy of the table table.*calibration="):
        assert in_fp8(fp8.quantize_params(model, params, TOKENS)) == {"head"}
    with pytest.warns(UserWarning, match="head is a copy"):
        fp8.quantize_params(model, params, TOKENS, where=lambda c: c.default)
    fp8.quantize_params(model, params | {"head": params["head"].at[5, 5].add(1)}, TOKENS)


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

    asked = Mock(wraps=sources._is_fp8_table)
    monkeypatch.setattr(sources, "_is_fp8_table", asked)
    fp8.explain(model)(fp8.quantize_params(model, TIED, X), X)
    assert 0 < asked.call_count <= 20


def test_an_unknown_selection_is_refused():
    with pytest.raises(ValueError, match=r"selection_version must be one of \(1, 2\)"):
        fp8.quantize_params(tied, TIED, TOKENS, selection_version=3)
