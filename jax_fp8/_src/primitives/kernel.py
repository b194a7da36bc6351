"""Ops that have an FFI target, and plain JAX for wherever that target has no kernel."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jax_fp8._src.core import compat
from jax_fp8._src.core.formats import BYTE, short_name
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.native import cuda, targets
from jax_fp8._src.native.request import Request
from jax_fp8._src.primitives import partitioning
from jax_fp8._src.primitives.base import Args, Op, Target
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.shards import AxisLabels, Shard


class Call(NamedTuple):
    """A call to an FFI target, and what turns its results into the op's."""

    target: str
    operands: Sequence[Array]
    results: Sequence[jax.ShapeDtypeStruct]
    attributes: dict[str, Any]
    finish: Callable[[Sequence[Array]], Sequence[Array]] = list
    # From an operand to the result that takes its memory.
    aliases: dict[int, int] | None = None
    # Of the operands and then the results that are FP8 codes held as bytes.
    formats: Sequence[np.dtype] = ()

    def request(self) -> Request:
        """With each buffer's dtype as the target will see it."""
        formats = iter(self.formats)

        def as_seen(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, next(formats) if x.dtype == BYTE else x.dtype)

        operands, results = (tuple(map(as_seen, each)) for each in (self.operands, self.results))
        attributes = {"version": targets.VERSION, **self.attributes}
        return Request(self.target, operands, results, attributes)

    def run(self, platform: str | None) -> Sequence[Array]:
        request = self.request()
        if platform == "cuda":
            request = request.pinned()
        workspace = request.results[len(self.results) :]
        function = jax.ffi.ffi_call(
            self.target, (*self.results, *workspace), input_output_aliases=self.aliases
        )
        attributes = request.attributes
        if self.formats:
            attributes = {**attributes, "formats": " ".join(map(short_name, self.formats))}
        return self.finish(function(*self.operands, **attributes)[: len(self.results)])


def byte_formats(*operands: Operand) -> list[np.dtype]:
    return [x.byte_format for x in operands if x.byte_format is not None]


Caller = Callable[[Any], Call]


class KernelOp(Op[Args]):
    @abstractmethod
    def reference(self, platform: str | None, args: Args) -> Sequence[Array]:
        """The op in plain JAX, which is its specification."""

    def default(self, device: Device, args: Args) -> Sequence[Array]:
        """The op in plain JAX as it suits the device, which runs wherever no kernel does."""
        return self.reference(device.platform, args)

    def default_needs_shards(self, device: Device, args: Args) -> bool:
        """Whether XLA would send too much between devices if it partitioned the default itself."""
        return False

    @abstractmethod
    def call(self, args: Args) -> Call:
        """The op as a call to its target."""

    @abstractmethod
    def labels(self, args: Args) -> AxisLabels:
        """Which index each axis of the arguments and results walks."""

    @abstractmethod
    def on_shard(self, shard: Shard, args: Args) -> Sequence[Array]:
        """The op on one device's part of the arguments."""

    def on_device(self, device: Device, args: Args) -> Sequence[Array]:
        """The kernel if the device has one for this call, and else the default."""
        if device.platform != "cuda" or cuda.serves(device.capability):
            for caller, _ in self._kernels(device.platform, args):
                return caller(args).run(device.platform)
        return self.default(device, args)

    def callers(self, platform: str | None, args: Args) -> list[Caller]:
        """The ways to call a target, best first. No kernel takes symbolic shapes."""
        is_symbolic = compat.is_symbolic(*(x.shape for x in jax.tree.leaves(args)))
        return [] if is_symbolic else [self.call]

    def requests(self, platform: str | None, args: Args) -> list[Request]:
        return [_request_of(caller, args) for caller in self.callers(platform, args)]

    def kernel(self, platform: str | None, args: Args) -> str | None:
        """The name of the kernel that would run."""
        return next((name for _, name in self._kernels(platform, args)), None)

    def _kernels(self, platform: str | None, args: Args) -> Iterator[tuple[Caller, str]]:
        for caller in self.callers(platform, args):
            if (name := _request_of(caller, args).kernel(platform)) is not None:
                yield caller, name

    def lower(self, target: Target, args: Args) -> Sequence[Array]:
        return partitioning.lower(self, target, args)


def _request_of(caller: Caller, args: Any) -> Request:
    requests = []
    jax.eval_shape(lambda args: requests.append(caller(args).request()), args)
    return requests[0]
