"""Runs GPT-2 with FP8 weights and cache beside the stock f32 and bf16 models: `make demo`."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

import jax_fp8 as fp8
from examples.gpt2_model import Config, Params, empty_cache, forward, make_params, random_tensors
from examples.model_files import load_config, load_tokenizer, model_file
from jax_fp8 import _native

MODEL = "openai-community/gpt2"
PROMPT = "The best way to make a computer program faster is"
PAGE = """\
The harbour town woke slowly in winter. Before dawn the only light came from the bakery, where the
ovens had been burning since three, and from the cabin of the one boat that still went out in
January. Its owner had fished the bay for forty years and claimed that he could tell the depth of
the water by the colour of the waves. Nobody had ever caught him out, although several people had
tried.

By eight o'clock the children were walking up the hill to school, past the church and the library,
and the first bus had arrived from the city with the newspapers and the post. The journey took two
hours when the road was dry. When it snowed, the driver stopped at the top of the pass, made a
telephone call, and waited for the farmer to come with his tractor.

Most of the visitors came in summer. They rented the small white houses along the front, ate fish
and potatoes at the hotel, and asked the same questions about the lighthouse, which had been built
in 1874 after two ships were lost on the rocks in a single night. It had been automatic for many
years, but the council still paid a man to paint it, and he was happy to let people believe that
he lived there.

The town had its problems. The young people left to study and seldom came back, the price of a
house had doubled in ten years, and the sea wall needed repairs that no one could afford. Every
spring there was a public meeting about it, and every spring the meeting agreed to write a letter
to the government.
"""


@dataclass(frozen=True)
class Weights:
    label: str
    config: Config
    tensors: dict[str, np.ndarray]
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


def load_weights(model: str) -> Weights:
    config, tokenizer = Config.from_json(load_config(model)), load_tokenizer(model)
    tensors = load_file(model_file(model, "model.safetensors"))
    # transformers saves a model with its head under this prefix.
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    return Weights(
        model, config, tensors, lambda text: list(tokenizer.encode(text).ids), tokenizer.decode
    )


def released_or_random_weights() -> Weights:
    try:
        for name in "config.json", "tokenizer.json", "model.safetensors":
            model_file(MODEL, name)
    except Exception as error:  # The hub's client raises many unrelated types.
        print(f"Could not download {MODEL} ({type(error).__name__}: {error})")
        return random_weights(Config())
    return load_weights(MODEL)


def random_weights(config: Config) -> Weights:
    label = "GPT-2 with SEEDED RANDOM WEIGHTS; its text means nothing"
    return Weights(
        label, config, random_tensors(config), lambda text: list(text.encode())[:384], str
    )


class Model:
    def __init__(self, weights: Weights, dtype: Any, stacked: bool, quantized: bool) -> None:
        self.config, self.stacked, self.quantized = weights.config, stacked, quantized
        self.params = make_params(weights.tensors, self.config, dtype, stacked)
        self.forward: Callable[..., Any] = forward
        if quantized:
            cache = empty_cache(self.config, 8, stacked)
            example = jnp.array([0]), cache, jnp.int32(0)
            self.params = fp8.quantize_params(forward, self.params, *example, recipe="e3m4")
            self._cache8 = fp8.quantize_cache(cache, forward, self.params, *example)
            self.forward = fp8.rewrite(forward, strict=True)

        def step(params: Params, tokens: jax.Array, cache: Any, start: jax.Array) -> Any:
            logits, cache = self.forward(params, tokens, cache, start)
            return logits[-1:].argmax(-1), cache, start + len(tokens)

        self._step = jax.jit(step, donate_argnums=2)

    def inputs(self, tokens: Sequence[int], length: int) -> tuple[Any, ...]:
        cache = empty_cache(self.config, length, self.stacked)
        cache = fp8.quantize_cache_like(cache, self._cache8) if self.quantized else cache
        return jnp.array(tokens), cache, jnp.int32(0)

    def megabytes(self) -> float:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.params)) / 1e6

    def log_probabilities(self, tokens: Sequence[int]) -> jax.Array:
        return jax.nn.log_softmax(
            jax.jit(self.forward)(self.params, *self.inputs(tokens, len(tokens)))[0]
        )

    def generate(self, prompt: Sequence[int], count: int) -> tuple[list[int], float]:
        """The likeliest next tokens, and the median seconds that one took."""
        state = self._step(self.params, *self.inputs(prompt, len(prompt) + count))
        tokens, seconds = [state[0].item()], []
        for _ in range(count - 1):
            start = time.perf_counter()
            state = self._step(self.params, *state)
            tokens.append(state[0].item())
            seconds.append(time.perf_counter() - start)
        return tokens, statistics.median(seconds)


def compare(weights: Weights, stacked: bool, count: int, rounds: int, stock: float) -> float:
    """`stock` is the least time that a stock form has taken for a token. Returns that anew."""
    models = {
        "stock f32": Model(weights, jnp.float32, stacked, quantized=False),
        "stock bf16": Model(weights, jnp.bfloat16, stacked, quantized=False),
        "FP8 in f32": Model(weights, jnp.float32, stacked, quantized=True),
        "FP8 in bf16": Model(weights, jnp.bfloat16, stacked, quantized=True),
    }
    prompt, page = weights.encode(PROMPT), weights.encode(" ".join(PAGE.split()))
    # The models take turns, so that a noisy machine slows them all alike.
    runs = [
        {name: model.generate(prompt, count) for name, model in models.items()}
        for _ in range(rounds)
    ]
    seconds = {name: statistics.median(run[name][1] for run in runs) for name in models}
    stock = min(stock, seconds["stock f32"], seconds["stock bf16"])
    exact = models["stock f32"].log_probabilities(page)

    layers = "under scan" if stacked else "in a Python loop"
    print(f"\nLayers {layers}; KL is the mean over {len(page)} tokens")
    print(f"{'model':<12}{'weights, MB':>13}{'KL from f32':>13}{'tokens/s':>10}{'speed':>8}")
    for name, model in models.items():
        kl = (jnp.exp(exact) * (exact - model.log_probabilities(page))).sum(-1).mean()
        print(
            f"{name:<12}{model.megabytes():>13.0f}{kl:>13.4f}"
            f"{1 / seconds[name]:>10.1f}{stock / seconds[name]:>7.2f}x"
        )
    print(f"FP8 writes: {weights.decode(prompt + runs[0]['FP8 in f32'][0])!r}")
    if stacked:
        model = models["FP8 in bf16"]
        print(f"\n{fp8.explain(forward)(model.params, *model.inputs([0], 8))}")
    return stock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=24, choices=range(2, 513), metavar="2..512")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="1..99")
    parser.add_argument("--model", help="another GPT-2: a folder or a Hugging Face name")
    options = parser.parse_args()
    try:
        weights = load_weights(options.model) if options.model else released_or_random_weights()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"{weights.label}, at the CPU level {_native.cpu_level()}")
    print("Speed is against the fastest stock form. FP8's rows name the dtype of the activations.")
    stock = float("inf")
    for stacked in (False, True):
        stock = compare(weights, stacked, options.tokens, options.rounds, stock)


if __name__ == "__main__":
    main()
