"""The state of a variable during one walk of its graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jax import Array, lax

from jax_fp8._src.analysis.fp8_flow import Provenance
from jax_fp8._src.core.blocks import Shape
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.primitives.cache_form import CacheForm


class Obstacle(NamedTuple):
    """The step that keeps a value from being an FP8 operand. None if it never was FP8."""

    node: Node | None
    advice: str = ""


class Entry(NamedTuple):
    """One entry of a stack, which is read and written where it lies."""

    stack: Operand
    position: Array

    def operand(self) -> Operand:
        stack, scale = self.stack, self.stack.scale
        if scale is not None:
            scale = _entry_of(scale, self.position // (stack.block[0] or stack.shape[0]))
        order = tuple(axis - 1 for axis in stack.order[1:])
        entry = stack.replace(scale=scale, index=self.position, block=stack.block[1:], order=order)
        if stack.offset is None:
            return entry
        # The index is clamped, so an offset that the entries share serves each of them.
        return entry.replace(offset=_entry_of(stack.offset, self.position))


def _entry_of(stack: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


class Pending(Protocol):
    """A kernel call that has not been bound yet."""

    serial: int

    def absorb(self, step: "Step", output: "Value") -> bool: ...
    def take_as_gate(self, other: Any) -> bool: ...
    def emit(self, without: Any = None) -> None: ...


@dataclass(eq=False, slots=True)
class Value:
    """No finished step is reached from a value, so its arrays are freed after its last use."""

    var: Var
    provenance: Provenance
    uses: int  # By steps that have not run yet, and as an output.

    # Its forms, as far as they have been asked for.
    array: Array | None = None
    operand: Operand | None = None
    obstacle: Obstacle | None = None
    # If a write to it may go straight into its stack.
    entry: Entry | None = None
    # For a whole cache: told when it is widened.
    on_widening: Callable[["Value", Node | None], None] | None = None

    # What can give it an array later.
    step: "Step | None" = None
    pending: Pending | None = None
    # The pending products that have it as their lhs.
    products: list[Any] | None = None

    @property
    def shape(self) -> Shape:
        return self.var.shape

    @property
    def dtype(self) -> Any:
        return self.var.dtype

    def made_by(self, *names: str) -> "Step | None":
        return self.step if self.step is not None and self.step.node.name in names else None


@dataclass(eq=False, slots=True)
class Step:
    """A node, with the values of its inputs."""

    node: Node
    inputs: Sequence[Value]
    # The form of each output that is a cache.
    caches: Sequence[CacheForm | None] = ()
    # Once it is deferred: the longest chain of such steps that ends in it, and the bytes of the
    # intermediate arrays that those keep alive.
    depth: int = 0
    retained: int = 0

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def params(self) -> dict[str, Any]:
        return self.node.eqn.params

    @property
    def output(self) -> Var:
        return self.node.outputs[0]

    @property
    def has_tangent(self) -> bool:
        return any(value.provenance.is_tangent for value in self.inputs)
