"""A small layer, and JAX's ways to wrap it."""

import jax
import jax.numpy as jnp
from jax import lax


def layer(x, w):
    return jnp.tanh(x @ w * 0.125 + 1)


def custom_jvp(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), 2 * tangents[0]))
    return wrapped


def custom_vjp(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda x, w: (wrapped(x, w), None), lambda _, g: (2 * g, None))
    return wrapped


WRAPPERS = {
    "jit": jax.jit,
    "scan": lambda f: lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0],
    "while": lambda f: (
        lambda x, w: lax.while_loop(
            lambda s: s[0] < 2 + 0 * x.sum(), lambda s: (s[0] + 1, f(s[1], w)), (0, x)
        )[1]
    ),
    "cond": lambda f: lambda x, w: lax.cond(x.sum() > -99, f, lambda x, w: x, x, w),
    "remat": jax.checkpoint,
    "custom_jvp": custom_jvp,
    "custom_vjp": custom_vjp,
    "vmap": lambda f: lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, -x]), w)[0],
}
