"""A Llama-style model with FP8 weights and cache, beside stock JAX and llama.cpp's Q8_0."""

import argparse
import functools
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from matplotlib.figure import Figure

import jax_fp8 as fp8
from benchmarks.memory import MIB
from benchmarks.timing import interleaved, print_table
from examples import llama_model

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
CONFIG = llama_model.Config.from_json(LLAMA)
OURS, STOCK, PEER = "jax_fp8", "stock f32", "llama.cpp Q8_0"
TOKENS = np.random.default_rng(0).integers(LLAMA["vocab_size"], size=4096, dtype=np.int32)
# The tokens in the cache, and its slots.
DECODING = [(16, 32), (16, 2304), (2048, 2304), *((n, 4096) for n in (16, 1024, 2048, 3072, 4095))]

Case = Callable[[], np.ndarray]


def forward(params: Any, tokens: jax.Array, start: jax.Array, cache: Any) -> Any:
    return llama_model.forward(CONFIG, params, tokens, start, cache, only_last=True)


def transposed(params: Any) -> Any:
    return {name: x if "embed_tokens" in name else x.T for name, x in params.items()}


def forward_transposed(params: Any, *args: Any) -> Any:
    """On [K, N] weights, with which XLA decodes three times as fast, and prefills more slowly."""
    return forward(transposed(params), *args)


class Model:
    def __init__(self, function: Callable[..., Any], params: Any, quantized: bool = False) -> None:
        self.params, self.quantized = params, quantized
        if quantized:
            # The head too, as llama.cpp's is.
            cache = llama_model.empty_cache(CONFIG, 8, jnp.float32)
            inputs = TOKENS[:1], 0, cache
            self.params = fp8.quantize_params(function, params, *inputs, recipe="e3m4")
            self._cache8 = fp8.quantize_cache(cache, function, self.params, *inputs)
            function = fp8.rewrite(function, strict=True)
        self.step = jax.jit(function, donate_argnums=3)

    def empty_cache(self, slots: int) -> Any:
        cache = llama_model.empty_cache(CONFIG, slots, jnp.float32)
        return fp8.quantize_cache_like(cache, self._cache8) if self.quantized else cache

    def case(self, cache: Any, start: int, count: int) -> Case:
        """Each call gives the logits after the same tokens, at the same place."""
        inputs = jnp.asarray(TOKENS[start : start + count]), jnp.int32(start)

        def run() -> np.ndarray:
            nonlocal cache
            logits, cache = self.step(self.params, *inputs, cache)
            return np.asarray(logits)[0]

        return run

    def filled_cache(self) -> Any:
        cache = self.empty_cache(len(TOKENS))
        for start in range(0, len(TOKENS), 512):
            _, cache = self.step(self.params, TOKENS[start : start + 512], jnp.int32(start), cache)
        return cache

    def temporary_bytes(self, tokens: int) -> int:
        args = self.params, TOKENS[:tokens], jnp.int32(0), self.empty_cache(tokens)
        analysis: Any = self.step.lower(*args).compile().memory_analysis()
        return analysis.temp_size_in_bytes


def timed(cases: Mapping[Any, Case], **options: Any) -> dict[Any, float]:
    """Seconds by (case, runner). A runner with several settings counts by its fastest."""
    logits = {key: case() for key, case in cases.items()}
    for (case, runner, *_), actual in logits.items():
        exact = logits[case, STOCK]
        error = np.linalg.norm(actual - exact) / np.linalg.norm(exact)
        # Random layers amplify each weight's error of up to 2^-4. A wrong step is off by over one.
        if not error < 0.5:
            raise AssertionError(f"{runner} is off by {error} in {case}")
    seconds: dict[Any, float] = {}
    for key, each in interleaved(cases, **options).items():
        seconds[key[:2]] = min(each, seconds.get(key[:2], each))
    return seconds


