"""What an export must know of the models in transformers, by their `model_type`."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_CONV1D = "it scales only Linear layers, and this model's are Conv1D"
_SHARED = "this model's layers share weights, and transformers would not share their scales"
_SPLIT = "transformers splits this model's matrices as it loads them, and fails if any has a scale"
_MOVED = "transformers moves some of this model's weights as it loads them, but not their scales"
# Why a model cannot be exported, although its names give no sign of it.
UNSUPPORTED = {
    **dict.fromkeys(
        ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"), _CONV1D
    ),
    **dict.fromkeys(("zamba", "zamba2"), _SHARED),
    "ibert": "it scales only Linear layers, and this model's are QuantLinear",
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), _SPLIT),
    **dict.fromkeys(("cohere_asr", "pi0", "unlimited_ocr"), _MOVED),
}

# transformers renames the modules of many models as it loads them, but not the names in a
# quantization config. In these it changes only the outermost names, the head's or the experts'.
KEEP_NAMES = frozenset(
    """
    llama llama4 llama4_text llama4_vision_model mistral ministral ministral3 mixtral
    qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_text qwen3_5_vision qwen3_5_moe
    qwen3_5_moe_text qwen3_5_moe_vision qwen2_vl qwen2_vl_text qwen2_vl_vision qwen2_5_vl
    qwen2_5_vl_text qwen2_5_vl_vision qwen3_vl qwen3_vl_text qwen3_vl_vision qwen3_vl_moe
    qwen3_vl_moe_text qwen3_vl_moe_vision gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text
    gemma4_vision gemma4_audio paligemma deepseek_v2 deepseek_v3 deepseek_v32 glm glm4 glm4_moe
    glm4_moe_lite glm_moe_dsa gpt_oss minimax minimax_m2 phi phi3 phimoe olmo olmo2 olmo3 olmoe
    granite granitemoe granitemoeshared granitemoehybrid cohere cohere2 smollm3 seed_oss exaone4
    ernie4_5 ernie4_5_moe falcon falcon_h1 jamba lfm2 stablelm starcoder2 gpt_bigcode gpt_neox gptj
    opt bloom biogpt ctrl bert roberta xlm-roberta distilbert modernbert electra t5 mt5 bart
    whisper clip clip_text_model clip_vision_model siglip siglip_text_model siglip_vision_model
    llava mistral3 pixtral idefics3 idefics3_vision smolvlm smolvlm_vision
    """.split()  # noqa: SIM905
)


class Experts(NamedTuple):
    """How checkpoints hold experts that transformers keeps as `gate_up_proj` and `down_proj`."""

    gate_up_down: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # Whether transformers' stacks are (expert, in, out).
    is_transposed: bool = False
    # Parts of transformers' names, and what checkpoints have in their place.
    renamed: tuple[tuple[str, str], ...] = ()


_MIXTRAL = Experts(("w1", "w3", "w2"), renamed=((".mlp.", ".block_sparse_moe."),))
EXPERTS = {
    **dict.fromkeys(
        """
        deepseek_v2 deepseek_v3 deepseek_v32 qwen2_moe qwen3_moe qwen3_next qwen3_5_moe_text olmoe
        flex_olmo glm4_moe glm4_moe_lite glm_moe_dsa dots1 hunyuan_v1_moe afmoe cohere2_moe
        solar_open jamba
        """.split(),  # noqa: SIM905
        Experts(),
    ),
    **dict.fromkeys(("mixtral", "minimax", "minimax_m2"), _MIXTRAL),
    "phimoe": _MIXTRAL._replace(renamed=((".mlp.router.", ".mlp.gate."), *_MIXTRAL.renamed)),
    "llama4_text": Experts(is_transposed=True),
}


def types_in(config: Mapping[str, Any]) -> Iterator[str]:
    """The model's type, and then those of its parts."""
    if config.get("model_type"):
        yield str(config["model_type"])
    for part in config.values():
        if isinstance(part, Mapping):
            yield from types_in(part)
