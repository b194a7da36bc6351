"""Runs a Hugging Face model in FP8, as transformers wrote it. torchax turns it into JAX.

    python -m examples.hugging_face generate HuggingFaceTB/SmolLM2-135M-Instruct "The sea is"
    python -m examples.hugging_face embed sentence-transformers/all-MiniLM-L6-v2 "A cat" "A kitten"

It needs the `torchax` extra, in an environment of its own.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchax
import transformers
from jax import Array
from torchax.interop import JittableModule, jax_view, torch_view
from transformers.cache_utils import Cache, StaticLayer

import jax_fp8 as fp8

Params = dict[str, Any]
# A step's tokens and its start, to trace it with.
FIRST_TOKEN = np.zeros((1, 1), np.int32), np.int32(0)


def load(name: str, kind: Any) -> tuple[Callable[..., Any], Params, Any]:
    """The model as a function of its parameters and of PyTorch's keywords; those; its config."""
    config = transformers.AutoConfig.from_pretrained(name)
    is_fp8 = vars(config).pop("quantization_config", None) is not None
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if is_fp8:
        # transformers would widen the weights, so it only builds the modules.
        with transformers.initialization.no_init_weights():
            model = kind.from_config(config, **options)
        model.tie_weights()
    else:
        model = kind.from_pretrained(name, **options)
    module, env = JittableModule(model.eval()), torchax.default_env()
    buffers = env.t2j_copy(module.buffers)
    params = stored(name, module.params) if is_fp8 else env.t2j_copy(module.params)

    def call(params: Params, **inputs: Any) -> Any:
        with env:
            return module.functional_call("forward", *torch_view((params, buffers)), **inputs)

    return call, params, config


def stored(name: str, expected: Params) -> Params:
    arrays = fp8.load(name, jnp.float32)
    if missing := expected.keys() - arrays.keys():
        raise ValueError(f"{name} has no {min(missing)!r}; transformers may rename or join it")
    return {key: arrays[key].astype(jnp.float32) for key in expected}


def embedder(call: Callable[..., Any]) -> Callable[[Params, Array, Array], Array]:
    def embed(params: Params, tokens: Array, mask: Array) -> Array:
        """The mean of each text's tokens, as a unit vector."""
        output = call(params, input_ids=torch_view(tokens), attention_mask=torch_view(mask))
        sums = (jax_view(output.last_hidden_state) * mask[..., None]).sum(1)
        return sums / jnp.linalg.norm(sums, axis=-1, keepdims=True)

    return embed


def decoder(call: Callable[..., Any], config: Any, capacity: int) -> Callable[..., Any]:
    def step(params: Params, tokens: Array, start: Array, cache: Any) -> tuple[Array, Any]:
        """The last token's logits. With None for a cache, transformers makes one."""
        layers = [StaticLayer(capacity) for _ in range(config.get_text_config().num_hidden_layers)]
        for layer, pair in zip(layers, cache or (), strict=False):
            layer.keys, layer.values, layer.cumulative_length = torch_view((*pair, start))
            layer.device, layer.is_initialized = layer.keys.device, True
        output = call(
            params, input_ids=torch_view(tokens), cache=Cache([*layers]), logits_to_keep=1
        )
        return jax_view(output.logits)[:, 0], jax_view([(x.keys, x.values) for x in layers])

    return step


def generate(
    step: Callable[..., Any], params: Params, cache: Any, prompt: Sequence[int]
) -> Iterator[int]:
    """The likeliest tokens, without end. `step` donates its cache."""
    tokens, start = list(prompt), 0
    while True:
        logits, cache = step(params, np.array([tokens], np.int32), np.int32(start), cache)
        tokens, start = [int(logits.argmax())], start + len(tokens)
        yield tokens[0]


def in_fp8(step: Callable[..., Any], params: Params) -> tuple[Params, Any]:
    """The parameters, and an empty cache."""
    _, wide = jax.eval_shape(fp8.rewrite(step), params, *FIRST_TOKEN, None)
    params = fp8.quantize_params(step, params, *FIRST_TOKEN, wide, recipe="e3m4")
    return params, fp8.quantize_cache(wide, step, params, *FIRST_TOKEN, wide)


def print_completion(name: str, text: str, count: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(text).input_ids
    if not prompt:
        raise ValueError("the prompt is empty")
    call, params, config = load(name, transformers.AutoModelForCausalLM)
    step = decoder(call, config, len(prompt) + count)
    params, cache = in_fp8(step, params)
    summarize(fp8.explain(step)(params, *FIRST_TOKEN, cache))
    tokens = generate(jax.jit(fp8.rewrite(step), donate_argnums=3), params, cache, prompt)
    new = itertools.takewhile(lambda token: token != tokenizer.eos_token_id, tokens)
    print(tokenizer.decode([*prompt, *itertools.islice(new, count)]))


def print_similarities(name: str, texts: Sequence[str]) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="np")
    inputs = np.int32(batch.input_ids), np.int32(batch.attention_mask)
    call, params, _ = load(name, transformers.AutoModel)
    embed = embedder(call)
    params = fp8.quantize_params(embed, params, *inputs, recipe="e3m4")
    summarize(fp8.explain(embed)(params, *inputs))
    vectors = jax.jit(fp8.rewrite(embed))(params, *inputs)
    for text, similarity in zip(texts, vectors @ vectors[0], strict=True):
        print(f"{similarity:6.3f}  {text}")


def summarize(report: fp8.Report) -> None:
    costs = *report.unfused_attention, *report.widenings, *report.copies
    print(*str(report).splitlines()[:3], *dict.fromkeys(costs), sep="\n", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Runs a Hugging Face model in FP8.")
    parser.add_argument("task", choices=("generate", "embed"))
    parser.add_argument("model", help="a Hugging Face name or a folder")
    parser.add_argument("texts", nargs="+", help="a prompt, or texts to compare with the first")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    options = parser.parse_args(arguments)
    if options.task == "embed":
        print_similarities(options.model, options.texts)
    else:
        print_completion(options.model, " ".join(options.texts), options.tokens)


if __name__ == "__main__":
    main()
