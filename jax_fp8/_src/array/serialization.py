"""Lets `Exported.serialize` take functions with Fp8Arrays among their arguments or results."""

import json

import jax

from jax_fp8._src.array.encoding import Encoding
from jax_fp8._src.array.fp8_array import Fp8Array


def _deserialize(text: bytes) -> Encoding:
    if json.loads(text)["version"] == 1:
        raise ValueError(
            "this function was exported with jax_fp8 0.2, whose Fp8Arrays had other leaves; "
            "export it again"
        )
    return Encoding.from_text(text)


def register_for_export() -> None:
    jax.export.register_pytree_node_serialization(
        Fp8Array,
        serialized_name="jax_fp8.Fp8Array",
        serialize_auxdata=lambda encoding: encoding.to_text().encode(),
        deserialize_auxdata=_deserialize,
    )
