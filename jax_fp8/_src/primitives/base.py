"""What the primitives share. Each binds a record of arrays, and an `op` with its static parts."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_fp8._src.core import compat
from jax_fp8._src.core.jax_internals import ready_for_custom_partitioning
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.device import ACCELERATORS, Device

Args = TypeVar("Args")


class Target(NamedTuple):
    """Where a primitive is being lowered to."""

    device: Device
    context: mlir.LoweringRuleContext


class Op(ABC, Generic[Args]):
    """Subclasses are frozen dataclasses. `Args` is a pytree with a named field for each operand."""

    primitive: ClassVar[Primitive]
    # Any other op would drop an operand's offset in silence.
    takes_offsets: ClassVar[bool] = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name is not None:
            cls.primitive = _define(name)

    def bind(self, args: Args) -> list[Array]:
        leaves, tree = jax.tree.flatten(args)
        return self.primitive.bind(*leaves, op=self, tree=tree)

    def abstract_eval(self, avals: Args) -> Sequence[Any]:
        """The results vary across each manual mesh axis that some operand varies across."""
        assert self.takes_offsets or not _has_offset(avals), f"{self.primitive} got an offset"
        structs = jax.tree.map(lambda aval: compat.struct_of(compat.varying_as(aval, ())), avals)
        leaves = jax.tree.leaves(avals)
        return [compat.varying_as(each, leaves) for each in self.result_avals(structs)]

    @abstractmethod
    def result_avals(self, args: Args) -> Sequence[Any]: ...

    @abstractmethod
    def lower(self, target: Target, args: Args) -> Sequence[Array]: ...

    @abstractmethod
    def batch(self, mapped: Any, args: Args, axes: Any) -> tuple[Sequence[Array], int]:
        """The results and their batch axis. `axes` is the same record, of mapped axes."""

    def jvp(self, args: Args, tangents: Args) -> tuple[Sequence[Array], Sequence[Any]]:
        """`tangents` has None for zeros."""
        raise TypeError(f"{self.primitive} has no derivative; differentiate the function around it")

    def transpose(self, cotangents: Sequence[Any], args: Args) -> Args:
        """The cotangents of `args`, with None wherever there is none."""
        raise TypeError(f"{self.primitive} is not linear")


def transpose_of(function: Callable[[Args], Any], cotangents: Sequence[Any], args: Args) -> Args:
    """`Op.transpose`, for an op that is this function."""
    leaves, tree = jax.tree.flatten(args, is_leaf=ad.is_undefined_primal)
    linear = {
        i: compat.struct_of(x.aval) for i, x in enumerate(leaves) if ad.is_undefined_primal(x)
    }

    def of_linear(given: dict[int, Array]) -> list[Array]:
        return list(function(jax.tree.unflatten(tree, [given.get(*x) for x in enumerate(leaves)])))

    (found,) = jax.linear_transpose(of_linear, linear)(list(map(ad.instantiate_zeros, cotangents)))
    return jax.tree.unflatten(tree, map(found.get, range(len(leaves))))


def _has_offset(args: Any) -> bool:
    fields = args if isinstance(args, tuple) else [args]
    return any(isinstance(x, Operand) and x.offset is not None for x in fields)


@functools.lru_cache(maxsize=4096)
def _compiled(op: Op, tree: Any) -> Callable[..., list[Array]]:
    return jax.jit(lambda *leaves: op.bind(tree.unflatten(leaves)))


def _run_eagerly(*leaves: Array, op: Op, tree: Any) -> list[Array]:
    # To find a NaN's source, jit would run its function eagerly, and so come back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _compiled(op, tree)(*leaves)
    checks = ("nan", jax.debug_nans, np.isnan), ("inf", jax.debug_infs, np.isinf)
    for kind, setting, is_invalid in checks:
        if setting.value and any(is_invalid(_on_host(each)).any() for each in results):
            raise FloatingPointError(f"invalid value ({kind}) encountered in {op.primitive}")
    return results


def _on_host(x: Array) -> np.ndarray:
    return np.concatenate([np.ravel(shard.data) for shard in x.addressable_shards])


def _abstract_eval(*avals: Any, op: Op, tree: Any) -> list[Any]:
    return list(op.abstract_eval(tree.unflatten(avals)))


def _lower(platform: str | None, context: Any, *values: Any, op: Op, tree: Any) -> Any:
    with ready_for_custom_partitioning(context, platform) as context:
        target = Target(Device.of(platform, context), context)

        def body(*leaves: Array) -> list[Array]:
            return list(op.lower(target, tree.unflatten(leaves)))

        # The abstract evaluation has said what varies across a shard_map; a device need not know.
        avals = [compat.varying_as(each, ()) for each in context.avals_in]
        return mlir.lower_fun(body, multiple_results=True)(context.replace(avals_in=avals), *values)


def _batch(axis: Any, leaves: Any, axes: Any, *, op: Op, tree: Any) -> tuple[Any, list[int | None]]:
    if all(each is None for each in axes):
        unmapped = op.bind(tree.unflatten(leaves))
        return unmapped, [None] * len(unmapped)
    results, out_axis = op.batch(axis, tree.unflatten(leaves), tree.unflatten(axes))
    return list(results), [out_axis] * len(results)


def _jvp(leaves: Any, tangents: Any, *, op: Op, tree: Any) -> tuple[list[Any], list[Any]]:
    # A custom rule hands on the tangent of bytes as an array with no values.
    given = [None if isinstance(t, ad.Zero) or t.dtype == jax.float0 else t for t in tangents]
    results, derivatives = op.jvp(tree.unflatten(leaves), tree.unflatten(given))
    return list(results), [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if derivative is None else derivative
        for result, derivative in zip(results, derivatives, strict=True)
    ]


def _transpose(cotangents: Any, *leaves: Any, op: Op, tree: Any) -> list[Any]:
    if all(isinstance(each, ad.Zero) for each in cotangents):
        return [None] * len(leaves)
    return tree.flatten_up_to(op.transpose(cotangents, tree.unflatten(leaves)))


def _define(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_run_eagerly)
    primitive.def_abstract_eval(_abstract_eval)
    mlir.register_lowering(primitive, functools.partial(_lower, None))
    for platform in ("cpu", *ACCELERATORS):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
    batching.fancy_primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    return primitive
