"""transformers and compressed-tensors load what `save` exports, and give the same logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from examples.llama_model import Config, empty_cache, forward, random_tensors
from tests.support.optional import import_or_skip

torch = import_or_skip("torch")
transformers = import_or_skip("transformers")
import_or_skip("transformers.modeling_utils")  # The package itself imports almost nothing.
ct = import_or_skip("compressed_tensors.quantization")

pytestmark = pytest.mark.peers

PROMPT = [5, 17, 42, 8, 63, 21, 9]
SETTINGS = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "dtype": "float32",
}
# Relative to the largest logit: a few dozen roundings to each dtype's 24 and 8 bits.
TOLERANCES = {"float32": 2.0**-17, "bfloat16": 2.0**-5}


def wide_model(settings):
    """Rows and columns differ in size, so that a misplaced scale shows."""
    rng, params = np.random.default_rng(1), random_tensors(settings)
    for name in (name for name in params if "proj" in name):
        for shape in (-1, 1), (1, -1):
            count = params[name].shape[shape.index(-1)]
            params[name] *= np.exp2(np.sort(rng.uniform(-1, 1, count))).reshape(shape)
    return Config.from_json(settings), jax.tree.map(jnp.asarray, params)


def inputs(config):
    return jnp.array(PROMPT), jnp.array(0), empty_cache(config, len(PROMPT), "float32")


def quantized(config, params, **options):
    return fp8.quantize_params(
        functools.partial(forward, config), params, *inputs(config), **options
    )


def assert_served(folder, settings, params8, dtype="float32", activations="dynamic"):
    config = Config.from_json(settings)
    with jax.default_matmul_precision("highest"):
        step = jax.jit(fp8.rewrite(functools.partial(forward, config)))
        expected = np.asarray(step(params8, *inputs(config))[0])

    fp8.save(folder, params8, format="compressed-tensors", config=settings, activations=activations)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), output_loading_info=True
    )
    assert not any(report.values())
    assert model.model.layers[0].mlp.down_proj.weight.dtype == torch.float8_e4m3fn

    def error():
        with torch.no_grad():
            logits = model(torch.tensor([PROMPT])).logits[0].float().numpy()
        return np.abs(logits - expected).max() / np.abs(expected).max()

    if activations == "dynamic":
        # The reader rounds each layer's inputs to four significant bits, and nothing else differs.
        assert 2.0**-9 < error() < 2.0**-3
        model.apply(ct.disable_quantization)
    assert error() <= TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("recipe", "dtype", "activations"),
    [
        ("rowwise", "float32", "wide"),
        ("rowwise", "bfloat16", "wide"),
        ("tensorwise", "float32", "wide"),
        ("rowwise", "float32", "dynamic"),
        ("tensorwise", "float32", "dynamic"),
        ("blockwise", "float32", "dynamic"),
        ("mxfp8", "bfloat16", "dynamic"),
    ],
)
def test_each_recipe(tmp_path, recipe, dtype, activations):
    config, params = wide_model(SETTINGS)
    params = quantized(config, params, where=lambda c: "head" in c.path)
    params = quantized(config, params, where=lambda c: "proj" in c.path, recipe=recipe)
    assert sum(isinstance(x, fp8.Fp8Array) for x in params.values()) == 8
    assert_served(tmp_path, SETTINGS, params, dtype, activations)


def test_layers_that_differ(tmp_path):
    config, params = wide_model(SETTINGS)
    params = quantized(config, params, where=lambda c: "down" in c.path, recipe="blockwise")
    params = quantized(config, params, where=lambda c: "self_attn" in c.path)
    assert sum(isinstance(x, fp8.Fp8Array) for x in params.values()) == 5
    assert_served(tmp_path, SETTINGS, params)


@pytest.mark.slow
def test_a_calibrated_model_with_a_tied_head(tmp_path):
    settings = SETTINGS | {"tie_word_embeddings": True}
    batches = np.random.default_rng(0).integers(0, 96, (2, 32)).tolist()
    config, params = wide_model(settings)
    calibration = [
        (jnp.array(x), jnp.array(0), empty_cache(config, 32, "float32")) for x in batches
    ]
    params8 = quantized(config, params, where=lambda _: True, calibration=calibration)
    assert isinstance(params8["model.embed_tokens.weight"], fp8.Fp8Array)
    assert_served(tmp_path, settings, params8)
