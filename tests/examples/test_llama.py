"""The example, on small random models in the released layouts, against transformers."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import jax_fp8 as fp8
from examples import llama
from examples.chat_template import ChatTemplate
from examples.llama_model import Config, empty_cache, forward
from tests.support import launches, run_on_kernels
from tests.support.checkpoint_files import quantization, write
from tests.support.optional import import_or_skip

torch = import_or_skip("torch")
transformers = import_or_skip("transformers")
import_or_skip("transformers.modeling_utils")  # The package itself imports almost nothing.
save_file = import_or_skip("safetensors.torch").save_file

pytestmark = pytest.mark.peers

PROMPT = [5, 17, 42, 8, 63, 21, 9]
SIZES = {
    "vocab_size": 96,
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "eos_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CHANNELS = quantization(
    "compressed-tensors", config_groups={"group_0": {"weights": {"strategy": "channel"}}}
)
# The model's settings, its quantization, its scales' name, and the block that each covers.
MODELS = {
    "qwen3": (
        {"head_dim": 32, "tie_word_embeddings": True, "rope_theta": 1e6},
        quantization(weight_block_size=[128, 128]),
        "_scale_inv",
        (128, 128),
    ),
    "llama": ({"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE}, CHANNELS, "_scale", (1, 512)),
    "qwen2": ({"rope_theta": 1e4}, quantization(), "_scale", (512, 512)),
}


def quantize_in_place(weight, block):
    """The codes and scales. The weight becomes their product."""
    data = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
    scale = torch.empty([-(-n // size) for n, size in zip(weight.shape, block, strict=True)])
    for at in np.ndindex(scale.shape):
        part = tuple(slice(i * size, (i + 1) * size) for i, size in zip(at, block, strict=True))
        scale[at] = weight[part].abs().max() / 448
        data[part] = (weight[part] / scale[at]).to(data.dtype)
        weight[part] = data[part].float() * scale[at]
    return data, scale


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    """A folder, and the transformers model with its dequantized weights."""
    settings, quantized, suffix, block = MODELS[request.param]
    settings = {"model_type": request.param, **SIZES, **settings}
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    torch.manual_seed(0)
    weights, scales = {}, {}
    for name, parameter in model.named_parameters():
        parameter.normal_(mean=1.0 if "norm" in name else 0.0, std=0.1)
        if name.endswith("_proj.weight"):
            weights[name], scales[name + suffix] = quantize_in_place(parameter, block)
        else:
            weights[name] = parameter.bfloat16()
            parameter.copy_(weights[name])
    folder = tmp_path_factory.mktemp(request.param)
    write(folder, weights, scales, config=settings | quantized, save=save_file)
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(SIZES["vocab_size"])}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, model


# Relative to the largest logit: a few dozen roundings to each dtype's 24 and 8 bits.
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2.0**-17), ("bfloat16", 2.0**-5)])
def test_logits(checkpoint, dtype, tolerance):
    folder, model = checkpoint
    config = Config.from_json(json.loads((folder / "config.json").read_text()))
    step = functools.partial(forward, config)
    args = fp8.load(folder, dtype), jnp.array(PROMPT), jnp.array(0), empty_cache(config, 12, dtype)

    with jax.default_matmul_precision("highest"):
        logits, _ = run_on_kernels(jax.jit(fp8.rewrite(step, strict=True)), *args)

    assert sum(dot.fused for dot in fp8.explain(step)(*args).dots) == (7 + 2) * config.layers
    expected = model(torch.tensor([PROMPT])).logits[0].numpy()
    bound = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(logits.astype(np.float32), expected, rtol=0, atol=bound)


def test_generated_text(checkpoint, capsys):
    folder, model = checkpoint
    tokens = list(PROMPT)
    for _ in range(6):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    words = [f"w{token}" for token in tokens]
    prompt = " ".join(words[: len(PROMPT)])
    arguments = [str(folder), "--prompt", prompt, "--tokens", "6", "--dtype", "float32"]
    llama.main([*arguments, "--cache", "wide"])
    assert capsys.readouterr().out.split() == words
    with launches() as seen:
        llama.main(arguments)
    assert len(capsys.readouterr().out.split()) == len(words)
    # Each step writes each layer's keys and values, in a call each. Two warm up.
    # Finding the offsets takes two more, which end before the last values.
    writes = 2 * model.config.num_hidden_layers
    assert seen["write"] == (2 + 6) * writes + 2 * (writes - 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"rope_scaling": {"type": "yarn"}}, "'yarn'"),
        ({"use_sliding_window": True}, "only full attention"),
    ],
)
def test_other_architectures_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Config.from_json({"model_type": "qwen2", **SIZES, **settings})


UNSCALED = {"rope_type": "default"}


@pytest.mark.parametrize(
    ("settings", "own_head"),
    [
        ({"model_type": "qwen3"}, True),
        ({"model_type": "llama", "rope_scaling": LLAMA3_ROPE, "rope_parameters": UNSCALED}, True),
        ({"model_type": "llama", "tie_word_embeddings": True}, True),
        ({"model_type": "llama", "tie_word_embeddings": True}, False),
    ],
    ids=["qwen3's head size", "two rotary settings", "a head of its own", "a tied head"],
)
def test_a_folder_is_read_as_transformers_reads_it(tmp_path, settings, own_head):
    settings = SIZES | settings
    untied = json.loads(json.dumps(settings | {"tie_word_embeddings": False}))
    torch.manual_seed(0)
    random = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**untied)
    )
    weights = {n: 5 * x for n, x in random.state_dict().items() if own_head or "lm_head" not in n}
    write(tmp_path, weights, config=settings, save=save_file)
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        expected = model(torch.tensor([PROMPT])).logits[0].numpy()

    config = Config.from_json(settings)
    args = fp8.load(tmp_path), jnp.array(PROMPT), jnp.array(0), empty_cache(config, 7, "float32")
    logits, _ = jax.jit(functools.partial(forward, config))(*args)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=2.0**-13 * np.abs(expected).max())


TEMPLATE = """{{ bos_token }}{{ tools is none }} {{ documents is none }}
{% for message in messages %}
{% generation %}
{{ message | tojson }} {{ [1] | tojson(indent=1) }}
{% endgeneration %}
{% endfor %}{{ eos_token }}"""


@pytest.mark.parametrize("extra", [{}, {"added_tokens_decoder": {}}])
def test_chat_templates_are_rendered_as_transformers_renders_them(tmp_path, extra):
    Tokenizer(models.WordLevel({"w": 0}, "w")).save(str(tmp_path / "tokenizer.json"))
    settings = {"chat_template": "stale", "bos_token": "<old>", **extra}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    special = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(special))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    messages = [{"role": "user", "content": "<b>é & 'ü'</b>"}]

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert ChatTemplate(str(tmp_path)).render(messages) == expected
    assert messages[0]["content"] in expected and "True True" in expected
