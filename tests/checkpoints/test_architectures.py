"""Tiny random models of many architectures, exported and then opened by transformers.

Each gives the logits of the same model with dequantized weights, or `save` refuses it.
"""

import fnmatch
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import jax_fp8 as fp8
from jax_fp8._src.checkpoints.architectures import EXPERTS, KEEP_NAMES
from tests.support import E4M3FN, f64
from tests.support.optional import import_or_skip

torch = import_or_skip("torch")
transformers = import_or_skip("transformers")
import_or_skip("transformers.modeling_utils")  # The package itself imports almost nothing.
ct = import_or_skip("compressed_tensors.quantization")

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:.*are written dequantized")]

TOKENS = torch.tensor([[5, 17, 42, 8, 63, 21, 9]])
PIXELS = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))

CORE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
CORE |= {"num_hidden_layers": 2}
TEXT = CORE | {"vocab_size": 96, "num_key_value_heads": 4, "pad_token_id": 0}
HEADS = TEXT | {"head_dim": 16}
MOE = HEADS | {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
LOCAL, NUMBERED = MOE | {"num_local_experts": 3}, MOE | {"num_experts": 3}
ROUTED = MOE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
LATENT = ROUTED | {"q_lora_rank": 32, "kv_lora_rank": 16, "v_head_dim": 16, "head_dim": 8}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
IMAGE = CORE | {"image_size": 32, "patch_size": 8}
STAGES = {"depths": [1, 1], "image_size": 32}
SEQ2SEQ = {"vocab_size": 96, "d_model": 64, "encoder_layers": 2, "decoder_layers": 2}
SEQ2SEQ |= {"encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
SEES = {"text_config": HEADS, "vision_config": IMAGE, "image_token_index": 1}

# By the class of model that opens them.
MODELS = {
    "CausalLM": {
        **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "olmo2"], HEADS),
        **dict.fromkeys(["cohere", "starcoder2", "gpt_neox", "biogpt", "bloom", "helium"], HEADS),
        **dict.fromkeys(["mixtral", "phimoe", "granitemoe", "gpt_oss", "minimax_m2"], LOCAL),
        **dict.fromkeys(["qwen3_moe", "olmoe"], NUMBERED),
        "qwen2_moe": NUMBERED | {"shared_expert_intermediate_size": 32},
        "llama4_text": LOCAL | {"intermediate_size_mlp": 96},
        "glm4_moe": ROUTED,
        "deepseek_v3": LATENT,
        "falcon": TEXT,
        "opt": TEXT | {"ffn_dim": 96, "word_embed_proj_dim": 64},
        "ctrl": {"vocab_size": 96, "n_embd": 64, "dff": 128, "n_layer": 2, "n_head": 4},
        "gpt2": TEXT,
    },
    "MaskedLM": dict.fromkeys(["bert", "roberta", "distilbert", "electra", "nomic_bert"], TEXT),
    "Seq2SeqLM": {
        "t5": {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2},
        "bart": SEQ2SEQ,
    },
    "ImageClassification": {
        **dict.fromkeys(["vit", "beit", "vit_msn", "dinov2", "ijepa"], IMAGE),
        "swin": STAGES | {"embed_dim": 16, "num_heads": [2, 2], "window_size": 4},
        "convnext": STAGES | {"hidden_sizes": [16, 32], "num_stages": 2},
    },
    "ImageTextToText": {
        "gemma3": SEES | {"mm_tokens_per_image": 16},
        "llava": SEES | {"vision_feature_layer": -1},
    },
}
CASES = {kind: (task, sizes) for task in MODELS for kind, sizes in MODELS[task].items()}


def tiny(model_type):
    task, sizes = CASES[model_type]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    # Usual initializations are so small, or zero, that a wrong layer might not show.
    for parameter in (each for each in model.parameters() if each.ndim >= 2):
        parameter.data.normal_(std=0.1)
    return model


def logits(model, model_type):
    task, _ = CASES[model_type]
    inputs = {"pixel_values": PIXELS} if task == "ImageClassification" else {"input_ids": TOKENS}
    if task == "Seq2SeqLM":
        inputs["decoder_input_ids"] = TOKENS
    if task == "ImageTextToText":
        image = torch.ones(1, 16, dtype=torch.long)
        inputs = {"input_ids": torch.cat([image, TOKENS], 1), "pixel_values": PIXELS}
    with torch.no_grad():
        return model(**inputs).logits.numpy()


