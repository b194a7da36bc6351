"""A program over rows, such as a norm or a rotary step, in one pass: jax_fp8_rows."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_fp8._src.core.blocks import Shape
from jax_fp8._src.core.formats import F32
from jax_fp8._src.native import targets
from jax_fp8._src.native.epilogue import OPS, Epilogue
from jax_fp8._src.primitives.fusion import Fusion
from jax_fp8._src.primitives.kernel import Call

RowsArgs = tuple[Array, ...]


@dataclass(frozen=True)
class Rows(Fusion[RowsArgs], name="fp8_rows"):
    """The program is an epilogue with no product. It may also `sum`, `slice` and `join` rows.

    Its sides are the arguments, which have the result's rank and broadcast along all but a row.
    """

    program: Epilogue
    shape: Shape

    def result_avals(self, args: RowsArgs) -> list[Any]:
        return [jax.core.ShapedArray(self.shape, self.program.results[0].dtype)]

    def parts(self, args: RowsArgs) -> list[Array]:
        values = {f"s{i}": x.astype(F32) for i, x in enumerate(args)}
        values |= {f"c{i}": jnp.asarray(x) for i, x in enumerate(self.program.constants)}
        for i, (op, *inputs) in enumerate(self.program.steps):
            if op == "sum":
                value = self._in_every_row(values[inputs[0]]).sum(-1, keepdims=True)
            elif op == "slice":
                value = self._in_every_row(values[inputs[0]])[..., int(inputs[1]) : int(inputs[2])]
            elif op == "join":
                value = jnp.concatenate([self._in_every_row(values[x]) for x in inputs], -1)
            else:
                value = OPS[op](*(values[x] for x in inputs))
            values[f"v{i}"] = value
        (result,) = self.program.results
        return [self._in_every_row(values[result.value]).astype(result.dtype)]

    def _in_every_row(self, x: Array) -> Array:
        return jnp.broadcast_to(x, (*self.shape[:-1], x.shape[-1] if x.ndim else 1))

    def call(self, args: RowsArgs) -> Call:
        attributes: dict[str, Any] = {"program": self.program.text}
        if self.program.constants.size:
            attributes["constants"] = self.program.constants
        result = jax.ShapeDtypeStruct(self.shape, self.program.results[0].dtype)
        return Call(targets.ROWS, args, [result], attributes)
