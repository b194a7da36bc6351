"""The demo, on a small model with random weights."""

import huggingface_hub
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

from examples import gpt2
from examples.gpt2_model import Config
from tests.support import launches

SMALL = Config(layers=2, heads=2, width=256, vocabulary=256, positions=512)
WEIGHTS, TOKENS = gpt2.random_weights(SMALL), list(range(40, 52))


@pytest.mark.parametrize("stacked", [False, True], ids=["loop", "scan"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_every_layer_runs_on_the_kernels(stacked, dtype):
    exact = gpt2.Model(WEIGHTS, jnp.float32, stacked, quantized=False).log_probabilities(TOKENS)
    model = gpt2.Model(WEIGHTS, dtype, stacked, quantized=True)
    assert 0 < (jnp.exp(exact) * (exact - model.log_probabilities(TOKENS))).sum(-1).mean() < 1e-3
    with launches() as seen:
        model.generate(TOKENS[:1], 3)
    steps = 3 * SMALL.layers
    # Only the empty cache's arrays. New vectors are quantized as they are written.
    assert seen.pop("quantize", 0) <= 2 * SMALL.layers
    assert seen.pop("rows") == 2 * steps + 3  # The norms.
    # The head, and the token's row of it.
    assert (seen.pop("stream_nk"), seen.pop("dequantize")) == (3, 3)
    assert seen == {"stream_kn": 4 * steps, "attention_stream": steps, "write": 2 * steps}


@pytest.mark.parametrize("stacked", [False, True], ids=["loop", "scan"])
def test_the_cache_gives_what_one_pass_gives(stacked):
    model = gpt2.Model(WEIGHTS, jnp.float32, stacked, quantized=True)
    whole, _ = model.forward(model.params, *model.inputs(TOKENS, 16))
    _, cache = model.forward(model.params, *model.inputs(TOKENS[:-1], 16))
    last, _ = model.forward(model.params, jnp.array(TOKENS[-1:]), cache, jnp.int32(11))
    assert_allclose(last[0], whole[-1], atol=1e-5)


@pytest.mark.slow
def test_a_failed_download_says_so_and_runs_on_random_weights(monkeypatch, capsys):
    def offline(*_):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr(gpt2, "Config", lambda: SMALL)
    monkeypatch.setattr("sys.argv", ["gpt2", "--tokens=2", "--rounds=1"])
    gpt2.main()
    output = capsys.readouterr().out
    assert "Could not download openai-community/gpt2 (OSError: no network)" in output
    assert "SEEDED RANDOM WEIGHTS" in output and output.count("FP8 in bf16") == 2
