"""The one table of how each JAX primitive moves the elements of its input.

The drop-ins, an `Fp8Array`'s methods, the rewriter's folds and `quantize_params` all read it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jax_fp8._src.core import compat, moves
from jax_fp8._src.core.blocks import Blocks, other_axes, permuted, replaced
from jax_fp8._src.core.formats import is_wide
from jax_fp8._src.core.moves import Lineage, Move, NeedsWidening, Rearrangement
from jax_fp8._src.core.operand import Operand

# For each output of an equation, the moves that make it from a data input.
Routes = Sequence[Sequence[Move]]


class Movement(NamedTuple):
    # Takes the equation and the values of its index inputs, which follow its data.
    routes: Callable[[Any, Sequence[Array]], Routes]
    # If every input is data, the parameter that names the axis along which they are joined.
    joins: str | None = None


def _unchanged(eqn: Any, indices: Sequence[Array]) -> Routes:
    return [[]]


def _retyping(function: Callable[[Any, Operand], Operand]) -> Movement:
    return Movement(lambda eqn, _: [[moves.Retype(functools.partial(function, eqn))]])


def _convert(eqn: Any, x: Operand) -> Operand:
    if not is_wide(eqn.params["new_dtype"]):
        raise NeedsWidening("keep the value in bf16, f16 or f32")
    return x.replace(dtype=eqn.params["new_dtype"])


def _constrain(eqn: Any, x: Operand) -> Operand:
    x, sharding = x.taken(), eqn.params["sharding"]
    if not isinstance(sharding, jax.sharding.NamedSharding):
        raise NeedsWidening("constrain with a NamedSharding or a PartitionSpec")
    placed = sharding.update(spec=jax.P(*x.stored_spec(sharding.spec)))
    return x.replace(data=lax.with_sharding_constraint(x.data, placed))


def _reshard(eqn: Any, x: Operand) -> Operand:
    """`move_operands` places the data. This is for `auto_axes`, which changes the mesh itself."""
    sharding = eqn.params["dst_sharding"]
    if sharding.mesh == eqn.invars[0].aval.sharding.mesh:
        return x

    def on_mesh(leaf: Array, spec: Sequence[Any]) -> Array:
        params = {**eqn.params, "dst_sharding": sharding.update(spec=jax.P(*spec))}
        return eqn.primitive.bind(leaf, **params)

    x = x.taken()
    logical = compat.partitions(eqn.outvars[0].aval)
    spec = x.stored_spec(logical)
    following = [axes if size == 1 else None for axes, size in zip(spec, x.block, strict=True)]
    scale = None if x.scale is None else on_mesh(x.scale, following)
    offset = None if x.offset is None else on_mesh(x.offset, x.offset_spec(logical))
    return x.replace(data=on_mesh(x.data, spec), scale=scale, offset=offset)


def _reshape(eqn: Any, indices: Sequence[Array]) -> Routes:
    old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    order = eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None
    if order is None:
        return [[moves.Reshape(old, new)]]
    return [[moves.Transpose(order), moves.Reshape(permuted(old, order), new)]]


def _broadcast(eqn: Any, indices: Sequence[Array]) -> Routes:
    shape = eqn.outvars[0].aval.shape
    return [[moves.NewAxes(eqn.params["broadcast_dimensions"], len(shape)), moves.Broadcast(shape)]]


def _slice(eqn: Any, indices: Sequence[Array]) -> Routes:
    starts, limits = eqn.params["start_indices"], eqn.params["limit_indices"]
    return [[moves.Slice(starts, limits, eqn.params["strides"] or (1,) * len(starts))]]


def _slice_along(eqn: Any, start: int, limit: int) -> Move:
    shape, axis = eqn.invars[0].aval.shape, eqn.params["axis"]
    starts = replaced((0,) * len(shape), axis, start)
    return moves.Slice(starts, replaced(shape, axis, limit), (1,) * len(shape))


def _split(eqn: Any, indices: Sequence[Array]) -> Routes:
    edges = itertools.accumulate(eqn.params["sizes"], initial=0)
    return [[_slice_along(eqn, *bounds)] for bounds in itertools.pairwise(edges)]


def _unstack(eqn: Any, indices: Sequence[Array]) -> Routes:
    drop = moves.DropAxis(eqn.params["axis"])
    return [[_slice_along(eqn, i, i + 1), drop] for i in range(len(eqn.outvars))]


def _stack(eqn: Any, indices: Sequence[Array]) -> Routes:
    rank = eqn.outvars[0].aval.ndim
    return [[moves.NewAxes(other_axes(rank, [eqn.params["axis"]]), rank)]]


def _gather(eqn: Any, indices: Sequence[Array]) -> Routes:
    return [[moves.Gather(next(iter(indices), None), eqn.params, eqn.outvars[0].aval.ndim)]]


MOVEMENTS: dict[str, Movement] = {
    "copy": Movement(_unchanged),
    "name": Movement(_unchanged),
    "convert_element_type": _retyping(_convert),
    "stop_gradient": _retyping(lambda eqn, x: lax.stop_gradient(x)),
    "pvary": _retyping(lambda eqn, x: x.varied(eqn.params["axes"])),
    "sharding_constraint": _retyping(_constrain),
    "reshard": _retyping(_reshard),
    "transpose": Movement(lambda eqn, _: [[moves.Transpose(eqn.params["permutation"])]]),
    "reshape": Movement(_reshape),
    "squeeze": Movement(_reshape),
    "broadcast_in_dim": Movement(_broadcast),
    "slice": Movement(_slice),
    "split": Movement(_split),
    "unstack": Movement(_unstack),
    "dynamic_slice": Movement(
        lambda eqn, starts: [[moves.DynamicSlice(starts, eqn.outvars[0].aval.shape)]]
    ),
    "rev": Movement(lambda eqn, _: [[moves.Reverse(eqn.params["dimensions"])]]),
    "gather": Movement(_gather),
    "concatenate": Movement(_unchanged, joins="dimension"),
    "stack": Movement(_stack, joins="axis"),
}

RESHAPES = ("reshape", "squeeze")


def data_count(eqn: Any) -> int:
    """How many of the equation's inputs are data. The rest are indices."""
    return len(eqn.invars) if MOVEMENTS[eqn.primitive.name].joins else 1


