"""A decoding step as servers spell it, against the same tokens in a plain dense cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fp8 as fp8
from benchmarks.results import report
from benchmarks.timing import interleaved

SLOTS, HEADS, KV_HEADS, DEPTH = 16384, 32, 8, 128
# Each has its own cache, which hides the call's dispatch and keeps the caches out of L2.
LAYERS = 8
RNG = np.random.default_rng(0)

Layer = Callable[[Any, Array, Array], tuple[Any, Array]]


def random(*shape: int) -> Array:
    return jnp.asarray(RNG.standard_normal(shape, np.float32))


def attend(q: Array, keys: Array, values: Array, position: Array, sink: bool = False) -> Array:
    scores = jnp.einsum("kgd,skd->kgs", q.reshape(keys.shape[1], -1, q.shape[-1]), keys) / 11
    scores = jnp.where(jnp.arange(len(keys)) <= position, scores, -1e30)
    if sink:
        scores = jnp.concatenate([scores, jnp.ones((*scores.shape[:-1], 1))], -1)
    weights = jax.nn.softmax(scores)
    mixed = jnp.einsum("kgs,skd->kgd", weights[..., :-1] if sink else weights, values)
    return mixed.reshape(HEADS, -1)


def dense(cache: Any, q: Array, position: Array, sink: bool = False) -> tuple[Any, Array]:
    cache = [x.at[position].set(q[:KV_HEADS]) for x in cache]
    return cache, attend(q, cache[0], cache[1], position, sink)


def paged(table: Array, by_slot: bool, cache: Any, q: Array, position: Array) -> tuple[Any, Array]:
    size, vector = cache[0].shape[1], (KV_HEADS, DEPTH)
    page, place = table[position // size], position % size
    if by_slot:
        slot = page * size + place
        cache = [x.reshape(-1, *vector).at[slot].set(q[:KV_HEADS]).reshape(x.shape) for x in cache]
    else:
        cache = [x.at[page, place].set(q[:KV_HEADS]) for x in cache]
    keys, values = (x[table].reshape(-1, *vector) for x in cache)
    return cache, attend(q, keys, values, position)


def latent(cache: Any, q: Array, position: Array) -> tuple[Any, Array]:
    rows = cache[0].at[position].set(q[:1])
    return [rows], jnp.pad(attend(q, rows, rows[..., :512], position), ((0, 0), (0, 64)))


def decoding(layer: Layer, shapes: Sequence[tuple[int, ...]], tokens: int) -> tuple[Any, int]:
    """A step through the layers, and its temporary bytes."""

    def step(caches: Any, q: Array, position: Array) -> tuple[Any, Array]:
        new = []
        for cache in caches:
            cache, q = layer(cache, q, position)
            new.append(cache)
        return new, q

    wide = [random(*shape) for shape in shapes]
    args = random(HEADS, shapes[0][-1]), jnp.int32(tokens - 1)
    first = fp8.quantize_cache(wide, layer, wide, *args)
    caches = [fp8.quantize_cache_like(wide, first) for _ in range(LAYERS)]
    jitted = jax.jit(fp8.rewrite(step, strict=True), donate_argnums=0)
    compiled = jitted.lower(caches, *args).compile()

    def run() -> Array:
        caches[:], q = compiled(caches, *args)
        return q

    memory: Any = compiled.memory_analysis()
    return run, memory.temp_size_in_bytes


def cases(tokens: int, slots: int) -> dict[str, tuple[Any, int]]:
    plain = [(slots, KV_HEADS, DEPTH)] * 2
    found = {"Dense": decoding(dense, plain, tokens)}
    found["With a sink"] = decoding(functools.partial(dense, sink=True), plain, tokens)
    for size, by_slot in (16, False), (256, False), (16, True):
        table = jnp.asarray(RNG.permutation(slots // size), np.int32)
        name = f"Pages of {size}" + ", written by flat slot" * by_slot
        pools = [(slots // size, size, KV_HEADS, DEPTH)] * 2
        found[name] = decoding(functools.partial(paged, table, by_slot), pools, tokens)
    return found | {"Latent, 576 wide": decoding(latent, [(slots, 1, 576)], tokens)}


def report_padding() -> None:
    keys, values = fp8.quantize_cache([random(SLOTS, KV_HEADS, DEPTH) for _ in "kv"], None)

    @jax.jit
    @fp8.rewrite
    def prefill(q: Array, keys: Array, values: Array, padding: Array) -> Array:
        rows, positions = jnp.arange(len(q))[:, None], jnp.arange(SLOTS)
        visible = (positions <= rows) & (positions >= padding)
        return jax.nn.dot_product_attention(q, keys, values, mask=visible)

    q = random(128, HEADS, DEPTH)
    seconds = interleaved({n: functools.partial(prefill, q, keys, values, n) for n in (0, 64)}, 15)
    rows = [(n, time * 1e3, time / seconds[0]) for n, time in seconds.items()]
    report("serving.padding", f"A prefill of 128 in {SLOTS} slots", ("padding", "ms", "time"), rows)


def main() -> None:
    for tokens, slots in (100, SLOTS), (4096, 4096):
        found = cases(tokens, slots)
        seconds = interleaved({name: run for name, (run, _) in found.items()}, rounds=21)
        rows = [
            (name, seconds[name] / LAYERS * 1e6, seconds["Dense"] / seconds[name], temporary >> 10)
            for name, (_, temporary) in found.items()
        ]
        headings = "cache", "µs a layer", "speed", "temporary KiB"
        report(f"serving.{tokens}", f"{tokens} tokens in {slots} slots", headings, rows)
    report_padding()


if __name__ == "__main__":
    main()
