"""Experts from the two stacks that transformers holds to the matrices that checkpoints have."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_fp8._src.checkpoints.architectures import Experts
from jax_fp8._src.checkpoints.servers import cannot_hold

STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|up_proj|down_proj)")


def unstacked(arrays: Mapping[str, Any], experts: Experts | None) -> Iterator[tuple[str, Any]]:
    """The arrays under their names in a checkpoint. Each matrix is cut out when it is asked for."""
    if experts is None or not any(map(STACK.fullmatch, arrays)):
        yield from arrays.items()
        return
    for name, array in arrays.items():
        stack = STACK.fullmatch(name)
        for new_name, part in _matrices(stack, arrays, experts) if stack else [(name, array)]:
            for old, new in experts.renamed:
                new_name = new_name.replace(old, new)
            yield new_name, part


def _matrices(
    stack: re.Match[str], arrays: Mapping[str, Any], experts: Experts
) -> Iterator[tuple[str, Any]]:
    name, module, leaf = stack.group(0, 1, 2)
    inner = _inner_size(name, module, arrays, experts)
    gate, up, down = experts.gate_up_down
    rows = {gate: slice(inner), up: slice(inner, None)}
    for number, matrix in enumerate(arrays[name]):
        matrix = matrix.T if experts.is_transposed else matrix
        for part, taken in ({down: ...} if leaf == "down_proj" else rows).items():
            yield f"{module}.{number}.{part}.weight", matrix[taken]


def _inner_size(name: str, module: str, arrays: Mapping[str, Any], experts: Experts) -> int:
    pair = [f"{module}.gate_up_proj", f"{module}.down_proj"]
    gate_up, down = (np.shape(arrays.get(each, 0)) for each in pair)
    if name in pair and len(down) == 3:
        if experts.is_transposed and gate_up == (down[0], down[2], 2 * down[1]):
            return down[1]
        if not experts.is_transposed and gate_up == (down[0], 2 * down[2], down[1]):
            return down[2]
    axes = "(expert, in, out)" if experts.is_transposed else "(expert, out, in)"
    raise cannot_hold(
        name,
        f"this model's stacks are gate_up_proj and down_proj, each {axes}, and here they have "
        f"shapes {gate_up} and {down}",
    )
