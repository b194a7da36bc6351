"""transformers and compressed-tensors load what `save` exports, and give the same logits."""

import fnmatch
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from examples import quantizing
from examples.llama_model import Config, empty_cache, forward, random_tensors
from tests.optional import import_or_skip

torch = import_or_skip("torch")
transformers = import_or_skip("transformers")
import_or_skip("transformers.modeling_utils")  # The package itself imports almost nothing.
import_or_skip("compressed_tensors")

PROMPT = [5, 17, 42, 8, 63, 21, 9]
SETTINGS = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 256,
    "intermediate_size": 320,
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


def assert_served(folder, settings, params8, dtype="float32"):
    config = Config.from_json(settings)
    with jax.default_matmul_precision("highest"):
        step = jax.jit(fp8.rewrite(functools.partial(forward, config)))
        expected = np.asarray(step(params8, *inputs(config))[0])

    fp8.save(folder, params8, format="compressed-tensors", config=settings)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), output_loading_info=True
    )
    assert not any(report.values())
    assert model.model.layers[0].mlp.down_proj.weight.dtype == torch.float8_e4m3fn
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT])).logits[0].float().numpy()
    bound = TOLERANCES[dtype] * np.abs(expected).max()
    np.testing.assert_allclose(logits, expected, rtol=0, atol=bound)


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        ("rowwise", "float32"),
        ("rowwise", "bfloat16"),
        ("tensorwise", "float32"),
        ("blockwise", "float32"),
        ("mxfp8", "bfloat16"),
        (fp8.Recipe(*[fp8.Spec(block=(1, 64))] * 3), "float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "groups",
)
def test_each_recipe(tmp_path, recipe, dtype):
    params8 = quantized(*wide_model(SETTINGS), recipe=recipe, where=lambda _: True)
    assert isinstance(params8["lm_head.weight"], fp8.Fp8Array)
    assert_served(tmp_path, SETTINGS, params8, dtype)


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
    params8 = quantizing.quantize(*wide_model(settings), "float32", batches)
    assert isinstance(params8["model.embed_tokens.weight"], fp8.Fp8Array)
    assert_served(tmp_path, settings, params8)


SMALL = {key: SETTINGS[key] for key in SETTINGS if key != "model_type"} | {"num_hidden_layers": 2}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "image_size": 28}
MULTIMODAL = {
    "text_config": SMALL | {"head_dim": 32},
    "vision_config": TOWER | {"num_hidden_layers": 1, "patch_size": 14},
    "mm_tokens_per_image": 4,
}
EXPERTS = SMALL | {"num_local_experts": 3}
T5 = {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}
CTRL = {"vocab_size": 96, "n_embd": 64, "dff": 128, "n_layer": 1, "n_head": 4}
AUTO_CLASSES = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "blocks"),
    [
        ("gemma3", MULTIMODAL, {"language*_proj*": (1, None)}),
        ("gemma3", MULTIMODAL, {"language*0.mlp*": (1, None), "language*1.self*": (64, 64)}),
        ("gemma3", MULTIMODAL, {"vision*attn*": (1, None), "language*0.self*": None}),
        ("gpt_neox", SMALL, {"*": (1, None)}),
        ("gpt_neox", SMALL, {"embed_out*": (1, None), "*.mlp.*": None}),
        ("mixtral", EXPERTS, {"*": (1, None)}),
        ("mixtral", EXPERTS, {"*.1.*.experts.*": (1, None), "*.self_attn.*": (64, 64)}),
        # Tied heads, tables and routers under names of their own.
        ("bert", SMALL, {"*.layer.*": (1, None)}),
        ("biogpt", SMALL, {"*.layers.*": (1, None)}),
        ("t5", T5, {"*": (1, None)}),
        ("granitemoe", EXPERTS, {"*": (1, None)}),
        ("ctrl", CTRL, {"*": (1, None)}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*are written dequantized")
def test_other_models(tmp_path, model_type, settings, blocks):
    """Against the same model with dequantized weights."""
    auto = getattr(transformers, AUTO_CLASSES.get(model_type, "AutoModelForCausalLM"))
    wide, exported = tmp_path / "wide", tmp_path / "fp8"
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(model_type, **settings)).save_pretrained(
        wide
    )
    params = fp8.load(wide)
    for pattern, block in blocks.items():
        names = [name for name in fnmatch.filter(params, pattern) if params[name].ndim == 2]
        assert names
        params |= {name: fp8.quantize(params[name], block=block) for name in names}
    fp8.save(exported, params, format="compressed-tensors", config=wide)
    fp8.save(wide / "model.safetensors", {name: np.asarray(x) for name, x in params.items()})

    model, report = auto.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    assert any(weight.dtype == torch.float8_e4m3fn for weight in model.parameters())
    names = ["input_ids", "decoder_input_ids"] if model_type == "t5" else ["input_ids"]
    tokens = dict.fromkeys(names, torch.tensor([PROMPT]))
    with torch.no_grad():
        logits, expected = (each(**tokens).logits for each in (model, auto.from_pretrained(wide)))
    bound = TOLERANCES["float32"] * float(expected.abs().max())
    np.testing.assert_allclose(logits, expected, rtol=0, atol=bound)
