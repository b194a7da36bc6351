"""A conversation with a Llama-style model, in two compiled programs."""

import functools
import itertools
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from tokenizers.decoders import DecodeStream

import jax_fp8 as fp8
from examples.chat_template import ChatTemplate, Message
from examples.llama_model import Cache, Config, Params, empty_cache, forward

# A prompt is read this many tokens at a time, so that no length needs a program of its own.
CHUNK = 64


class Decoder:
    """Keeps the cache from turn to turn, and reads only the tokens that are new."""

    def __init__(
        self, config: Config, params: Params, capacity: int, dtype: str, fp8_cache: bool
    ) -> None:
        def step(params: Params, tokens: Any, start: Any, last: Any, cache: Cache) -> Any:
            logits, cache = forward(config, params, tokens, start, cache, only_at=last)
            return logits[0].argmax(), cache

        self.capacity, self._params, self._cached = capacity, params, list[int]()
        # `rewrite` sends each product with an FP8 weight to the kernels, which read it as it lies.
        self._step = jax.jit(fp8.rewrite(step), donate_argnums=4)
        # The last chunk's padding is written too. Later tokens replace it before it is visible.
        new_cache = functools.partial(empty_cache, config, capacity + CHUNK, dtype)
        if fp8_cache:
            # Only its shapes, so that the wide cache is never allocated.
            wide, token, zero = jax.eval_shape(new_cache), np.zeros(1, np.int32), np.int32(0)
            self._cache = fp8.quantize_cache(wide, step, params, token, zero, zero, wide)
        else:
            self._cache = new_cache()
        for size in CHUNK, 1:  # Compiles both now, so that no answer waits for it.
            self._read([0], size)
        self._cached.clear()

    def _read(self, tokens: Sequence[int], size: int) -> int:
        """The likeliest token after these, which are padded to `size`."""
        padded = np.zeros(size, np.int32)
        padded[: len(tokens)] = tokens
        start, last = np.int32(len(self._cached)), np.int32(len(tokens) - 1)
        token, self._cache = self._step(self._params, padded, start, last, self._cache)
        self._cached += tokens
        return int(token)

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """The likeliest next tokens, until the cache is full."""
        pairs = zip(self._cached, prompt[:-1], strict=False)
        known = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        del self._cached[known:]
        for start in range(known, len(prompt), CHUNK):
            token = self._read(prompt[start : start + CHUNK], CHUNK)
        yield token
        while len(self._cached) < self.capacity:
            token = self._read([token], 1)
            yield token


class Chat:
    def __init__(
        self, decoder: Decoder, tokenizer: Any, template: ChatTemplate, ends: Collection[int]
    ) -> None:
        self._decoder, self._tokenizer, self._template = decoder, tokenizer, template
        self._ends = {*ends, *self._encode(template.special_tokens.get("eos_token", ""))[-1:]}
        self._messages: list[Message] = []

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _prompt(self, message: Message, limit: int) -> list[int]:
        """Forgets the oldest turns, to leave room for an answer."""
        capacity = self._decoder.capacity

        def encoded(earlier: Sequence[Message]) -> list[int]:
            return self._encode(self._template.render([*earlier, message]))

        if (needed := len(encoded([]))) >= capacity:
            raise ValueError(f"the message takes {needed} tokens; raise --context")
        room = capacity - min(limit, capacity // 2)
        while len(tokens := encoded(self._messages)) > room and self._messages:
            print("(The context is full, so the oldest turn is forgotten.)", file=sys.stderr)
            del self._messages[:2]
        return tokens

    def answer(self, text: str, limit: int) -> None:
        """Prints it as it comes, and then how fast it came."""
        message = {"role": "user", "content": text}
        prompt, times = self._prompt(message, limit), [time.perf_counter()]
        # A character may take several tokens. The stream holds it back until its last.
        stream, shown = DecodeStream(skip_special_tokens=True), ""
        for token in itertools.islice(self._decoder.generate(prompt), limit):
            times.append(time.perf_counter())
            if token in self._ends:
                break
            piece = stream.step(self._tokenizer, token) or ""
            print(piece, end="", flush=True)
            shown += piece
        print(flush=True)
        self._messages += [message, {"role": "assistant", "content": shown}]
        if token not in self._ends:
            flag = "--tokens" if len(times) - 1 == limit else "--context"
            print(f"(The answer was cut off; raise {flag}.)", file=sys.stderr)
        summary = f"{len(prompt)} tokens of prompt in {times[1] - times[0]:.2f} s"
        if steps := len(times) - 2:
            summary += f", then {steps} at {steps / (times[-1] - times[1]):.1f} tokens a second"
        print(f"[{summary}]", file=sys.stderr)


def typed_messages() -> Iterable[str]:
    """A line each, until the end of the input."""
    while True:
        print("> " if sys.stdin.isatty() else "", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()
