"""Generates text, or chats, with a Llama- or Qwen-style model: `python -m examples.llama MODEL`."""

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

import jax_fp8 as fp8
from examples.chat import Chat, Decoder, typed_messages
from examples.chat_template import ChatTemplate
from examples.llama_model import Config, Params
from examples.model_files import load_config, load_tokenizer, optional_settings
from examples.quantizing import calibration_batches, quantize, quantize_layer

PROMPT = "The three largest cities in Europe are"


def load_params(
    model: str, settings: dict[str, Any], tokenizer: Any, dtype: str, rounding: str
) -> Params:
    """`rounding` is for a checkpoint that is wide."""
    if settings.get("quantization_config"):
        rounding = "none"
    # Each layer is quantized as it is read, so the wide model never has to fit in memory.
    transform = quantize_layer if rounding == "nearest" else None
    params: Params = fp8.load(model, dtype, transform=transform)
    if rounding == "nearest":
        params = quantize(Config.from_json(settings), params, dtype)
    if rounding == "calibrated" and not any(isinstance(x, fp8.Fp8Array) for x in params.values()):
        batches = calibration_batches(lambda text: list(tokenizer.encode(text).ids))
        params = quantize(Config.from_json(settings), params, dtype, batches)
    quantized = sum(isinstance(array, fp8.Fp8Array) for array in params.values())
    megabytes = sum(array.nbytes for array in params.values()) / 1e6
    print(f"{len(params)} tensors, {quantized} in FP8, {megabytes:.0f} MB", file=sys.stderr)
    return params


def end_tokens(model: str, settings: dict[str, Any]) -> list[int]:
    ends = (settings | optional_settings(model, "generation_config.json")).get("eos_token_id")
    return [ends] if isinstance(ends, int) else ends or []


def complete(
    model: str, prompt: str, count: int, dtype: str, fp8_cache: bool = True, rounding: str = "none"
) -> str:
    settings = load_config(model)
    config = Config.from_json(settings)
    tokenizer = load_tokenizer(model)
    tokens = list(tokenizer.encode(prompt).ids)
    if not tokens:
        raise ValueError("the prompt is empty")
    ends = end_tokens(model, settings)
    # Last, since it can be a long download.
    params = load_params(model, settings, tokenizer, dtype, rounding)
    decoder = Decoder(config, params, len(tokens) + count, dtype, fp8_cache)
    for token in itertools.islice(decoder.generate(tuple(tokens)), count):
        if token in ends:
            break
        tokens.append(token)
    return tokenizer.decode(tokens)


def talk(args: argparse.Namespace) -> None:
    """Answers `--prompt`, or else each line of the input."""
    settings = load_config(args.model)
    config = Config.from_json(settings)
    tokenizer, template = load_tokenizer(args.model), ChatTemplate(args.model)
    params = load_params(args.model, settings, tokenizer, args.dtype, args.quantize or "nearest")
    capacity = min(args.context, settings.get("max_position_embeddings", args.context))
    decoder = Decoder(config, params, capacity, args.dtype, args.cache == "fp8")
    chat = Chat(decoder, tokenizer, template, end_tokens(args.model, settings))
    limit = args.tokens or 512
    if args.prompt is not None:
        chat.answer(args.prompt, limit)
        return
    print("Type a message on each line. Ctrl-D ends the chat.", file=sys.stderr)
    for message in typed_messages():
        try:
            chat.answer(message, limit)
        except ValueError as error:  # The conversation so far is as it was.
            print(f"error: {error}", file=sys.stderr)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hugging Face name, like Qwen/Qwen3-0.6B-FP8")
    parser.add_argument("--chat", action="store_true", help="answer in the model's chat template")
    parser.add_argument("--prompt", help="the text to continue, or with --chat the one message")
    parser.add_argument("--tokens", type=int, help="the most to generate: 40, or 512 with --chat")
    parser.add_argument("--context", type=int, default=4096, help="the most tokens of a chat")
    parser.add_argument(
        "--quantize",
        choices=["none", "nearest", "calibrated"],
        help="a wide checkpoint, to e3m4: none by default, or nearest with --chat",
    )
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="bfloat16", help="of the activations"
    )
    parser.add_argument(
        "--cache", choices=["fp8", "wide"], default="fp8", help="of keys and values"
    )
    args = parser.parse_args(argv)
    for flag, count in ("--tokens", args.tokens), ("--context", args.context):
        if count is not None and count < 1:
            parser.error(f"{flag} must be at least 1")
    if Path(args.model).is_file():
        parser.error("pass the model's folder, which has its config and its tokenizer")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        if args.chat:
            talk(args)
        else:
            prompt, count = PROMPT if args.prompt is None else args.prompt, args.tokens or 40
            fp8_cache, rounding = args.cache == "fp8", args.quantize or "none"
            print(complete(args.model, prompt, count, args.dtype, fp8_cache, rounding))
    except (OSError, ValueError, TemplateError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
