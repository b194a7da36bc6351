"""The batch server, on a small random model."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from examples import llama_model, quantizing, server
from tests.support import compilations
from tests.support.tiny_models import SETTINGS, write_chat_model

CONFIG = llama_model.Config.from_json(SETTINGS)
TEXT = np.random.default_rng(0).integers(0, 256, 300).tolist()
PROMPTS = [TEXT[:70], TEXT[70:71], TEXT[80:97], TEXT[100:230], TEXT[240:245], TEXT[:33]]


@pytest.fixture(scope="module")
def params():
    wide = {name: jnp.asarray(5 * x) for name, x in llama_model.random_tensors(SETTINGS).items()}
    return quantizing.quantize(CONFIG, wide, "float32")


def test_each_sequence_gets_the_tokens_that_it_would_alone(params):
    # Too few pages for all at once, so later ones wait and then take stale pages.
    served = server.Server(CONFIG, params, "float32", batch=3, context=160, pages=14)
    alone = [next(served.serve([prompt], 12))[1] for prompt in PROMPTS]
    ends = {alone[0][73], alone[2][24]}
    with compilations() as seen:
        together = dict(served.serve(PROMPTS, 12, ends))
    assert not seen and list(together) != sorted(together)
    for number, (prompt, tokens) in enumerate(zip(PROMPTS, alone, strict=True)):
        before = list(itertools.takewhile(lambda x: x not in ends, tokens[len(prompt) :]))
        assert together[number] == tokens[: len(prompt) + len(before) + 1]
    assert len({token for tokens in alone for token in tokens[-12:]}) > 12

    whole = jax.jit(fp8.rewrite(functools.partial(llama_model.forward, CONFIG)))
    logits, _ = whole(
        params, np.array(alone[3]), 0, llama_model.empty_cache(CONFIG, 142, "float32")
    )
    chosen = logits[np.arange(129, 141), np.array(alone[3][130:])]
    assert (logits[129:141].max(-1) - chosen < 0.05 * logits.std()).all()


def test_a_step_reads_its_pages_where_they_lie(params):
    served = server.Server(CONFIG, params, "float32", batch=2, context=4096, pages=512)
    args = params, *served._inputs([], 2, 1), served._pools
    report = fp8.explain(functools.partial(server.step, CONFIG))(*args)
    assert report.kernel_share == 1 and not report.copies and not report.unfused_attention
    memory = served._step.lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < served._pools[0][0].size / 2
    with pytest.raises(ValueError, match="prompt 1 has 4090 tokens.*at most 4096"):
        next(served.serve([[1], [1] * 4090], 10))


def test_the_command(tmp_path, capsys):
    server.main([write_chat_model(tmp_path), "Hello", "Hi", "--tokens=3"])
    lines = capsys.readouterr().out
    assert "[0] Hello" in lines and "[1] Hi" in lines
