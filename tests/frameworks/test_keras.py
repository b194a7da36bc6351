"""The Keras example, on a tiny random Llama. `make test-frameworks` runs it."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import dequantized, launches
from tests.support.caches import assert_in_place

pytestmark = pytest.mark.frameworks

LAYERS, LENGTH = 2, 24
TOKENS = np.random.default_rng(0).integers(1, 256, (2, LENGTH), np.int32)
INPUTS = {"token_ids": TOKENS, "padding_mask": np.arange(LENGTH) < np.array([[5], [9]])}


@pytest.fixture(scope="module")
def example():
    return importlib.import_module("examples.keras_model")


@pytest.fixture(scope="module")
def model(example):
    example.keras.utils.set_random_seed(0)
    models = importlib.import_module("keras_hub").models
    backbone = models.LlamaBackbone(256, LAYERS, 4, 64, 128, 2, dtype="float32")
    model = models.LlamaCausalLM(backbone, preprocessor=None)
    model.compile(sampler="greedy")
    return model


def test_generate_step(example, model):
    generate, weights = example.generator(model, INPUTS)
    step = example.stateless(model, model.generate_step)
    with launches() as seen:
        tokens = np.asarray(generate(weights, INPUTS)["token_ids"])
    np.testing.assert_array_equal(tokens, jax.jit(step)(dequantized(weights), INPUTS)["token_ids"])
    assert seen["attention_stream"] == LAYERS * (LENGTH - 5)
    report = fp8.explain(step)(weights, INPUTS)
    assert report.kernel_share > 0.99 and not report.unfused_attention
    assert {dot.source.split(":")[0] for dot in report.dots} == {example.__file__}
    assert any("query/kernel" in dot.name for dot in report.dots)


def test_an_fp8_cache_is_written_in_place(example, model):
    call = example.stateless(model, model.call_with_cache)

    def step(cache, weights, tokens, index):
        logits, _, cache = call(weights, tokens, cache, index)
        return cache, logits

    weights, wide = example.generator(model, INPUTS)[1], jnp.zeros((2, LAYERS, 2, 4096, 2, 16))
    cache = fp8.quantize_cache(wide, step, wide, weights, TOKENS[:, :1], 0)
    cache, logits = jax.jit(fp8.rewrite(step, strict=True))(cache, weights, TOKENS, 0)
    expected = step(wide, dequantized(weights), TOKENS, 0)[1]
    assert np.linalg.norm(logits - expected) < 0.03 * np.linalg.norm(expected)
    assert_in_place(step, cache, weights, TOKENS[:, :1], jnp.int32(LENGTH), size=wide[0, 0, 0].size)
