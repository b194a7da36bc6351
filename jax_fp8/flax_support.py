"""What Flax must be told of `Fp8Array`. It is told once the program imports it, if ever."""

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any

import jax

from jax_fp8.array import Fp8Array, from_stored, is_fp8_array
from jax_fp8.serialization import storage_from_text, storage_to_text


def _to_state(q: Fp8Array) -> dict[str, Any]:
    (data, scale), (storage, _) = q.tree_flatten()
    return {"data": data, "scale": scale, "storage": storage_to_text(storage)}


def _from_state(target: Fp8Array, state: Any) -> Fp8Array:
    if is_fp8_array(state):
        return state
    if not isinstance(state, dict) or not {"data", "scale"} <= state.keys():
        raise ValueError(
            "the target has an Fp8Array where the stored tree has none; "
            "restore into the wide parameters, and then quantize them"
        )
    # Orbax stores the leaves alone, and then the target says how to read them.
    _, (storage, _) = target.tree_flatten()
    if "storage" in state:
        storage = storage_from_text(state["storage"])
    ndim = state["data"].ndim
    block, order = storage.full_block(ndim), storage.full_order(ndim)
    return from_stored(state["data"], state["scale"], block, order, storage.dtype, storage.is_cache)


def _register_state(serialization: Any) -> None:
    serialization.register_serialization_state(Fp8Array, _to_state, _from_state, override=True)


def _explain_shape_errors(scope: Any) -> None:
    """Linen checks a parameter by its leaves' shapes, and would blame the checkpoint."""
    param = scope.Scope.param

    @functools.wraps(param)
    def explained(self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return param(self, name, *args, **kwargs)
        except scope.errors.ScopeParamShapeError as error:
            held = jax.tree.leaves(self.get_variable("params", name), is_leaf=is_fp8_array)
            if any(map(is_fp8_array, held)):
                error.args = (
                    f'parameter "{name}" in "{self.path_text}" is an Fp8Array of shape '
                    f"{held[0].shape}, which Flax cannot read by itself. Wrap the function in "
                    "jax_fp8.rewrite, and pass the parameters as an argument rather than closing "
                    "over them: jax_fp8.rewrite(model.apply)(params, x).",
                )
            raise

    scope.Scope.param = explained


_HOOKS: dict[str, Callable[[Any], None]] = {
    "flax.serialization": _register_state,
    "flax.core.scope": _explain_shape_errors,
}


class _AfterImport(importlib.abc.MetaPathFinder):
    """Importing Flax just for this would add a second to every program's start."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _HOOKS else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: Any) -> None:
                execute(module)
                _HOOKS[name](module)

            spec.loader.exec_module = execute_and_tell
        return spec


def install() -> None:
    for name, hook in _HOOKS.items():
        if name in sys.modules:
            hook(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport())
