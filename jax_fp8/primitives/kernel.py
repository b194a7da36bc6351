"""Ops that have an FFI target, and plain JAX for wherever that target has no kernel."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jax_fp8 import compat, ffi
from jax_fp8.primitives import partitioning
from jax_fp8.primitives.base import Args, Op, Target
from jax_fp8.primitives.device import Device
from jax_fp8.primitives.shards import Labels, Shard


class Call(NamedTuple):
    """A call to an FFI target, and what turns its results into the op's."""

    target: str
    operands: Sequence[Array]
    results: Sequence[jax.ShapeDtypeStruct]
    attributes: dict[str, Any]
    finish: Callable[[Sequence[Array]], Sequence[Array]] = list
    # Whether the first result takes the first operand's memory.
    in_place: bool = False

    def request(self) -> ffi.Request:
        operands = tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in self.operands)
        attributes = {"version": ffi.VERSION, **self.attributes}
        return ffi.Request(self.target, operands, tuple(self.results), attributes)

    def run(self) -> Sequence[Array]:
        aliases = {0: 0} if self.in_place else None
        function = jax.ffi.ffi_call(self.target, self.results, input_output_aliases=aliases)
        return self.finish(function(*self.operands, **self.request().attributes))


class KernelOp(Op[Args]):
    @abstractmethod
    def reference(self, platform: str | None, args: Args) -> Sequence[Array]:
        """The op in plain JAX, which is its specification."""

    def default(self, device: Device, args: Args) -> Sequence[Array]:
        """The op in plain JAX as it suits the device, which runs wherever no kernel does."""
        return self.reference(device.platform, args)

    def widens_operands(self, device: Device, args: Args) -> bool:
        """Whether the default dequantizes operands that a recipe has quantized."""
        return False

    @abstractmethod
    def call(self, args: Args) -> Call:
        """The op as a call to its target."""

    @abstractmethod
    def labels(self, args: Args) -> Labels:
        """Which index each axis of the arguments and results walks."""

    @abstractmethod
    def on_shard(self, shard: Shard, args: Args) -> Sequence[Array]:
        """The op on one device's part of the arguments."""

    def on_device(self, device: Device, args: Args) -> Sequence[Array]:
        """The kernel if the device has one for this call, and else the default."""
        if self.kernel(device.platform, args) is None:
            return self.default(device, args)
        return self.call(args).run()

    def request(self, args: Args) -> ffi.Request | None:
        """None for symbolic shapes, which no kernel takes."""
        if compat.is_symbolic(*(x.shape for x in jax.tree.leaves(args))):
            return None
        requests = []
        jax.eval_shape(lambda args: requests.append(self.call(args).request()), args)
        return requests[0]

    def kernel(self, platform: str | None, args: Args) -> str | None:
        """The name of the kernel that would run."""
        request = self.request(args)
        return None if request is None else request.kernel(platform)

    def lower(self, target: Target, args: Args) -> Sequence[Array]:
        return partitioning.lower(self, target, args)
