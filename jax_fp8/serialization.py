"""An `Fp8Array`'s static part as text, for serializers that cannot carry Python objects."""

import json
from typing import Any

import jax
import numpy as np

from jax_fp8.array import Fp8Array
from jax_fp8.storage import Memo, Storage

_VERSION = 1


def storage_to_text(storage: Storage) -> str:
    storage.raise_fault()
    fields: dict[str, Any] = {
        "block": storage.block,
        "order": storage.order,
        "dtype": storage.dtype.name,
    }
    if storage.is_cache:
        fields["cache"] = True
    return json.dumps({"version": _VERSION, **fields})


def storage_from_text(text: str | bytes) -> Storage:
    fields = json.loads(text)
    if fields["version"] != _VERSION:
        raise ValueError(f"this Fp8Array was stored in format {fields['version']}; upgrade jax_fp8")
    block = None if fields["block"] is None else tuple(fields["block"])
    order, dtype = tuple(fields["order"]), np.dtype(fields["dtype"])
    return Storage(block, order, dtype, is_cache=fields.get("cache", False))


def register_for_export() -> None:
    """Lets `Exported.serialize` take functions with Fp8Arrays among their arguments or results."""

    def serialize(static: Any) -> bytes:
        storage, _ = static
        return storage_to_text(storage).encode()

    jax.export.register_pytree_node_serialization(
        Fp8Array,
        serialized_name="jax_fp8.Fp8Array",
        serialize_auxdata=serialize,
        deserialize_auxdata=lambda text: (storage_from_text(text), Memo(None)),
    )
