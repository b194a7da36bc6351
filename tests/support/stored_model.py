"""The model of the files in stored/, which earlier releases wrote. Never write those again."""

import jax
import jax.numpy as jnp
import numpy as np

X = np.arange(16, dtype=np.float32).reshape(2, 8) % 5 - 2


def _values(*shape):
    """No matrix of these equals its transpose, and no two blocks have one scale."""
    count = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    return (count * 7 % 13 - 6) * (1 + count) / count.size


def weights():
    return {
        "square": _values(8, 8),
        "stack": _values(3, 8, 8),
        "partial": _values(8, 10),
        "layers": [{"rows": _values(6, 10), "bias": _values(6)}],
        "table": _values(5, 6),
    }


def cache():
    return _values(2, 4, 4)


def recipe(fp8):
    spec = fp8.Spec(block=(4, 4))
    return fp8.Recipe(spec, spec, spec)


def forward(params, x):
    x = x @ params["square"]
    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])
    (layer,) = params["layers"]
    x = jnp.tanh(x @ params["partial"]) @ layer["rows"].T + layer["bias"]
    return x + params["table"][jnp.array([4, 1])]