def decoding(models: Mapping[str, Model], new_peer: Callable[..., Any]) -> dict[Any, float]:
    cases: dict[Any, Case] = {}
    caches = {name: model.filled_cache() for name, model in models.items()}
    for tokens, slots in DECODING:
        for name, model in models.items():
            cache = jax.tree.map(lambda leaf, n=slots: leaf[:n].copy(), caches[name])
            cases[(tokens, slots), name] = model.case(cache, tokens, 1)
    for flash_attention in False, True:
        filled, held = new_peer(len(TOKENS), flash_attention), 0
        for tokens, slots in sorted(DECODING):
            if tokens > held:
                filled.run(TOKENS[held:tokens].tolist(), held)
            peer, held = new_peer(slots, flash_attention), tokens
            peer.take_cache(filled)
            step = functools.partial(peer.run, [int(TOKENS[tokens])], tokens)
            cases[(tokens, slots), PEER, flash_attention] = step
    return timed(cases, rounds=41, patience=2)


def prefill(models: Mapping[str, Model], new_peer: Callable[..., Any]) -> dict[Any, float]:
    cases: dict[Any, Case] = {}
    for tokens in 256, 2048:
        for name, model in models.items():
            cases[tokens, name] = model.case(model.empty_cache(tokens), 0, tokens)
        for flash_attention in False, True:
            run = new_peer(tokens, flash_attention).run
            cases[tokens, PEER, flash_attention] = functools.partial(
                run, TOKENS[:tokens].tolist(), 0
            )
    return timed(cases, rounds=11, patience=35)


def plot(seconds: Mapping[Any, float], path: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    panel = figure.subplots()
    shown = [case for case in DECODING if case[1] == len(TOKENS)]
    for runner in OURS, PEER, STOCK:
        rates = [1 / seconds[case, runner] for case in shown]
        style = "o-" if runner == OURS else "o--"
        panel.plot([tokens for tokens, _ in shown], rates, style, label=runner)
    panel.set(xlabel=f"tokens in a cache of {len(TOKENS)} slots", ylabel="tokens a second")
    panel.set(title="Decoding with a Llama-style model of 0.33B", ylim=0)
    panel.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=85)


def report(title: str, seconds: Mapping[Any, float], counts: Mapping[Any, int]) -> None:
    rows = []
    for case, count in counts.items():
        ours, peer, stock = (count / seconds[case, runner] for runner in (OURS, PEER, STOCK))
        rows.append((case, ours, peer, stock, ours / peer, ours / stock))
    headings = "case", OURS, PEER, STOCK, "against llama.cpp", "against stock"
    print_table(f"{title}, in tokens a second", headings, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("build/context.png"))
    plot_path = parser.parse_args().plot
    if not all(map(importlib.util.find_spec, ("llama_cpp", "gguf"))):
        sys.exit("error: this benchmark needs llama.cpp: pip install llama-cpp-python gguf")
    from benchmarks import llama_cpp_peer

    tensors = llama_model.random_tensors(LLAMA)
    params = jax.device_put(tensors)
    models = {OURS: Model(forward, params, quantized=True), STOCK: Model(forward, params)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        llama_cpp_peer.write_model(path, LLAMA, tensors)
        threads = psutil.cpu_count(logical=False) or 1

        def new_peer(slots: int, flash_attention: bool) -> llama_cpp_peer.Peer:
            return llama_cpp_peer.Peer(path, slots, threads, flash_attention)

        seconds = decoding(
            {**models, STOCK: Model(forward_transposed, transposed(params))}, new_peer
        )
        report("Decoding after (tokens, slots)", seconds, dict.fromkeys(DECODING, 1))
        plot(seconds, plot_path)
        report("Prefill", prefill(models, new_peer), {256: 256, 2048: 2048})
    rows = [
        (tokens, *(model.temporary_bytes(tokens) / MIB for model in models.values()))
        for tokens in (512, 1024, 2048, 4096)
    ]
    print_table("A prefill's temporary memory, in MiB", ("tokens", *models), rows)
    print(f"\nThe plot is in {plot_path}")


if __name__ == "__main__":
    main()
