"""The Llama example's chat, on a small random model."""

import functools
import io
import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from examples import chat, llama, llama_model, quantizing
from examples.chat_template import ChatTemplate
from tests.support import compilations, launches
from tests.support.tiny_models import SETTINGS, TEMPLATE, write_chat_model

CONFIG = llama_model.Config.from_json(SETTINGS)


@pytest.fixture
def model(tmp_path):
    return write_chat_model(tmp_path)


def test_any_prompt_takes_the_same_two_programs():
    tensors = {name: jnp.asarray(5 * x) for name, x in llama_model.random_tensors(SETTINGS).items()}
    decoder = chat.Decoder(CONFIG, tensors, 200, "float32", fp8_cache=False)
    text = np.random.default_rng(0).integers(0, 256, 200).tolist()
    # Each shares some of the cache with the one before. The last fills it.
    prompts = [text[:1], text[:64], text[:65], text[:40] + text[:100], text[:30], text[:198]]
    with compilations() as seen:
        answers = [list(itertools.islice(decoder.generate(prompt), 5)) for prompt in prompts]
    assert not seen and list(map(len, answers)) == [5, 5, 5, 5, 5, 3]
    whole = jax.jit(functools.partial(llama_model.forward, CONFIG))
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = np.resize(prompt + answer, 256)
        logits, _ = whole(tensors, tokens, 0, llama_model.empty_cache(CONFIG, 256, "float32"))
        assert logits.argmax(-1)[len(prompt) - 1 :][: len(answer)].tolist() == answer


def test_a_conversation(model, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n\nno\nAnd then?\n" + "long " * 10))
    with launches() as seen:
        llama.main([model, "--chat", "--tokens=4", "--context=100"])
    errors = capsys.readouterr().err
    assert "8 in FP8" in errors and "the oldest turn is forgotten" in errors
    assert "error: the model's chat template" in errors and "cut off; raise --tokens" in errors
    counts = re.findall(r"\[(\d+) tokens of prompt in .* then 3 at [\d.]+ tokens a second]", errors)
    assert len(counts) == 3 and int(counts[0]) == len("^[user]Hello\n[assistant]") < int(counts[1])
    assert seen["write"] and seen["attention_stream"] and seen["stream_nk"]


def test_an_answer_streams_whole_characters_and_stops_at_the_end(model, capsys):
    tokenizer, shown = llama.load_tokenizer(model), []

    class Scripted:
        capacity = 100

        def generate(self, prompt):
            for token in tokenizer.encode("aé!b").ids:
                yield token
                shown.append(capsys.readouterr().out)

    chat.Chat(Scripted(), tokenizer, ChatTemplate(model), tokenizer.encode("!").ids).answer("Hi", 9)
    assert shown == ["a", "", "é"] and capsys.readouterr().out == "\n"


def test_calibration_takes_the_head_too(model):
    params = fp8.load(model, "float32")
    batches = quantizing.calibration_batches(lambda text: list(text.encode()))
    assert sum(map(len, batches)) == quantizing.CALIBRATION_TOKENS
    quantized = quantizing.quantize(CONFIG, params, "float32", batches[:1])
    assert isinstance(quantized["lm_head.weight"], fp8.Fp8Array)


def test_a_template_in_its_own_file(model, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text("{}")
    with pytest.raises(SystemExit, match="has no chat template"):
        llama.main([model, "--chat"])
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    assert ChatTemplate(model).render([{"role": "user", "content": "é"}]) == "[user]é\n[assistant]"


@pytest.mark.parametrize(
    ("prompt", "message"), [("no", "template says: not that"), ("x" * 99, "raise --context")]
)
def test_messages_that_cannot_be_answered(model, prompt, message):
    with pytest.raises(SystemExit, match=message):
        llama.main([model, "--chat", "--context=64", "--prompt", prompt])


def test_the_generation_config_lists_the_end_tokens(model, tmp_path, capsys):
    arguments = [model, "--prompt=Hi", "--tokens=3"]
    llama.main(arguments)
    assert capsys.readouterr().out != "Hi\n"
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(256)]}))
    llama.main(arguments)
    assert capsys.readouterr().out == "Hi\n"


def test_layers_are_quantized_as_they_are_read(model, monkeypatch):
    expected = quantizing.quantize(CONFIG, fp8.load(model), "float32")
    load, results = fp8.load, []
    monkeypatch.setattr(fp8, "load", lambda *a, **k: results.append(load(*a, **k)) or results[0])
    params = llama.load_params(model, SETTINGS, None, "float32", "nearest")
    assert sum(isinstance(x, fp8.Fp8Array) for x in results[0].values()) == 7
    for name, array in params.items():
        np.testing.assert_array_equal(array, expected[name])