def move_operands(eqn: Any, data: Sequence[Operand], indices: Sequence[Array]) -> list[Operand]:
    """The equation's outputs, in FP8. Raises NeedsWidening."""
    outputs = _follow(eqn, MOVEMENTS[eqn.primitive.name].routes(eqn, indices), data)
    return [x.placed(compat.partitions(v.aval)) for x, v in zip(outputs, eqn.outvars, strict=True)]


def move_elements(eqn: Any, data: Sequence[Operand], indices: Sequence[Array]) -> list[Operand]:
    """As that, but with no change of dtype or sharding."""
    routes = MOVEMENTS[eqn.primitive.name].routes(eqn, indices)
    return _follow(eqn, [[m for m in r if not isinstance(m, moves.Retype)] for r in routes], data)


def _follow(eqn: Any, routes: Routes, data: Sequence[Operand]) -> list[Operand]:
    joins, outputs = MOVEMENTS[eqn.primitive.name].joins, []
    for route in routes:
        parts = list(data)
        for move in route:
            parts = [move.operand(part) for part in parts]
        outputs.append(moves.concatenate(parts, eqn.params[joins]) if joins else parts[0])
    if joins or eqn.primitive.name in RESHAPES:
        refuse_dense_offset(outputs[0], data)
    return outputs


def refuse_dense_offset(result: Operand, inputs: Sequence[Operand]) -> None:
    """For a step that keeps every element. Such a result would be FP8 only in name."""
    if result.has_dense_offset and not any(x.has_dense_offset for x in inputs):
        raise NeedsWidening("every element would need an offset of its own")


def move_lineage(eqn: Any, axes: Lineage) -> Lineage:
    """The lineage of the equation's outputs, from that of a data input."""
    for move in MOVEMENTS[eqn.primitive.name].routes(eqn, ())[0]:
        axes = move.lineage(axes)
    return axes


def rearrangements(eqn: Any) -> list[Rearrangement] | None:
    """The equation as moves of one input that are known while tracing, if it is that."""
    if eqn.primitive.name not in MOVEMENTS or len(eqn.invars) != 1 or len(eqn.outvars) != 1:
        return None
    (route,) = MOVEMENTS[eqn.primitive.name].routes(eqn, ())
    known = [move for move in route if isinstance(move, Rearrangement)]
    return known if len(known) == len(route) else None


def move_blocks(route: Sequence[Rearrangement], blocks: Blocks) -> Blocks:
    for move in route:
        blocks = move.blocks(blocks)
    return blocks
