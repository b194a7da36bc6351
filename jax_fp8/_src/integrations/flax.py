"""What Flax must be told of `Fp8Array`. It is told once the program imports it, if ever."""

import importlib.abc
import importlib.machinery
import json
import sys
from typing import Any

from jax_fp8._src.array.encoding import Encoding
from jax_fp8._src.array.fp8_array import Fp8Array, from_held, is_fp8_array
from jax_fp8._src.array.held import Held

_MODULE = "flax.serialization"


def _to_state(q: Fp8Array) -> dict[str, Any]:
    leaves, encoding = q.tree_flatten()
    named = dict(zip(encoding.leaf_names, leaves, strict=True))
    return {**named, "encoding": encoding.to_text()}


def _from_state(target: Fp8Array, state: Any) -> Fp8Array:
    if is_fp8_array(state):
        return state
    keys = set(state) if isinstance(state, dict) else set()
    if keys == {"data", "scale", "storage"}:
        return _from_first_format(state)
    if keys == {"data", "scale"}:
        raise ValueError(
            "jax_fp8 0.2 or earlier stored this Fp8Array, and its axes may lie in another order; "
            "restore the tree with no target, and pass it to jax_fp8.upgrade"
        )
    # Orbax stores the leaves alone, and then the target says how to read them.
    _, encoding = target.tree_flatten()
    if "encoding" in keys:
        encoding = Encoding.from_text(state["encoding"])
    if "scales" not in keys:
        raise ValueError(
            "the target has an Fp8Array where the stored tree has none; "
            "restore into the wide parameters, and then quantize them"
        )
    names = encoding.leaf_names
    if set(names) != keys - {"encoding"}:
        raise ValueError(
            f"the target has {', '.join(names)}, but the stored tree has {sorted(keys)}"
        )
    return from_held(Held.of_leaves(encoding, [state[name] for name in names]).on_device())


def _from_first_format(state: dict[str, Any]) -> Fp8Array:
    fields = json.loads(state["storage"])
    stored = fields["block"], fields["order"], fields["dtype"], fields.get("cache", False)
    return from_held(Held.of_stored(state["data"], state["scale"], *stored).on_device())


def _register(serialization: Any) -> None:
    serialization.register_serialization_state(Fp8Array, _to_state, _from_state, override=True)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Importing Flax just for this would add a second to every program's start."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _MODULE:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: Any) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_tell
        return spec


def install() -> None:
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    sys.meta_path.insert(0, _AfterImport())
