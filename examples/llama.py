"""Generates text from a Llama- or Qwen-style FP8 checkpoint: `python -m examples.llama MODEL`."""

import argparse
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

import jax_fp8 as fp8
from examples.llama_model import Config, Params, empty_cache, forward
from examples.model_files import load_config, load_tokenizer


def generate(
    config: Config,
    params: Params,
    prompt: Sequence[int],
    count: int,
    dtype: str,
    fp8_cache: bool = True,
) -> Iterator[int]:
    """The likeliest next token, `count` times."""
    # `rewrite` sends each product with an FP8 weight to the kernels, which read it as it lies.
    model = functools.partial(forward, config, only_last=True)
    step = jax.jit(fp8.rewrite(model), donate_argnums=3)
    cache = empty_cache(config, len(prompt) + count, dtype)
    if fp8_cache:
        cache = fp8.quantize_cache(cache)
    tokens, start = list(prompt), 0
    for _ in range(count):
        logits, cache = step(params, jnp.array(tokens), jnp.array(start), cache)
        start += len(tokens)
        tokens = [int(logits[-1].argmax())]
        yield tokens[0]


def complete(model: str, prompt: str, count: int, dtype: str, fp8_cache: bool = True) -> str:
    settings = load_config(model)
    config = Config.from_json(settings)
    tokenizer = load_tokenizer(model)
    tokens = list(tokenizer.encode(prompt).ids)
    if not tokens:
        raise ValueError("the prompt is empty")
    params = fp8.load(model, dtype)  # Last, since it can be a long download.
    quantized = sum(isinstance(array, fp8.Fp8Array) for array in params.values())
    megabytes = sum(array.nbytes for array in params.values()) / 1e6
    print(f"{len(params)} tensors, {quantized} in FP8, {megabytes:.0f} MB", file=sys.stderr)

    ends = settings.get("eos_token_id")
    for token in generate(config, params, tuple(tokens), count, dtype, fp8_cache):
        if token in (ends if isinstance(ends, list) else [ends]):
            break
        tokens.append(token)
    return tokenizer.decode(tokens)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hugging Face name, like Qwen/Qwen3-0.6B-FP8")
    parser.add_argument("--prompt", default="The three largest cities in Europe are")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to generate")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="bfloat16", help="of the activations"
    )
    parser.add_argument(
        "--cache", choices=["fp8", "wide"], default="fp8", help="of keys and values"
    )
    args = parser.parse_args(argv)
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    if Path(args.model).is_file():
        parser.error("pass the model's folder, which has its config and its tokenizer")
    try:
        print(complete(args.model, args.prompt, args.tokens, args.dtype, args.cache == "fp8"))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
