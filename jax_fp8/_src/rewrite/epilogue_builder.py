"""Builds an epilogue from a jaxpr's elementwise equations."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax import Array

from jax_fp8._src.core.formats import BF16, BOOL, F16, F32, is_fp8, short_name
from jax_fp8._src.ir.graph import Node
from jax_fp8._src.native import targets
from jax_fp8._src.native.epilogue import PRODUCT, Epilogue, Result, Step

# Until the program is finished, the name of a gate's product. It then becomes the last side.
GATE = "gate"


@dataclass
class EpilogueBuilder:
    steps: list[Step] = field(default_factory=list)
    constants: list[bytes] = field(default_factory=list)
    sides: dict[Hashable, Array] = field(default_factory=dict)
    bf16_values: int = 0  # As the epilogue's.
    has_left_bf16: bool = False
    has_gate: bool = False

    def copy(self) -> "EpilogueBuilder":
        lists = list(self.steps), list(self.constants), dict(self.sides)
        return EpilogueBuilder(*lists, self.bf16_values, self.has_left_bf16, self.has_gate)

    def note_dtype(self, dtype: np.dtype) -> None:
        """Takes the dtype in which the newest value was written, from the product on."""
        is_product = self.bf16_values == 0
        if dtype in (F16, F32) or (is_product and dtype != BF16):
            self.has_left_bf16 = True
        is_cast_of_bf16 = is_fp8(dtype) and self.bf16_values == len(self.steps)
        if (dtype == BF16 or is_cast_of_bf16) and not self.has_left_bf16:
            self.bf16_values = 1 + len(self.steps)

    def step(self, op: str, *inputs: str) -> str:
        self.steps.append((op, *inputs))
        return f"v{len(self.steps) - 1}"

    def constant(self, value: float) -> str:
        bits = np.float32(value).tobytes()
        if bits not in self.constants:
            self.constants.append(bits)
        return f"c{self.constants.index(bits)}"

    def side(self, key: Hashable, array: Array) -> str:
        self.sides.setdefault(key, array)
        return f"s{list(self.sides).index(key)}"

    def add_gate(self, other: "EpilogueBuilder") -> dict[str, str]:
        """Appends the program of another product, and gives the new name of each of its values."""
        names = {PRODUCT: GATE}
        for i, (key, side) in enumerate(other.sides.items()):
            names[f"s{i}"] = self.side((GATE, key), side)
        for i, bits in enumerate(other.constants):
            names[f"c{i}"] = self.constant(np.frombuffer(bits, np.float32)[0])
        for i, (op, *inputs) in enumerate(other.steps):
            names[f"v{i}"] = self.step(op, *(names[each] for each in inputs))
        self.has_left_bf16 |= other.has_left_bf16
        self.has_gate = True
        return names

    def fits(self) -> bool:
        return (
            len(self.steps) <= targets.MAX_STEPS
            and len(self.sides) + self.has_gate <= targets.MAX_SIDES
            and len(self.constants) <= targets.MAX_CONSTANTS
        )

    def finish(self, results: Sequence[Result]) -> Epilogue:
        steps, constants = tuple(self.steps), b"".join(self.constants)
        if self.has_gate:
            final = {GATE: f"s{len(self.sides)}"}
            steps = tuple(tuple(final.get(word, word) for word in step) for step in steps)
            results = [replace(each, value=final.get(each.value, each.value)) for each in results]
        return Epilogue(tuple(results), steps, constants, self.bf16_values)

    def factors(self, value: str) -> list[tuple[Any, bool]] | None:
        """If `value` is just the product scaled: each factor, and whether it divides."""
        if value == PRODUCT:
            return []
        if not _is_step(value):
            return None
        op, *inputs = self.steps[int(value[1:])]
        if op not in ("mul", "div"):
            return None
        scaled, factor = inputs
        if op == "mul" and _is_given(scaled):
            scaled, factor = factor, scaled
        earlier = self.factors(scaled) if _is_given(factor) else None
        return None if earlier is None else [*earlier, (self._given(factor), op == "div")]

    def _given(self, name: str) -> Any:
        index = int(name[1:])
        if name.startswith("s"):
            return list(self.sides.values())[index]
        return np.frombuffer(self.constants[index], np.float32)[0]


def _is_step(name: str) -> bool:
    return name.startswith("v")


def _is_given(name: str) -> bool:
    """Whether it names a side or a constant."""
    return name.startswith(("s", "c"))


def _integer_power(p: EpilogueBuilder, node: Node, x: str) -> str:
    exponent = node.params["y"]
    if exponent == 0:
        return p.constant(1)
    result = x
    for bit in bin(abs(exponent))[3:]:
        result = p.step("mul", result, result)
        if bit == "1":
            result = p.step("mul", result, x)
    return result if exponent > 0 else p.step("div", p.constant(1), result)


def _convert(p: EpilogueBuilder, node: Node, x: str) -> str:
    return p.step("ne", x, p.constant(0)) if node.output.dtype == BOOL else x


def _named(op: str, p: EpilogueBuilder, node: Node, *inputs: str) -> str:
    return p.step(op, *inputs)


_SAME_NAME = (
    "add sub mul div max min pow eq ne lt le neg abs "
    "exp expm1 log log1p tanh logistic erf erfc sqrt rsqrt"
)

# A row for each primitive with the trait EPILOGUE. Booleans are 0 and 1.
_TRANSLATIONS: dict[str, Callable[..., str]] = {
    **{op: functools.partial(_named, op) for op in _SAME_NAME.split()},
    "add_any": functools.partial(_named, "add"),
    "and": functools.partial(_named, "min"),
    "or": functools.partial(_named, "max"),
    "xor": functools.partial(_named, "ne"),
    "not": lambda p, node, x: p.step("eq", x, p.constant(0)),
    "gt": lambda p, node, a, b: p.step("lt", b, a),
    "ge": lambda p, node, a, b: p.step("le", b, a),
    "select_n": lambda p, node, which, no, yes: p.step("select", which, yes, no),
    "clamp": lambda p, node, low, x, high: p.step("min", p.step("max", x, low), high),
    "square": lambda p, node, x: p.step("mul", x, x),
    "integer_pow": _integer_power,
    "exp2": lambda p, node, x: p.step("pow", p.constant(2), x),
    "is_finite": lambda p, node, x: p.step("lt", p.step("abs", x), p.constant(math.inf)),
    "convert_element_type": _convert,
    "copy": lambda p, node, x: x,
    "stop_gradient": lambda p, node, x: x,
}


def translate(program: EpilogueBuilder, node: Node, inputs: Sequence[str]) -> str:
    """Roundings to bf16 and f16 are dropped. Those to FP8 are kept, with their overflow."""
    return rounded(program, _TRANSLATIONS[node.name](program, node, *inputs), node.output.dtype)


def rounded(program: EpilogueBuilder, value: str, dtype: np.dtype) -> str:
    return program.step(f"round_{short_name(dtype)}", value) if is_fp8(dtype) else value
