"""The Hugging Face example, on tiny random models. `make test-frameworks` runs it."""

import importlib
import itertools

import jax
import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import launches
from tests.support.tiny_models import write_byte_tokenizer

pytestmark = pytest.mark.frameworks

SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.1}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
DECODERS = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "qwen3": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 4},
    "gpt_neox": {},
}
PROMPT = [5, 9, 200, 31, 7, 77]


@pytest.fixture(scope="module")
def example():
    return importlib.import_module("examples.hugging_face")


def saved(example, folder, kind, model_type, **settings):
    example.torch.manual_seed(0)
    config = example.transformers.AutoConfig.for_model(model_type, **SIZES, **settings)
    model = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    model.save_pretrained(folder)
    write_byte_tokenizer(folder)
    return model


def assert_generates(example, folder, model):
    call, wide, config = example.load(str(folder), example.transformers.AutoModelForCausalLM)
    step = example.decoder(call, config, 300)
    params, cache = example.in_fp8(step, wide)
    assert all(keys.offset is not None for keys, _ in cache)
    report = fp8.explain(step)(params, np.int32([[0]]), np.int32(0), cache)
    assert report.kernel_share > 0.99 and report.fp8_share > 0.8
    assert not (report.unfused_attention or report.widenings or report.copies)
    layers = [dot for dot in report.dots if "e3m4" in dot.formats and "weight" in dot.name]
    assert layers and not any("/torch" in dot.source for dot in report.dots)

    jitted = jax.jit(fp8.rewrite(step, strict=True), donate_argnums=3)
    with launches() as seen:
        tokens = list(itertools.islice(example.generate(jitted, params, cache, PROMPT), 5))
    assert seen["attention_stream"] + seen["attention_blocked"] == 5 * 2
    logits = model(example.torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].numpy()
    assert (logits.max(-1) - logits[range(5), tokens] < 0.2 * logits.std()).all()
    return params


@pytest.mark.parametrize("model_type", DECODERS)
def test_a_wide_checkpoint_generates(example, tmp_path, model_type):
    kind = example.transformers.AutoModelForCausalLM
    model = saved(example, tmp_path, kind, model_type, **DECODERS[model_type])
    assert_generates(example, tmp_path, model)


def test_an_fp8_checkpoint_generates(example, tmp_path):
    model = saved(example, tmp_path, example.transformers.AutoModelForCausalLM, "qwen3", **GROUPED)
    tensors = {
        name: fp8.quantize(x, block=(1, None)) if "_proj" in name else x
        for name, x in fp8.load(tmp_path).items()
    }
    fp8.save(tmp_path, tensors, format="compressed-tensors", config=tmp_path)
    model.load_state_dict({name: example.torch.tensor(np.array(x)) for name, x in tensors.items()})
    _, params, _ = example.load(str(tmp_path), example.transformers.AutoModelForCausalLM)
    name = "model.layers.1.mlp.up_proj.weight"
    np.testing.assert_array_equal(params[name].data, tensors[name].data)
    assert assert_generates(example, tmp_path, model)[name].data.dtype == tensors[name].data.dtype


def test_an_embedding_model(example, tmp_path):
    model = saved(example, tmp_path, example.transformers.AutoModel, "bert")
    tokens = np.random.default_rng(0).integers(0, 256, (3, 20), np.int32)
    mask = np.int32(np.arange(20) < np.array([[20], [7], [1]]))
    hidden = model(*map(example.torch.tensor, (tokens, mask))).last_hidden_state.numpy()
    sums = (hidden * mask[..., None]).sum(1)
    call, wide, _ = example.load(str(tmp_path), example.transformers.AutoModel)
    embed = example.embedder(call)
    params = fp8.quantize_params(embed, wide, tokens, mask, recipe="e3m4")
    with launches() as seen:
        vectors = np.asarray(jax.jit(fp8.rewrite(embed, strict=True))(params, tokens, mask))
    assert seen["attention_blocked"] == 2
    assert fp8.explain(embed)(params, tokens, mask).kernel_share == 1
    assert ((vectors * sums).sum(-1) / np.linalg.norm(sums, axis=-1) > 0.999).all()


def test_the_commands(example, tmp_path, capsys):
    saved(example, tmp_path, example.transformers.AutoModelForCausalLM, "llama", **GROUPED)
    example.main(["generate", str(tmp_path), "Hello", "--tokens=3"])
    output, errors = capsys.readouterr()
    assert output.startswith("Hello") and "multiply-adds are on the kernels" in errors
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "_"}')
    example.main(["embed", str(tmp_path), "A cat", "A dog"])
    assert capsys.readouterr().out.startswith(" 1.000  A cat\n")
