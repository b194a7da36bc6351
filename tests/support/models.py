"""Small models, as people write them."""

import jax
import jax.numpy as jnp
from jax import lax

import jax_fp8 as fp8
from tests.support import normal

D, E, H, T = 32, 4, 48, 16
X = normal(0, (T, D))


def weights(**shapes):
    return {
        name: jnp.asarray(normal(seed, shape) * shape[-2] ** -0.5)
        for seed, (name, shape) in enumerate(shapes.items(), 1)
    }


def in_fp8(tree):
    return {name for name, x in tree.items() if isinstance(x, fp8.Fp8Array)}


# The names say nothing of the roles: `a` scores the experts.
MIXTURE = weights(a=(D, E), b=(E, D, H))


def dense_mixture(p, x):
    gates, chosen = lax.top_k(jax.nn.softmax(x @ p["a"]), 2)
    mix = (jax.nn.one_hot(chosen, E) * gates[..., None]).sum(1)
    return jnp.einsum("te,teh->th", mix, jnp.einsum("td,edh->teh", x, p["b"]))


def gathered_mixture(p, x):
    return jnp.einsum("td,tdh->th", x, p["b"][(x @ p["a"]).argmax(-1)])


def ragged_mixture(p, x):
    chosen = lax.top_k(x @ p["a"], 1)[1][:, 0]
    order = jnp.argsort(chosen)
    return lax.ragged_dot(x[order], p["b"], jnp.bincount(chosen, length=E))[jnp.argsort(order)]


def switched_mixture(p, x):
    experts = [lambda x, i=i: x @ p["b"][i] for i in range(E)]
    return lax.switch((x.mean(0) @ p["a"]).argmax(), experts, x)


def masked_mixture(p, x):
    scores = x @ p["a"]
    gates = jnp.where(scores >= jnp.sort(scores)[:, -2:-1], jax.nn.sigmoid(scores), 0)
    return sum(gates[:, i : i + 1] * (x @ p["b"][i]) for i in range(E))


def scanned_mixture(p, x):
    return lax.map(lambda x: jax.checkpoint(dense_mixture)(p, x), x.reshape(2, -1, D))


MIXTURES = [
    dense_mixture,
    gathered_mixture,
    ragged_mixture,
    switched_mixture,
    masked_mixture,
    scanned_mixture,
]

LORA = weights(w=(D, H), a=(D, 4), b=(4, H))


def merged_lora(p, x):
    return x @ (p["w"] + 2 * p["a"] @ p["b"])


def separate_lora(p, x):
    return x @ p["w"] + (x @ p["a"]) @ p["b"] * 2


TIED = weights(table=(100, D), w=(D, D), v=(D, D))
TOKENS = jnp.arange(T) * 5


def tied(p, tokens):
    return jnp.tanh(p["table"][tokens] @ p["w"]) @ p["v"] @ p["table"].T
