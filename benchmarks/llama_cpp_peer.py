"""The same Llama-style model in llama.cpp, with 8-bit weights. It needs the `engines` extra."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

_Q8_0 = gguf.GGMLQuantizationType.Q8_0


def _paired(weight: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates neighbours, where the model rotates a head's two halves."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def write_model(path: Path, settings: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    layers = settings["num_hidden_layers"]
    heads = {"q": settings["num_attention_heads"], "k": settings["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(settings["vocab_size"])
    writer.add_context_length(8192)
    writer.add_block_count(layers)
    writer.add_embedding_length(settings["hidden_size"])
    writer.add_feed_forward_length(settings["intermediate_size"])
    writer.add_head_count(heads["q"])
    writer.add_head_count_kv(heads["k"])
    writer.add_layer_norm_rms_eps(settings["rms_norm_eps"])
    writer.add_rope_freq_base(settings.get("rope_theta", 10000.0))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in tensors.items():
        own = str(names.get_name(name, try_suffixes=[".weight"]))
        for part, count in heads.items():
            tensor = _paired(tensor, count) if f".{part}_proj" in name else tensor
        if tensor.ndim == 1:
            writer.add_tensor(own, tensor)
        else:
            writer.add_tensor(own, gguf.quantize(tensor, _Q8_0), raw_dtype=_Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Peer:
    def __init__(self, path: Path, threads: int, flash_attention: bool) -> None:
        self.path, self.threads, self.flash_attention = path, threads, flash_attention

    def session(self, slots: int) -> Callable[[np.ndarray, int], np.ndarray]:
        model = llama_cpp.Llama(
            str(self.path),
            n_ctx=slots,
            n_threads=self.threads,
            n_threads_batch=self.threads,
            flash_attn=self.flash_attention,
            use_mmap=False,
            verbose=False,
        )

        def run(tokens: np.ndarray, start: int) -> np.ndarray:
            model.n_tokens = start
            model.eval(tokens.tolist())
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            return np.ctypeslib.as_array(logits, (model.n_vocab(),)).copy()

        return run
