"""Ops that have an FFI target, and plain JAX for wherever that target has no kernel."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jax_fp8 import compat, ffi
from jax_fp8.primitives import partitioning
from jax_fp8.primitives.base import Op, Target
from jax_fp8.primitives.device import Device


class Call(NamedTuple):
    """A call to an FFI target, and what turns its results into the op's."""

    target: str
    operands: Sequence[Array]
    results: Sequence[jax.ShapeDtypeStruct]
    attributes: dict[str, Any]
    finish: Callable[[Sequence[Array]], Sequence[Array]] = list

    def request(self) -> ffi.Request:
        operands = tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in self.operands)
        attributes = {"version": ffi.VERSION, **self.attributes}
        return ffi.Request(self.target, operands, tuple(self.results), attributes)

    def run(self) -> Sequence[Array]:
        function = jax.ffi.ffi_call(self.target, self.results)
        return self.finish(function(*self.operands, **self.request().attributes))


class KernelOp(Op):
    @abstractmethod
    def reference(self, platform: str | None, *args: Any) -> Sequence[Array]:
        """The op in plain JAX, which is its specification."""

    def default(self, device: Device, *args: Any) -> Sequence[Array]:
        """The op in plain JAX as it suits the device, which runs wherever no kernel does."""
        return self.reference(device.platform, *args)

    @abstractmethod
    def call(self, *args: Any) -> Call: ...

    @abstractmethod
    def labels(self, *args: Any) -> partitioning.Labels: ...

    @abstractmethod
    def on_shard(self, shard: partitioning.Shard, *args: Any) -> Sequence[Array]:
        """The op on one device's part of the arguments."""

    def on_device(self, device: Device, *args: Any) -> Sequence[Array]:
        if self.kernel(device.platform, *args) is None:
            return self.default(device, *args)
        return self.call(*args).run()

    def request(self, *args: Any) -> ffi.Request | None:
        """None for symbolic shapes, which no kernel takes."""
        if compat.is_symbolic(*(x.shape for x in jax.tree.leaves(args))):
            return None
        requests = []
        jax.eval_shape(lambda *args: requests.append(self.call(*args).request()), *args)
        return requests[0]

    def kernel(self, platform: str | None, *args: Any) -> str | None:
        request = self.request(*args)
        return None if request is None else request.kernel(platform)

    def lower(self, target: Target, *args: Any) -> Sequence[Array]:
        return partitioning.lower(self, target, args)
