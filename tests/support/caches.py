"""A small cache, and the ways in which models write to it, move it and carry it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_fp8 as fp8
from tests.support import (
    normal,
)

L, B, S, H, D = 3, 2, 24, 2, 16
SHAPE = B, S, H, D
SIZE = B * S * H * D


def run(function, cache, *args):
    return jax.jit(fp8.rewrite(function, strict=True))(cache, *args)


def assert_in_place(function, cache, *args, size):
    """With donation, no instruction but our calls makes an array of `size` elements."""
    program = jax.jit(fp8.rewrite(function), donate_argnums=0).lower(cache, *args).compile()
    made = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", program.as_text())
    free = ("parameter", "custom-call", "get-tuple-element", "bitcast")
    sizes = {op: n for shape, op in made if (n := np.prod([*map(int, shape.split(","))])) >= size}
    assert not {op for op in sizes if op not in free}
    assert "jax_fp8_write" in program.as_text()
    assert program.memory_analysis().alias_size_in_bytes > 0


def write(cache, new, position):
    return lax.dynamic_update_slice_in_dim(cache, new, position, 1)


ROWS = np.arange(B)
WRITES = {
    "a slice": ((B, 3, H, D), write, 5),
    "a slice that is clamped": ((B, 3, H, D), write, S - 1),
    "from the end": ((B, 3, H, D), write, -4),
    "a narrow index": ((B, 1, H, D), write, np.uint8(200)),
    "one position": ((B, H, D), lambda c, x, p: c.at[:, p].set(x), 7),
    "a static range": ((B, 4, H, D), lambda c, x, p: c.at[:, 2:6].set(x), 0),
    "a position for each": ((B, H, D), lambda c, x, p: c.at[ROWS, p].set(x), np.array([3, -2])),
    "one out of range": ((B, H, D), lambda c, x, p: c.at[ROWS, p].set(x), np.array([S, 4])),
    "clipped": ((B, H, D), lambda c, x, p: c.at[ROWS, p].set(x, mode="clip"), np.array([99, 4])),
    "several for each": (
        (B, 2, H, D),
        lambda c, x, p: c.at[ROWS[:, None], p].set(x),
        np.array([[1, 9], [S + 1, 0]]),
    ),
    "shared positions": ((B, 2, H, D), lambda c, x, p: c.at[:, p].set(x), np.array([9, 1])),
    "one head": ((B, D), lambda c, x, p: c.at[:, p, 1].set(x), 2),
    "vmapped slices": (
        (B, 2, H, D),
        jax.vmap(lambda c, x, p: lax.dynamic_update_slice_in_dim(c, x, p, 0)),
        np.array([S, 6]),
    ),
    "vmapped positions": ((B, H, D), jax.vmap(lambda c, x, p: c.at[p].set(x)), np.array([S, 6])),
}


MOVES = {
    "concatenation": lambda c, x: jnp.concatenate([c, x], 1),
    "in front": lambda c, x: jnp.concatenate([x, c], 1),
    "a sliding window": lambda c, x: jnp.concatenate([c[:, 2:], x], 1),
    "from empty": lambda c, x: jnp.concatenate([c[:, :0], x], 1),
    "a ring": lambda c, x: write(jnp.roll(c, -2, 1), x, S - 2),
    "beams reordered": lambda c, x: write(c, x, 0)[jnp.array([1, 1])],
    "grown": lambda c, x: write(jnp.pad(c, ((0, 0), (0, 8), (0, 0), (0, 0))), x, S),
    "a slot cleared": lambda c, x: jnp.where(ROWS[:, None, None, None] == 0, 0, write(c, x, 1)),
    "only if active": lambda c, x: jnp.where(ROWS[:, None, None, None] == 0, write(c, x, 1), c),
    "transposed and back": lambda c, x: (
        c.swapaxes(1, 2).at[:, :, 4:6].set(x.swapaxes(1, 2)).swapaxes(1, 2)
    ),
    "by layer": lambda c, x: c.at[1].set(c[1].at[3:5].set(x[0])),
    "to another layer": lambda c, x: c.at[0].set(c[1].at[3:5].set(x[0])),
    "stacked in another order": lambda c, x: jnp.stack([c[i].at[3:5].set(x[i]) for i in (1, 0)]),
    "one layer twice": lambda c, x: jnp.stack([c[0].at[3:5].set(x[0]).at[4:6].set(x[1]), c[1]]),
    "stacked again": lambda c, x: jnp.stack([c[i].at[3:5].set(x[i]) for i in range(B)]),
}


def in_scan(cache, new):
    return lax.scan(lambda c, i: (write(c, new, 2 * i), None), cache, jnp.arange(3))[0]


def in_while(cache, new):
    def body(state):
        return state[0] + 3, write(state[1], new, state[0])

    return lax.while_loop(lambda state: state[0] < 7, body, (0, cache))[1]


def in_cond(cache, new):
    return lax.cond(new.sum() > -1e3, lambda c: write(c, new, 4), lambda c: c, cache)


CONTROL = {
    "scan": in_scan,
    "while": in_while,
    "cond": in_cond,
    "nested": lambda c, x: lax.fori_loop(0, 2, lambda i, c: in_cond(in_while(c, x), x), c),
    "remat": jax.checkpoint(in_scan),
    "jit": jax.jit(in_while),
}


def attend(q, k, v, position):
    return jax.nn.dot_product_attention(q, k, v, mask=jnp.arange(S) <= position)


def layers_carried(cache, x, position):
    def layer(carry, i):
        x, stacks = carry
        stacks = [lax.dynamic_update_slice(c, x[None], (i, 0, position, 0, 0)) for c in stacks]
        return (attend(x, stacks[0][i], stacks[1][i], position), stacks), None

    return lax.scan(layer, (x, cache), jnp.arange(L))[0]


def layers_scanned(cache, x, position):
    def layer(x, own):
        own = [write(c, x, position) for c in own]
        return attend(x, *own, position), own

    return lax.scan(layer, x, cache)


def layers_rematerialized(cache, x, position):
    @jax.checkpoint
    def layer(x, own):
        own = [write(c, x, position) for c in own]
        if jax.sharding.get_abstract_mesh().auto_axes:
            own = lax.with_sharding_constraint(own, jax.P("x", None, "y"))
        return attend(x, *own, position), own

    return lax.scan(layer, x, cache)


def layers_unrolled(cache, x, position):
    for i in range(L):
        cache = [c.at[i, :, position].set(x[:, 0]) for c in cache]
        x = attend(x, cache[0][i], cache[1][i], position)
    return x, cache


def layers_put_back(cache, x, position):
    for i in range(L):
        own = [write(cache[0][i], x, position), cache[1][i].at[ROWS, position].set(x[:, 0])]
        cache = [c.at[i].set(layer) for c, layer in zip(cache, own, strict=True)]
        x = attend(x, *own, position)
    return x, cache


def layers_stacked_anew(cache, x, position):
    layers = []
    for own in zip(*cache, strict=True):
        layers.append([write(c, x, position) for c in own])
        x = attend(x, *layers[-1], position)
    return x, [jnp.stack(each) for each in zip(*layers, strict=True)]


def keys_beside_values(cache, x, position):
    (both,) = cache
    for i in range(L):
        both = both.at[i, :, :, position].set(jnp.stack([x[:, 0]] * 2))
        x = attend(x, both[i, 0], both[i][1], position)
    return x, [both]


STACKS = [
    layers_carried,
    layers_scanned,
    layers_rematerialized,
    layers_unrolled,
    layers_put_back,
    layers_stacked_anew,
    keys_beside_values,
]


def stacks_for(step):
    if step is keys_beside_values:
        return [normal(0, (L, 2, *SHAPE))]
    return [normal(seed, (L, *SHAPE)) for seed in (0, 1)]
