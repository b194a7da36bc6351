"""Tiny models and tokenizers in the released layouts, for the examples."""

import json

from safetensors.numpy import save_file

from examples import gpt2_model, llama_model

SETTINGS = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
{% if message.content == "no" %}{{ raise_exception("not that") }}{% endif %}
[{{ message.role }}]{{ message.content }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""


def write_byte_tokenizer(folder):
    """Of GPT-2's kind, with a token for each byte. Each is spelled by one of these characters."""
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    by_byte = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": {c: i for i, c in enumerate(alphabet)}, "merges": []}
    parts = {"model": model, "pre_tokenizer": by_byte, "decoder": by_byte, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", **parts}))


def write_chat_model(folder):
    write_byte_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(SETTINGS))
    special = {"bos_token": {"content": "^"}, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE, **special})
    )
    save_file(llama_model.random_tensors(SETTINGS), folder / "model.safetensors")
    return str(folder)


def write_gpt2(folder):
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 128, "vocab_size": 256, "n_positions": 2048}
    settings = {"model_type": "gpt2", **sizes}
    write_byte_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(settings))
    tensors = gpt2_model.random_tensors(gpt2_model.Config.from_json(settings))
    save_file(tensors, folder / "model.safetensors")
