"""Estimates a compiled program's time on an H100 from published peaks. Nothing here is a timing.

A product takes as long as its arithmetic or its bytes, whichever is slower, and any other kernel as
long as its bytes. Launches, the L2 cache and overlap are left out.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

# What cuBLASLt reaches, in operations a second, and the memory's bytes a second.
FP8_RATE, BF16_RATE, BANDWIDTH = 1300e12, 765e12, 3e12
_NO_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")
_SLICES = ("slice", "dynamic-slice")
_LINE = re.compile(
    r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<op>[a-z-]+)\((?P<inputs>.*?)\)(?P<rest>, .*|)"
)


class Op(NamedTuple):
    kind: str
    results: list[tuple[str, list[int]]]  # Each one's dtype and shape.
    inputs: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(_itemsize(dtype) * math.prod(shape) for dtype, shape in self.results)

    def callee(self, role: str) -> str:
        return re.findall(rf"{role}=%([\w.-]+)", self.attributes)[0]


Computation = dict[str, Op]


def _itemsize(dtype: str) -> int:
    return 1 if dtype == "pred" else max(int(re.findall(r"\d+", dtype)[0]) // 8, 1)


def _numbers(text: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", text)]


class Program:
    """XLA's text of an optimized program."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        for line in text.splitlines():
            if start := re.fullmatch(r"(ENTRY )?%(\S+) \(.*\{", line):
                ops = self.computations["entry" if start[1] else start[2]] = {}
            elif found := _LINE.fullmatch(line):
                arrays = re.findall(r"(\w+)\[([\d,]*)\]", found["type"])
                results = [(dtype, _numbers(shape)) for dtype, shape in arrays]
                inputs = re.findall(r"%([\w.-]+)", found["inputs"])
                ops[found["name"]] = Op(found["op"], results, inputs, found["rest"])

    def totals(self, name: str = "entry") -> Counter[str]:
        """Its "seconds", its "fp8 products" and "wide products", and the "bytes" outside those."""
        ops, sums = self.computations[name], Counter[str]()
        for op in ops.values():
            if op.kind == "while":
                (steps,) = re.findall(r'"known_trip_count":\{"n":"(\d+)"', op.attributes)
                body = self.totals(op.callee("body"))
                sums.update({key: int(steps) * value for key, value in body.items()})
            elif op.kind not in _NO_KERNEL:
                sums.update(self._of_kernel(op, ops))
        return sums

    def _of_kernel(self, op: Op, ops: Computation) -> dict[str, float]:
        moved = op.bytes + self._read(op, ops)
        for inner, among in self._inside(op, ops):
            summed = re.search(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]', inner.attributes)
            if summed:
                (lhs, shape), (rhs, _) = (among[name].results[0] for name in inner.inputs[:2])
                k = math.prod(shape[axis] for axis in _numbers(summed[1]))
                is_fp8 = lhs.startswith("f8") and rhs.startswith("f8")
                arithmetic = 2 * k * math.prod(inner.results[0][1])
                seconds = max(arithmetic / (FP8_RATE if is_fp8 else BF16_RATE), moved / BANDWIDTH)
                return {"fp8 products" if is_fp8 else "wide products": 1, "seconds": seconds}
        return {"bytes": moved, "seconds": moved / BANDWIDTH}

    def _read(self, op: Op, ops: Computation) -> int:
        """Of an input that it only slices, a kernel reads the slices."""
        if op.kind != "fusion":
            return op.bytes if op.kind in _SLICES else sum(ops[x].bytes for x in set(op.inputs))
        fused, total = self.computations[op.callee("calls")], 0
        for name, whole in fused.items():
            if whole.kind == "parameter":
                users = [each for each in fused.values() if name in each.inputs]
                parts = (x.bytes if x.kind in _SLICES else whole.bytes for x in users)
                total += min(whole.bytes, sum(parts))
        return total

    def _inside(self, op: Op, ops: Computation) -> list[tuple[Op, Computation]]:
        if op.kind != "fusion":
            return [(op, ops)]
        fused = self.computations[op.callee("calls")]
        return [each for inner in fused.values() for each in self._inside(inner, fused)]
