"""Quantizes new vectors and writes them to a cache in place: jax_fp8_write, with scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from jax_fp8._src.core.formats import F32
from jax_fp8._src.native import targets
from jax_fp8._src.primitives.cache_form import CacheForm
from jax_fp8._src.primitives.fusion import Fusion
from jax_fp8._src.primitives.kernel import Call
from jax_fp8._src.primitives.write import Write, WriteArgs

# The call has one thread. Past this size, quantizing apart with several is faster.
_MOST_ELEMENTS = 1 << 18


class WriteVectorsArgs(NamedTuple):
    # The first three are as a `Write`'s, but the codes are bytes and the update is wide.
    codes: Array
    update: Array
    starts: Array
    scales: Array
    # What is taken from the update first. It broadcasts.
    offset: Array | None


@dataclass(frozen=True)
class WriteVectors(Fusion[WriteVectorsArgs], name="fp8_write_vectors"):
    """Gives the codes and the scales."""

    write: Write
    form: CacheForm  # Of the update.

    def result_avals(self, args: WriteVectorsArgs) -> list[Any]:
        return [jax.typeof(x).update(weak_type=False) for x in (args.codes, args.scales)]

    def parts(self, args: WriteVectorsArgs) -> list[Array]:
        new = self.form.quantize(args.update, args.offset)
        assert new.scale is not None
        pairs = (args.codes, new.data), (args.scales, new.scale)
        return [self.write.bind(WriteArgs(old, update, args.starts))[0] for old, update in pairs]

    def call(self, args: WriteVectorsArgs) -> Call | None:
        is_last_axis = self.form.axis == args.update.ndim - 1
        if not is_last_axis or not 0 < args.update.size <= _MOST_ELEMENTS:
            return None
        operands = [args.codes, args.update, args.starts, args.scales]
        operands += [] if args.offset is None else [args.offset.astype(F32)]
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (args.codes, args.scales)]
        attributes = {"axes": targets.int_array(self.write.axes)}
        formats = [self.form.dtype] * 2
        return Call(
            targets.WRITE, operands, results, attributes, aliases={0: 0, 3: 1}, formats=formats
        )

    def batch(self, mapped: Any, args: WriteVectorsArgs, axes: Any) -> tuple[Sequence[Array], int]:
        """The cache's mapped axis stays where it is, because moving it would be a copy."""
        position = axes.codes or 0
        return jax.vmap(self.parts, (axes,), position)(args), position
