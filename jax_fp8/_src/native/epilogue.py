"""The epilogue program: f32 elementwise steps over the product and its side operands."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core.formats import BF16, F16, F32, FP8, short_name


def _round_through(dtype: np.dtype, x: Array) -> Array:
    # The barrier stops XLA from cancelling the two casts.
    return lax.optimization_barrier(x.astype(dtype))


OPS: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "pow": jnp.power,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "select": jnp.where,
    "neg": lax.neg,
    "abs": lax.abs,
    "exp": lax.exp,
    "expm1": lax.expm1,
    "log": lax.log,
    "log1p": lax.log1p,
    "tanh": lax.tanh,
    "logistic": lax.logistic,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "sqrt": lax.sqrt,
    "rsqrt": lax.rsqrt,
    **{f"round_{short_name(t)}": functools.partial(_round_through, t) for t in (*FP8, BF16, F16)},
}

PRODUCT = "acc"

# An operation, then the names of its inputs.
Step = tuple[str, ...]


@dataclass(frozen=True)
class Result:
    value: str
    dtype: np.dtype
    absmax: bool = False


@dataclass(frozen=True)
class Epilogue:
    """Values are named `acc`, `s0`... (sides), `c0`... (constants) and `v0`... (steps)."""

    results: tuple[Result, ...]
    steps: tuple[Step, ...] = ()
    # As f32 bytes, so that equality tells -0 from 0 and holds for NaN.
    constant_bytes: bytes = b""
    # How many values, from the product on through the steps, the program wrote in bf16.
    bf16_values: int = 0

    @classmethod
    def cast_to(cls, dtype: np.dtype) -> "Epilogue":
        return cls((Result(PRODUCT, dtype),), bf16_values=int(dtype == BF16))

    @property
    def constants(self) -> np.ndarray:
        return np.frombuffer(self.constant_bytes, np.float32)

    @property
    def text(self) -> str:
        outputs = [("absmax" if each.absmax else "out", each.value) for each in self.results]
        return "; ".join(" ".join(statement) for statement in (*self.steps, *outputs))

    def evaluate(self, product: Array, sides: Sequence[Array]) -> list[Array]:
        """The program in plain JAX, which on an f32 product is its specification.

        After a bf16 product the steps written in bf16 stay so, for cuBLASLt to take them.
        """
        values = {PRODUCT: product}
        values |= {f"s{i}": side for i, side in enumerate(sides)}
        values |= {f"c{i}": jnp.asarray(constant) for i, constant in enumerate(self.constants)}
        for i, (op, *inputs) in enumerate(self.steps):
            dtype = product.dtype if i + 1 < self.bf16_values else F32
            values[f"v{i}"] = OPS[op](*(values[name].astype(dtype) for name in inputs))
        outputs = []
        for result in self.results:
            value = jnp.broadcast_to(values[result.value].astype(F32), product.shape)
            outputs.append((absmax(value) if result.absmax else value).astype(result.dtype))
        return outputs


def magnitude_bits(x: Array) -> Array:
    """Integers that order as |x| does, with NaN on top. XLA's float max can drop a NaN."""
    return lax.bitcast_convert_type(x.astype(F32), jnp.int32) & 0x7FFFFFFF


def absmax(x: Array) -> Array:
    return lax.bitcast_convert_type(jnp.max(magnitude_bits(x), initial=0), F32)
