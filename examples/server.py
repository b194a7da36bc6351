"""A batch server's loop over a paged cache, with sequences that join and leave.

    python -m examples.server HuggingFaceTB/SmolLM2-135M-Instruct "Once upon a time" "The sea is"

Only `Server.__init__` knows of FP8.
"""

import argparse
import functools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fp8 as fp8
from examples import llama, llama_model
from examples.llama_model import Cache, Config, Pair, Params
from examples.model_files import load_config, load_tokenizer

PAGE = 16
# A prompt is read this many tokens at a time.
CHUNK = 64


def step(
    config: Config,
    params: Params,
    tokens: Array,
    starts: Array,
    counts: Array,
    tables: Array,
    pools: Cache,
) -> tuple[Array, Cache]:
    """Each sequence's next token. It brings `counts` new tokens, and the rest are padding."""
    batch, width = tokens.shape
    positions = starts[:, None] + jnp.arange(width)
    pages = jnp.take_along_axis(tables, positions // PAGE, 1, mode="clip")
    # A write past the pool's end is dropped.
    pages = jnp.where(jnp.arange(width) < counts[:, None], pages, len(pools[0][0]))
    visible = jnp.arange(tables.shape[1] * PAGE) <= positions[:, None, :, None]

    def attend(q: Array, k: Array, v: Array, pool: Pair) -> tuple[Array, Pair]:
        place = pages.ravel(), positions.ravel() % PAGE
        pool = pool[0].at[place].set(k), pool[1].at[place].set(v)
        keys, values = (x[tables].reshape(batch, -1, *x.shape[2:]) for x in pool)
        queries = q.reshape(batch, width, *q.shape[1:])
        return jax.nn.dot_product_attention(queries, keys, values, mask=visible), pool

    x, pools = llama_model.layers(config, params, tokens.ravel(), positions.ravel(), attend, pools)
    last = x.reshape(batch, width, -1)[jnp.arange(batch), counts - 1]
    return llama_model.logits(config, params, last).argmax(-1), pools


@dataclass
class Request:
    number: int
    tokens: list[int]
    # The most tokens that it may reach, with the prompt's.
    limit: int
    pages: list[int] = field(default_factory=list)


class Server:
    def __init__(
        self, config: Config, params: Params, dtype: str, batch: int, context: int, pages: int
    ) -> None:
        self._params, self._batch, self._entries = params, batch, -(-context // PAGE)
        self._free, self._capacity = deque(range(pages)), min(context, pages * PAGE)
        pool = jax.ShapeDtypeStruct((pages, PAGE, config.kv_heads, config.head_size), dtype)
        wide, model = [(pool, pool)] * config.layers, functools.partial(step, config)
        example = self._inputs([(Request(0, [0], 1, [0]), 0, 1)], 1, 1)
        self._pools = fp8.quantize_cache(wide, model, params, *example, wide)
        self._step = jax.jit(fp8.rewrite(model, strict=True), donate_argnums=5)

    def _inputs(
        self, parts: Sequence[tuple[Request, int, int]], batch: int, width: int
    ) -> list[np.ndarray]:
        """A part is a request, its first new token's position, and how many are new."""
        shapes = (batch, width), (batch,), (batch,), (batch, self._entries)
        tokens, starts, counts, tables = (np.zeros(shape, np.int32) for shape in shapes)
        for row, (request, start, count) in enumerate(parts):
            tokens[row, :count] = request.tokens[start : start + count]
            starts[row], counts[row] = start, count
            tables[row, : len(request.pages)] = request.pages
        return [tokens, starts, counts, tables]

    def _run(self, parts: Sequence[tuple[Request, int, int]], batch: int, width: int) -> list[int]:
        inputs = self._inputs(parts, batch, width)
        tokens, self._pools = self._step(self._params, *inputs, self._pools)
        return tokens.tolist()[: len(parts)]

    def _admit(self, request: Request) -> bool:
        """Takes its pages, if there are enough, and reads all of its prompt but the last token."""
        needed = -(-request.limit // PAGE)
        if needed > len(self._free):
            return False
        request.pages = [self._free.popleft() for _ in range(needed)]
        known = len(request.tokens) - 1
        for start in range(0, known, CHUNK):
            self._run([(request, start, min(CHUNK, known - start))], 1, CHUNK)
        return True

    def serve(
        self, prompts: Iterable[Sequence[int]], count: int, ends: Collection[int] = ()
    ) -> Iterator[tuple[int, list[int]]]:
        """As each prompt is finished: its number, and it with up to `count` more tokens."""
        waiting = deque(Request(i, list(x), len(x) + count) for i, x in enumerate(prompts))
        for request in waiting:
            if not 0 < len(request.tokens) < request.limit <= self._capacity:
                raise ValueError(
                    f"prompt {request.number} has {len(request.tokens)} tokens and is to get "
                    f"{count} more; each must be at least 1, and together at most {self._capacity}"
                )
        running: list[Request] = []
        while waiting or running:
            while waiting and len(running) < self._batch and self._admit(waiting[0]):
                running.append(waiting.popleft())
            parts = [(request, len(request.tokens) - 1, 1) for request in running]
            for (request, _, _), token in zip(parts, self._run(parts, self._batch, 1), strict=True):
                request.tokens.append(token)
                if token in ends or len(request.tokens) == request.limit:
                    running.remove(request)
                    self._free += request.pages
                    yield request.number, request.tokens


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Continues prompts, several at a time.")
    parser.add_argument("model", help="a Hugging Face name or a folder")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--tokens", type=int, default=32, help="new tokens for each prompt")
    options = parser.parse_args(arguments)
    settings, tokenizer = load_config(options.model), load_tokenizer(options.model)
    params = llama.load_params(options.model, settings, tokenizer, "float32", "nearest")
    server = Server(Config.from_json(settings), params, "float32", batch=4, context=2048, pages=256)
    prompts = [tokenizer.encode(text).ids for text in options.prompts]
    ends = llama.end_tokens(options.model, settings)
    for number, tokens in server.serve(prompts, options.tokens, ends):
        print(f"[{number}] {tokenizer.decode(tokens)}", flush=True)


if __name__ == "__main__":
    main()
