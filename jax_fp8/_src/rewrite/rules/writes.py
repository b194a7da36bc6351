"""Writes to caches and to bare FP8 or bf16 arrays, in place, and the moves of a cache."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.analysis.fp8_flow import Provenances
from jax_fp8._src.core import compat, primitive_moves
from jax_fp8._src.core.blocks import Blocks, Shape
from jax_fp8._src.core.formats import BF16, BOOL, is_fp8, is_wide
from jax_fp8._src.core.moves import NeedsWidening
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir.graph import Node
from jax_fp8._src.ir.traits import WRITES
from jax_fp8._src.ir.windows import Windows, is_write, update_axes, update_position, windows_of
from jax_fp8._src.primitives.cache_form import CacheForm, freeze_written
from jax_fp8._src.primitives.fusion import may_fuse
from jax_fp8._src.primitives.write import Write, WriteArgs
from jax_fp8._src.primitives.write_vectors import WriteVectors, WriteVectorsArgs
from jax_fp8._src.rewrite import accounting, lookback, recentring
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Entry, Obstacle, Step, Value


def as_cache(value: Value, form: CacheForm) -> Operand:
    """The value's vectors. Only those that are not in this form yet are quantized."""
    x = lookback.try_operand_of(value) if value.provenance.cache else None
    if x and form.can_hold(x):
        held = form.holding(x)
    else:
        held = form.quantize(lookback.jax_array_of(value), x.offset if x else None)
    return form.typed_as(held, value.var.aval)


def held_as(value: Value, form: CacheForm | None) -> Operand | Array:
    return lookback.array_of(value) if form is None else as_cache(value, form)


def _keeps_entry(node: Node) -> bool:
    is_named = isinstance(node.params.get("sharding"), jax.sharding.NamedSharding)
    return is_write(node) or (node.name == "sharding_constraint" and is_named)


def written_stacks(settings: Settings, step: Step, provenances: Provenances) -> dict[int, int]:
    """For each result of a scan that is a scanned input after writes, that input's position.

    Such a stack can be written where it lies. As a scan has it, each entry is copied out and back.
    """
    if step.name != "scan" or not step.params["length"]:
        return {}
    (body,) = step.node.bodies
    found: dict[int, int] = {}
    writes = {node.output: node for node in body.graph.nodes if _keeps_entry(node)}
    for i, output in list(enumerate(body.graph.outputs))[len(body.carried) :]:
        var = output
        while var in writes:
            var = writes[var].inputs[0]
        position, origin = body.graph.input_positions.get(var, -1), provenances[var]
        if var is output or position not in body.sliced or position in found.values():
            continue
        is_plain = is_wide(var.dtype) and not origin.from_fp8 and settings.has_fp8_dots()
        if step.caches[i] or is_fp8(var.dtype) or is_plain:
            found[i] = position
    return found


def on_cache(settings: Settings, step: Step) -> Sequence[Operand | Entry] | Obstacle:
    """A step whose result is a cache."""
    form = next(filter(None, step.caches))
    if step.name in WRITES:
        return [_write_vectors(step, form)]
    if step.name == "sharding_constraint" and (entries := on_constraint(settings, step)):
        return entries
    if step.name in primitive_moves.MOVEMENTS and primitive_moves.MOVEMENTS[step.name].joins:
        return _joined(step)
    if step.name in ("select_n", "pad") and (result := _masked(step, form)):
        return [form.typed_as(form.holding(result), step.output.aval)]
    return lookback.fold_step(step)


def _joined(step: Step) -> Sequence[Operand] | Obstacle:
    form = next(each.provenance.cache for each in step.inputs if each.provenance.cache)
    if step.name == "concatenate":
        given = [held_as(value, form if value.provenance.cache else None) for value in step.inputs]
        given = [x if isinstance(x, Operand) else jnp.asarray(x) for x in given]
        parts = recentring.for_joining(form, given, step.params["dimension"])
        parts = [form.typed_as(x, y.var.aval) for x, y in zip(parts, step.inputs, strict=True)]
    else:
        parts = [as_cache(value, form) for value in step.inputs]
    try:
        return primitive_moves.move_operands(step.node.eqn, parts, ())
    except NeedsWidening as error:
        return Obstacle(step.node, str(error))


def _masked(step: Step, form: CacheForm) -> Operand | None:
    """None with no offset and no new vector. Then a zero is exact, and it folds as on any array."""
    found = [lookback.try_operand_of(x) if x.provenance.cache else None for x in step.inputs]
    offset = recentring.first_offset(found)
    is_new = [not (x.provenance.cache or x.provenance.is_zero) for x in step.inputs[1:]]
    # A `cond` under `vmap` chooses by an integer.
    is_by_integer = step.name == "select_n" and step.inputs[0].dtype != BOOL
    if offset is None and not any(is_new) and not is_by_integer:
        return None
    if step.name == "pad":
        x = as_cache(step.inputs[0], form)
        return recentring.pad_with_zeros(form, x, step.params["padding_config"])
    which, *cases = step.inputs
    if len(cases) != 2:
        return None
    shape = step.output.shape
    mask = _at_its_own_size(which, shape).map(lambda values: values > 0)
    if mask.varies_along([form.axis]):
        return None

    def held(value: Value) -> Operand:
        if value.provenance.cache:
            return form.around(as_cache(value, form), offset)
        vectors = _at_its_own_size(value, shape).broadcastable()
        return form.repeating(vectors.astype(value.dtype), shape, offset)

    return recentring.select(mask, *map(held, cases))


