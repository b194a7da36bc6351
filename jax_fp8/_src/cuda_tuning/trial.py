"""What `tune` needs in order to check and time one family of kernels on one class of shapes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax import Array

from jax_fp8._native import cuda as backend
from jax_fp8._src.primitives.kernel import KernelOp

HOPPER_ONLY = ("cublaslt", "wgmma")

# "integers" fill every place, and "codes" use every code. "normal" is for timing, since a GPU's
# clock depends on how many bits toggle.
Data = Literal["integers", "codes", "normal"]


class Case(NamedTuple):
    """An op, and its record of arguments as shapes."""

    op: KernelOp
    args: Any


class Trial(ABC):
    """One family on one class of shapes."""

    family: str

    @abstractmethod
    def cases(self) -> list[Case]:
        """All are checked, and the first is timed."""

    @abstractmethod
    def fill(self, case: Case, data: Data) -> Any:
        """The case's arguments, in NumPy."""

    @abstractmethod
    def in_bf16(self, case: Case, args: Any) -> tuple[Callable[[Any], Any], Any]:
        """What stock JAX would do in its place with no FP8, and the argument for that."""

    def expected(self, case: Case, args: Any) -> Sequence[Array]:
        """The reference, on the CPU, whose division rounds as the kernels' does."""
        reference = jax.jit(lambda args: case.op.reference("cpu", args))
        return reference(jax.device_put(args, jax.devices("cpu")[0]))

    @property
    def choice(self) -> str:
        """The value of JAX_FP8_CUDA that selects the family."""
        return "mma" if self.family in ("reduce", "quantize") else self.family

    def shape_class(self, architecture: int, multiprocessors: int, case: int = 0) -> str | None:
        """None if the family does not run on such a GPU."""
        if architecture < 80 or (self.family in HOPPER_ONLY and architecture != 90):
            return None
        return plan(*self.cases()[case], self.choice, architecture, multiprocessors)["class"]


def plan(
    op: KernelOp, args: Any, choice: str, architecture: int, multiprocessors: int
) -> dict[str, Any]:
    """The plan that `JAX_FP8_CUDA=choice` gives the op on any GPU. Empty if there is none."""
    for request in op.requests("cuda", args):
        is_meant = request.attributes.get("family", choice) == choice
        if is_meant and request.fits():
            found = backend.plan(request.describe(), choice, architecture, multiprocessors)
            if "class" in found:
                return found
    return {}
