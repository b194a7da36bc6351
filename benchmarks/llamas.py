"""The two Llama-style models that engines are compared on, and the example's JAX code as one."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_fp8 as fp8
from examples import gpt2, llama_model
from examples.model_files import load_config, load_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# 0.33B parameters in the layers and the head.
LLAMA: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 16384,
    "hidden_size": 1536,
    "intermediate_size": 4096,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-5,
}

# From some tokens and the position of the first, to the logits after the last. It forgets whatever
# it held from that position on.
Session = Callable[[np.ndarray, int], np.ndarray]


class Llama(NamedTuple):
    name: str
    settings: Mapping[str, Any]
    tensors: Mapping[str, np.ndarray]
    tokens: np.ndarray


def small() -> Llama:
    """SmolLM2-135M's real weights, and a story over and over."""
    tensors = {name: np.asarray(x, np.float32) for name, x in fp8.load(SMOLLM).items()}
    story = load_tokenizer(SMOLLM).encode(" ".join(gpt2.PAGE.split())).ids
    return Llama("SmolLM2-135M", load_config(SMOLLM), tensors, np.resize(np.int32(story), 4096))


def large() -> Llama:
    tokens = np.random.default_rng(0).integers(LLAMA["vocab_size"], size=4096, dtype=np.int32)
    return Llama("Random-0.33B", LLAMA, llama_model.random_tensors(LLAMA), tokens)


def _transposed(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x if "embed_tokens" in name else x.T for name, x in params.items()}


def _stacked(params: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """Each kind of weight as one array, under a name with `{}` for its layer."""
    kinds = {re.sub(r"\.\d+\.", ".{}.", name) for name in params}
    return {
        kind: np.stack([params[kind.format(i)] for i in range(layers)])
        if "{}" in kind
        else params[kind]
        for kind in kinds
    }


def _unstacked(params: Mapping[str, Any]) -> dict[str, Any]:
    layers = {k.format(i): x[i] for k, x in params.items() if "{}" in k for i in range(len(x))}
    return {**params, **layers}


class InJax:
    """Stock JAX, or with `quantized` the same function on "e3m4" weights and an FP8 cache.

    With `k_first`, weights are [K, N]. XLA then decodes faster, and prefills more slowly. With
    `stacked`, the layers' weights and caches are stacks, so JAX has few arrays to dispatch.
    """

    def __init__(
        self,
        llama: Llama,
        dtype: Any,
        quantized: bool = False,
        k_first: bool = False,
        stacked: bool = False,
    ) -> None:
        self.config, self.dtype = llama_model.Config.from_json(llama.settings), dtype
        self.k_first, self.stacked = k_first, stacked
        tensors = _transposed(llama.tensors) if k_first else llama.tensors
        tensors = _stacked(tensors, self.config.layers) if stacked else tensors
        self.params = {name: jnp.asarray(x, dtype) for name, x in tensors.items()}
        self.cache8, self.step = None, functools.cache(self._step)
        if quantized:
            cache = self.empty_cache(8)
            inputs = llama.tokens[:1], 0, cache
            self.params = fp8.quantize_params(self.forward, self.params, *inputs, recipe="e3m4")
            self.cache8 = fp8.quantize_cache(cache, self.forward, self.params, *inputs)

    def forward(self, params: Any, tokens: Any, start: Any, cache: Any) -> Any:
        if self.stacked:
            params, cache = _unstacked(params), list(zip(*cache, strict=True))
        params = _transposed(params) if self.k_first else params
        logits, cache = llama_model.forward(self.config, params, tokens, start, cache, True)
        return logits, self._as_held(cache)

    def _as_held(self, cache: Any) -> Any:
        return tuple(map(jnp.stack, zip(*cache, strict=True))) if self.stacked else cache

    def empty_cache(self, slots: int) -> Any:
        cache = self._as_held(llama_model.empty_cache(self.config, slots, self.dtype))
        return cache if self.cache8 is None else fp8.quantize_cache_like(cache, self.cache8)

    def _step(self, sequences: int) -> Any:
        forward = jax.vmap(self.forward, (None, 0, None, 0)) if sequences > 1 else self.forward
        rewritten = forward if self.cache8 is None else fp8.rewrite(forward, strict=True)
        return jax.jit(rewritten, donate_argnums=3)

    def session(self, slots: int, sequences: int = 1) -> Session:
        cache, step = self.empty_cache(slots), self.step(sequences)
        if sequences > 1:
            cache = jax.tree.map(lambda leaf: jnp.stack([leaf] * sequences), cache)

        def run(tokens: np.ndarray, start: int) -> np.ndarray:
            nonlocal cache
            given = np.tile(tokens, (sequences, 1)) if sequences > 1 else tokens
            logits, cache = step(self.params, given, np.int32(start), cache)
            return np.asarray(logits).reshape(sequences, -1)[0]

        return run