def _at_its_own_size(value: Value, shape: Shape) -> Blocks:
    step = value.made_by("pvary")
    return lookback.blocks_of(step.inputs[0] if step else value, shape, keep_rounding=True)


def on_array(settings: Settings, step: Step) -> Sequence[Array | Entry] | None:
    """A write to anything else."""
    target = step.inputs[0]
    if not is_write(step.node):
        return None
    if target.provenance.is_fp8_weight and not is_fp8(target.dtype):
        accounting.note_write_to_fp8_array(settings, step)
        return None
    if target.entry is None and not is_widened_by_xla(settings, target.dtype):
        return None
    update = lookback.jax_array_of(step.inputs[update_position(step.node)])
    windows = _windows(step)
    if target.entry is None:
        return [_written(lookback.jax_array_of(target), windows.arrange(update), windows)]
    stack = target.entry.stack
    data = _written(stack.data, windows.arrange(update), windows)
    return [target.entry._replace(stack=stack.replace(data=data))]


def on_constraint(settings: Settings, step: Step) -> list[Entry] | None:
    """A constraint on an entry becomes one on its stack, so that the entry can stay there."""
    entry = step.inputs[0].entry
    if entry is None or not _keeps_entry(step.node):
        return None
    sharding = step.params["sharding"]
    stacked = sharding.update(spec=jax.P(jax.P.UNCONSTRAINED, *sharding.spec))
    data = lax.with_sharding_constraint(entry.stack.data, stacked)
    return [entry._replace(stack=entry.stack.replace(data=data))]


def is_widened_by_xla(settings: Settings, dtype: object) -> bool:
    """A function with no FP8 dot keeps its own writes to bf16."""
    return is_fp8(dtype) or (dtype == BF16 and settings.has_fp8_dots())


def _windows(step: Step) -> Windows:
    skipped = 0, update_position(step.node)
    indices = [lookback.jax_array_of(x) for i, x in enumerate(step.inputs) if i not in skipped]
    indices = [compat.placed_as(x, (None,) * x.ndim) for x in indices]
    windows, entry = windows_of(step.node, indices), step.inputs[0].entry
    return windows if entry is None else windows.in_entry(entry.position)


def _written(array: Array, update: Array, windows: Windows) -> Array:
    op = Write(windows.axes, windows.all_fit)
    return op.bind(WriteArgs(array, update, windows.starts))[0]


def _write_vectors(step: Step, form: CacheForm) -> Operand | Entry:
    target, update = step.inputs[0], step.inputs[update_position(step.node)]
    # A vector of one element may have no axis in the update.
    axis = update_axes(step.node).get(form.axis)
    windows, entry = _windows(step), target.entry
    old = as_cache(target, form) if entry is None else entry.stack
    arranged_form = form.along(form.axis + (1 if entry is None else 2))
    offset = None if old.offset is None else windows.part_of(old.offset)
    if axis is not None and update.provenance.cache:
        given = as_cache(update, form.along(axis))
        new = arranged_form.holding(windows.arrange(given))
        if (own := _offset_to_write(old, new, windows)) is not None:
            assert old.offset is not None
            old = old.replace(offset=_written(old.offset, own, windows))
        elif not _keeps_its_offset(old, given, windows):
            new = arranged_form.around(new, offset)
        written = _with_codes(old, new, windows)
    else:
        vectors = windows.arrange(lookback.jax_array_of(update))
        written = _with_vectors(old, vectors, offset, arranged_form, windows)
    return written if entry is None else entry._replace(stack=written)


def _with_codes(old: Operand, new: Operand, windows: Windows) -> Operand:
    assert old.scale is not None and new.scale is not None
    return old.replace(
        data=_written(old.data, new.data, windows), scale=_written(old.scale, new.scale, windows)
    )


def _with_vectors(
    old: Operand, vectors: Array, offset: Array | None, form: CacheForm, windows: Windows
) -> Operand:
    assert old.scale is not None
    has_vector_scales = None in form.block(vectors.ndim)
    if not has_vector_scales or not may_fuse(*map(jax.typeof, (old.data, vectors, windows.starts))):
        return _with_codes(old, form.quantize(vectors, offset), windows)
    freeze_written(vectors)
    op = WriteVectors(Write(windows.axes, windows.all_fit), form)
    data, scale = op.bind(WriteVectorsArgs(old.data, vectors, windows.starts, old.scale, offset))
    return old.replace(data=data, scale=scale)


def _offset_to_write(old: Operand, new: Operand, windows: Windows) -> Array | None:
    """Windows that replace every vector under an offset bring their own, and are not rounded."""
    if old.offset is None or new.offset is None:
        return None
    shape = list(windows.shape)
    for axis, size in enumerate(old.shape):
        if old.offset.shape[axis] != size:
            is_one = new.offset.shape[axis + 1] == windows.starts.shape[axis + 1] == 1
            if axis in windows.axes or not is_one:
                return None
            shape[axis + 1] = 1
    return jnp.broadcast_to(new.offset, shape)


def _keeps_its_offset(old: Operand, given: Operand, windows: Windows) -> bool:
    """Whether the vectors only move within their cache, along axes that share the offset."""
    if old.offset is None or given.offset is not old.offset:
        return False
    is_unturned = windows.order == tuple(range(old.ndim)) and windows.shape[1:] == given.shape
    return is_unturned and all(old.offset.shape[axis] == 1 for axis in windows.axes)
