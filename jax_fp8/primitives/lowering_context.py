"""The devices that JAX does not pass to a lowering rule, but that ours need."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.interpreters import mlir


class _Keepalives(list):
    """Compiling needs these and running does not, so a serialized executable leaves them out."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


@contextlib.contextmanager
def ready_for_custom_partitioning(context: Any, platform: str | None) -> Iterator[Any]:
    """A lowering context within which a rule may use `custom_partitioning`.

    That wants devices, if only to give a mesh its shape. JAX passes them to a lowering only if it
    finds the call in the program beforehand, and then it refuses an `AbstractMesh`.
    """
    module, keepalives = context.module_context, _Keepalives()
    axes = module.axis_context
    # JAX's call to cuDNN uses it on one device too.
    if not isinstance(axes, mlir.ShardingContext) or (axes.num_devices == 1 and platform != "cuda"):
        yield context
        return
    if axes.device_assignment is None:
        devices = backend_devices(module, platform)[: axes.num_devices]
        if len(devices) == axes.num_devices:
            axes = dataclasses.replace(axes, device_assignment=tuple(devices))
    mesh = context.avals_out[0].sharding.mesh
    if axes.abstract_mesh is None and mesh.size == axes.num_devices:
        # GSPMD is given none, and the partitioner's callbacks would see no axis names.
        axes = dataclasses.replace(axes, abstract_mesh=mesh)
    yield context.replace(module_context=module.replace(axis_context=axes, keepalives=keepalives))
    # `jax.export` refuses a module with any, even an empty list.
    if keepalives:
        module.add_keepalive(keepalives)


def backend_devices(module: Any, platform: str | None) -> Sequence[Any]:
    """Of the client that a module is lowered for, which may be a topology's and only compile."""
    if module.backend is not None:
        return module.backend.devices()
    try:
        return jax.devices(platform)
    except RuntimeError:
        # A program can be lowered for a platform that this machine lacks.
        return []