def quantized(x, block):
    """In NumPy, which compiles nothing. The scales differ, so that a misplaced one shows."""
    grid = [1 if size is None else -(-n // size) for n, size in zip(x.shape, block, strict=True)]
    scale = np.exp2(np.random.default_rng(0).uniform(-9, -7, grid)).astype(np.float32)
    return fp8.Fp8Array((np.asarray(x) * 256).astype(E4M3FN), scale, block)


def assert_exported(tmp_path, model_type, model, params):
    """`model` gave the names of `params`, and its config."""
    wide, exported = tmp_path / "wide", tmp_path / "fp8"
    model.config.save_pretrained(wide)
    fp8.save(exported, params, format="compressed-tensors", config=wide)
    dequantized = {name: f64(x).astype(x.dtype, order="C") for name, x in params.items()}
    save_file(dequantized, wide / "model.safetensors", {"format": "pt"})

    served, report = type(model).from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    assert any(weight.dtype == torch.float8_e4m3fn for weight in served.parameters())
    logits(served, model_type)  # It runs with FP8 activations too.
    served.apply(ct.disable_quantization)
    expected = logits(type(model).from_pretrained(wide), model_type)
    # A few dozen roundings to f32.
    bound = 2.0**-17 * np.abs(expected).max()
    np.testing.assert_allclose(logits(served, model_type), expected, rtol=0, atol=bound)


def checkpoint(tmp_path, model, blocks):
    """The tensors under the names that transformers saves, some of them in FP8."""
    model.save_pretrained(tmp_path / "saved")
    params = fp8.load(tmp_path / "saved")
    for pattern, block in blocks.items():
        # An expert's number is not a layer's.
        generic = {name: re.sub(r"(?<=experts\.)\d+", "n", name) for name in params}
        matches = [name for name in params if fnmatch.fnmatch(generic[name], f"{pattern}.weight")]
        names = [name for name in matches if params[name].ndim == 2]
        assert names
        params |= {name: quantized(params[name], block) for name in names}
    return params


ROWS = (1, None)
# What is quantized. The last leaves exceptions that only their names can describe.
EXTENTS = {"all": "*", "layers": "*.[0-9].*", "one layer": "*.1.*"}
# Their wide layers include some outside the numbered ones.
WIDE_OUTSIDE_LAYERS = {"nomic_bert"}
ALWAYS_REFUSED = {"gpt2", "dinov2"}


@pytest.mark.parametrize("extent", EXTENTS)
@pytest.mark.parametrize("model_type", CASES)
def test_exact_or_refused(tmp_path, model_type, extent):
    model = tiny(model_type)
    params = checkpoint(tmp_path, model, {EXTENTS[extent]: ROWS})
    needs_names = extent == "one layer" or (
        extent == "layers" and model_type in WIDE_OUTSIDE_LAYERS
    )
    if model_type in ALWAYS_REFUSED or (needs_names and model_type not in KEEP_NAMES):
        with pytest.raises(ValueError, match=f"cannot hold.* {model_type} model"):
            assert_exported(tmp_path, model_type, model, params)
    else:
        assert_exported(tmp_path, model_type, model, params)


@pytest.mark.parametrize(
    ("model_type", "blocks"),
    [
        ("gemma3", {"language*_proj": ROWS}),
        ("gemma3", {"vision*attn*": ROWS, "language*0.self*_proj": (None, None)}),
        ("llava", {"language*_proj": ROWS, "*lm_head": ROWS}),
        ("llava", {"vision*mlp*": ROWS}),
        ("gpt_neox", {"embed_out": ROWS, "*.mlp.*": (None, None)}),
        ("gpt_neox", {"embed_out": ROWS}),
        ("mixtral", {"*.1.*.experts.*": ROWS, "*.0.self_attn.*": ROWS}),
    ],
)
def test_other_parts(tmp_path, model_type, blocks):
    model = tiny(model_type)
    assert_exported(tmp_path, model_type, model, checkpoint(tmp_path, model, blocks))


@pytest.mark.parametrize("in_fp8", [True, False])
@pytest.mark.parametrize("model_type", [*sorted(CASES.keys() & EXPERTS), "gpt_oss"])
def test_stacked_experts(tmp_path, model_type, in_fp8):
    """From the model's own names and shapes, and not from a checkpoint's."""
    model = tiny(model_type)
    params = {name: x.numpy() for name, x in model.state_dict().items()}
    is_transposed = model_type in ("gpt_oss", "llama4_text")
    stacks = [name for name, x in params.items() if x.ndim == 3]
    assert stacks
    for name in stacks if in_fp8 else ():
        params[name] = quantized(params[name], (1, None, 1) if is_transposed else (1, 1, None))
    for name in fnmatch.filter(params, "*_proj*.weight"):
        params[name] = quantized(params[name], ROWS)
    assert_exported(tmp_path, model_type, model, params)

    written = fp8.load(tmp_path / "fp8")
    experts = [x for name, x in written.items() if ".experts." in name and "bias" not in name]
    assert {isinstance(x, fp8.Fp8Array) for x in experts} == {in_fp8 and model_type != "gpt_oss"}
    # The servers read checkpoints' names. Llama 4's have stacks only where they are wide.
    if model_type != "llama4_text":
        model.save_pretrained(tmp_path / "saved")
        assert written.keys() == fp8.load(tmp_path / "saved").keys()
