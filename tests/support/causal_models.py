"""Random causal models, with their masks, dispatch and mixing spelled in many ways.

Each block takes new weights from `p`, the tokens `h` as [T, D], and the model's other inputs.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support import normal

# All alike, so that no axis can be known by its size.
T = D = 40
E = 4
TRI = np.tri(T, dtype=np.float32)
INPUTS = {
    "positions": np.arange(T, dtype=np.int32),
    "mask": TRI > 0,
    "decay": TRI * normal(1, (T, T)) / 6,
    "keys": normal(2, (T, D)),
    "values": normal(3, (T, D)),
}


def _i():
    return jnp.arange(T)


MASKS = [
    lambda x, s: jnp.tril(x),
    lambda x, s: jnp.triu(x.T).T,
    lambda x, s: x * TRI,
    lambda x, s: jnp.where(TRI > 0, x, 0),
    lambda x, s: jnp.where(_i()[:, None] - _i() >= 0, x, 0),
    lambda x, s: jnp.where(s["positions"][:, None] >= s["positions"], x, 0),
    lambda x, s: x * (s["positions"][:, None] - s["positions"] > -1),
    lambda x, s: x * jnp.clip(_i()[:, None] - _i() + 1.0, 0, 1),
    lambda x, s: x * jnp.cumsum(jnp.eye(T), 0),
    lambda x, s: jnp.where(s["mask"], x, 0),
    lambda x, s: x * s["decay"],
]
# Each gives `matrix @ h`.
MIXINGS = [
    lambda matrix, h: matrix @ h,
    lambda matrix, h: (h.T @ matrix.T).T,
    lambda matrix, h: jnp.einsum("sd,ts->td", h, matrix),
    lambda matrix, h: jnp.einsum("ts,shd->thd", matrix, h.reshape(T, 2, -1)).reshape(T, D),
    lambda matrix, h: jax.vmap(lambda column: matrix @ column, 1, 1)(h),
    lambda matrix, h: jax.vmap(lambda row: row @ h)(matrix),
    lambda matrix, h: matrix @ h.ravel().reshape(T, D),
    lambda matrix, h: (h.T.ravel().reshape(D, T) @ matrix.T).T,
    lambda matrix, h: matrix @ lax.map(jnp.tanh, h),
    lambda matrix, h: matrix @ h[_i()],
    lambda matrix, h: matrix @ jnp.zeros((T, D)).at[_i()].add(h),
    lambda matrix, h: jnp.concatenate([matrix[:20, :20] @ h[:20], matrix[20:] @ h]),
]
# Each gives a dense layer of `h`.
LAYERS = [
    lambda w, h: h @ w,
    lambda w, h: h @ w.T,
    lambda w, h: (w @ h.T).T,
    lambda w, h: jnp.einsum("nk,tk->tn", w, h),
    lambda w, h: jax.vmap(lambda row: w @ row)(h),
    lambda w, h: (h.reshape(2, -1, D) @ w).reshape(T, D),
    lambda w, h: jnp.einsum("thd,hdn->tn", h.reshape(T, 2, -1), w.reshape(2, -1, D)),
    lambda w, h: h @ jnp.tanh(w),
]


def dense(p, h, s):
    return p.choice(LAYERS)(p.new(D, D), h)


def gain(p, h, s):
    w = p.new(D)
    return jnp.einsum("...k,k->...k", h, w) if p.choice([0, 1]) else jnp.einsum("k,tk->tk", w, h)


def masked_weight(p, h, s):
    return p.choice(MIXINGS)(p.choice(MASKS)(p.new(T, T), s), h)


def given_matrix(p, h, s):
    """Nothing in the program shows these to be causal."""
    matrix = p.choice([lambda: s["decay"], lambda: TRI / 6, lambda: p.new(T, T, mask=TRI)])()
    return p.choice(MIXINGS)(matrix, h)


def attention(p, h, s):
    q, k, v = (dense(p, h, s) if p.choice([0, 1]) else h for _ in range(3))
    scores = p.choice([lambda: q @ k.T, lambda: jnp.einsum("sd,td->ts", k, q)])()
    weights = p.choice(MASKS)(p.choice([jnp.exp, jax.nn.sigmoid, jnp.abs])(jnp.tanh(scores)), s)
    return p.choice(MIXINGS)(weights / (1 + jnp.abs(weights).sum(-1, keepdims=True)), v)


def given_keys(p, h, s):
    scores = dense(p, h, s) @ s["keys"].T / 6
    if p.choice([0, 1]):
        return jax.nn.softmax(scores + jnp.where(TRI > 0, 0, -jnp.inf)) @ s["values"]
    return p.choice([MASKS[i] for i in (0, 1, 3, 4, 5, 6, 9)])(scores, s) @ s["values"]


def recurrence(p, h, s):
    def step(state, qkv):
        state = 0.9 * state + jnp.outer(qkv[1], qkv[2]) / 6
        return state, qkv[0] @ state

    return lax.scan(step, jnp.zeros((D, D)), [dense(p, h, s) for _ in range(3)])[1]


def depthwise(p, h, s):
    windows = jnp.stack([jnp.pad(h, ((i, 0), (0, 0)))[:T] for i in range(9)], 1)
    return jnp.einsum("tkd,kd->td", windows, p.new(9, D))


def dispatched(p, h, s):
    chosen = p.choice([lambda: (h @ p.new(D, E)).argmax(-1), lambda: s["positions"] % E])()
    experts = jax.nn.one_hot(chosen, E, dtype=jnp.int32)
    dispatch = jax.nn.one_hot(jnp.cumsum(experts, 0) * experts - 1, T)
    if p.choice([0, 1]):
        inputs = jnp.einsum("tec,td->ecd", dispatch, h)
    else:
        inputs = (dispatch.reshape(T, -1).T @ h).reshape(E, T, D)
    run = p.choice([jax.vmap(jnp.matmul), lambda x, w: jnp.einsum("ecm,efm->ecf", x, w)])
    return jnp.einsum("tec,ecd->td", dispatch, run(inputs, p.new(E, D, D)))


def gathered(p, h, s):
    experts = jnp.asarray(p.new(E, D, D))[(h @ p.new(D, E)).argmax(-1)]
    if p.choice([0, 1]):
        return jnp.einsum("td,tdn->tn", h, experts)
    return jnp.einsum("td,ndt->tn", h, experts.T)


def ragged(p, h, s):
    chosen = (h @ p.new(D, E)).argmax(-1)
    order = jnp.argsort(chosen)
    rows = lax.ragged_dot(h[order], p.new(E, D, D), jnp.bincount(chosen, length=E))
    return rows[jnp.argsort(order)]


BLOCKS = [dense, gain, recurrence, depthwise, dispatched, gathered, ragged, given_keys]
BLOCKS += 2 * [masked_weight, given_matrix, attention]


WRAPPERS = [
    *3 * [lambda f: f],
    jax.jit,
    jax.checkpoint,
    lambda f: lambda h: lax.scan(lambda h, _: (f(h), None), h, length=2)[0],
    lambda f: lambda h: lax.cond(h[0, 0] < 99, f, jnp.zeros_like, h),
    lambda f: lambda h: jax.vmap(f)(jnp.stack([h, -h]))[0],
]


class _Draws:
    """The same choices on every run. Given no parameters, it makes them."""

    def __init__(self, seed, params=None):
        self._random, self._given, self.made = np.random.default_rng(seed), params, []

    def choice(self, options):
        return options[self._random.integers(len(options))]

    def new(self, *shape, mask=1):
        self.made.append(normal(len(self.made), shape) * np.float32(mask) / 6)
        return self.made[-1] if self._given is None else self._given[len(self.made) - 1]


def random_model(seed):
    """A function of its parameters, the tokens as [T, D], and `INPUTS`; and those parameters."""

    def run(p, h, inputs):
        for _ in range(3):
            block = p.choice(BLOCKS)
            # JAX cannot map a ragged dot over its rows alone.
            wrap = p.choice(WRAPPERS[:-1] if block is ragged else WRAPPERS)
            mixed = wrap(lambda h, block=block: block(p, h, inputs))(h)
            h = jnp.tanh(mixed) + (h if p.choice([0, 1]) else 0)
        return dense(p, h, inputs)

    draws = _Draws(seed)
    jax.eval_shape(lambda h, inputs: run(draws, h, inputs), normal(0, (T, D)), INPUTS)
    return lambda params, h, inputs: run(_Draws(seed, params), h, inputs), draws.made
