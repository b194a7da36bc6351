"""Everything that leans on what JAX does not promise to keep.

If JAX changes, each part gives a slower program or an error, and never another value.
tests/core/test_jax_internals.py notices that.
"""

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import ml_dtypes
from jax import Array
from jax.experimental import EArray
from jax.extend.core.primitives import reduce_precision_p, remat_p
from jax.interpreters import mlir
from jaxlib import xla_client

from jax_fp8._src.core import compat
from jax_fp8._src.core.formats import is_fp8

# Who asks for an array.


def is_called_by_matmul() -> bool:
    """Whether the caller was called by JAX's `x @ y`. If that is missed, `y` is widened."""
    code = sys._getframe(2).f_code
    return code.co_name.endswith("_matmul") and "array_methods" in code.co_filename


# Name stacks, which alone tell a backward pass from a forward one.


def is_transposed(name_stack: str) -> bool:
    """Whether a step belongs to a backward pass, and is not one that remat repeats there."""
    return "transpose(" in name_stack and "rematted_computation" not in name_stack


def without_transformations(name_stack: str) -> str:
    """Only the program's own names."""
    return re.sub(r"\w+\(|\)", "", name_stack)


# Arrays of a dtype of our own.


def array_class(index: Callable[[Any, Any], Array]) -> type:
    """For a dtype that is held as bytes. JAX's own class stands in if ours cannot be registered.

    That one cannot be indexed, closed over by `jit` or checked for NaN, and raises an error.
    """

    class Bytes(EArray):
        __slots__ = ()
        __getitem__ = index
        nbytes = property(lambda self: self._data.nbytes)
        addressable_shards = property(lambda self: self._data.addressable_shards)

    try:
        from jax._src import core, dtypes, tree_util
        from jax._src.interpreters import pxla

        pxla.shard_arg_handlers[Bytes] = pxla.shard_arg_handlers[EArray]
        core.pytype_aval_mappings[Bytes] = core.pytype_aval_mappings[EArray]
        dtypes.register_canonicalize_value_handler(Bytes, None)
        tree_util.dispatch_registry.register_node(
            Bytes, lambda x: ((x._data,), x.aval), lambda aval, data: Bytes(aval, *data)
        )
    except (ImportError, AttributeError, KeyError, TypeError):
        return EArray
    mlir.register_constant_handler(Bytes, lambda array, aval: mlir.ir_constant(array._data))
    return Bytes


def result_handler(held: Any, sharding: Any, committed: bool, wrap: Callable[[Array], Any]) -> Any:
    """What makes `wrap` of an array of type `held` from a program's result."""
    make = functools.partial(xla_client.array_result_handler, held, sharding, committed)
    try:
        handler = make(_skip_checks=True)
    except TypeError:
        handler = make()  # Later releases check nothing.
    return handler.wrap(wrap)


# FP8 values that remat saves.

# The oldest release that has been seen to leave them alone.
_SAVES_CODES_FROM = (0, 12, 2)


def keep_saved_codes_whole() -> None:
    """Remat passes what it saves through `reduce_precision` to the array's own format.

    That should do nothing, but older XLA takes every format to have infinities, and so turns
    e4m3fn's 448 into NaN. Any policy may save any FP8 value, so the mending is in the lowering.
    """
    if jax.__version_info__ >= _SAVES_CODES_FROM:
        return
    usual = mlir._lowerings[reduce_precision_p].rule

    def lower(context: Any, operand: Any, *, exponent_bits: int, mantissa_bits: int) -> Any:
        dtype = context.avals_in[0].dtype
        if is_fp8(dtype):
            own = ml_dtypes.finfo(dtype)
            if (exponent_bits, mantissa_bits) == (own.nexp, own.nmant):
                return [operand]
        return usual(context, operand, exponent_bits=exponent_bits, mantissa_bits=mantissa_bits)

    mlir.register_lowering(reduce_precision_p, lower)


# The primitives of hijax.


def expansion(eqn: Any) -> Any:
    """The jaxpr that a hijax primitive on plain arrays stands for, and else None.

    Under `jax_remat3` and its like, `jax.checkpoint` and custom derivatives are such primitives.
    """
    if eqn.primitive.name != "call_hi_primitive":
        return None
    if not all(isinstance(var.aval, jax.core.ShapedArray) for var in (*eqn.invars, *eqn.outvars)):
        return None
    primitive = eqn.params["_prim"]

    def expand(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(primitive.expand(*primitive.in_tree.unflatten(leaves)))

    try:
        with eqn.ctx.manager:
            return jax.make_jaxpr(expand)(*(compat.struct_of(var.aval) for var in eqn.invars))
    except NotImplementedError:
        return None


def is_new_remat(eqn: Any) -> bool:
    """Whether the equation is a `jax.checkpoint` that was traced under `jax_remat3`."""
    return type(eqn.params.get("_prim")).__name__ == "RematTraced"


def as_classic_remat(eqn: Any) -> Any:
    """The new form no longer recomputes once it has been through `jvp`. The classic one does."""
    params = {"prevent_cse": True, "differentiated": False, **eqn.params["_prim"].params}
    return eqn.replace(primitive=remat_p, params=params)


def is_custom_vjp_tangent(eqn: Any) -> bool:
    """Whether the equation stands for a `custom_vjp`'s tangents until they are transposed."""
    return eqn.primitive.name in ("custom_lin", "call_hi_primitive_linearized")


def is_being_linearized(tangent: Any) -> bool:
    """Whether a derivative rule runs for `grad` and its like. Only they leave tangents unknown."""
    return isinstance(tangent, jax.core.Tracer) and hasattr(tangent, "pval")


def holds_backward_rule(eqn: Any) -> bool:
    """Whether the equation is a `custom_vjp`, before or after it is differentiated."""
    is_call = eqn.primitive.name in ("custom_vjp_call", "call_hi_primitive")
    return is_call or is_custom_vjp_tangent(eqn)


# What JAX does not pass to a lowering rule, but ours need.


class _Keepalives(list):
    """Compiling needs these and running does not, so a serialized executable leaves them out."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


@contextlib.contextmanager
def ready_for_custom_partitioning(context: Any, platform: str | None) -> Iterator[Any]:
    """A lowering context within which a rule may use `custom_partitioning`.

    That wants devices, if only to give a mesh its shape. JAX passes them to a lowering only if it
    finds the call in the program beforehand, and then it refuses an `AbstractMesh`.
    """
    module, keepalives = context.module_context, _Keepalives()
    axes = module.axis_context
    # JAX's call to cuDNN uses it on one device too.
    if not isinstance(axes, mlir.ShardingContext) or (axes.num_devices == 1 and platform != "cuda"):
        yield context
        return
    if axes.device_assignment is None:
        devices = backend_devices(module, platform)[: axes.num_devices]
        if len(devices) == axes.num_devices:
            axes = dataclasses.replace(axes, device_assignment=tuple(devices))
    mesh = context.avals_out[0].sharding.mesh
    if axes.abstract_mesh is None and mesh.size == axes.num_devices:
        # GSPMD is given none, and the partitioner's callbacks would see no axis names.
        axes = dataclasses.replace(axes, abstract_mesh=mesh)
    yield context.replace(module_context=module.replace(axis_context=axes, keepalives=keepalives))
    # `jax.export` refuses a module with any, even an empty list.
    if keepalives:
        module.add_keepalive(keepalives)


def backend_devices(module: Any, platform: str | None) -> Sequence[Any]:
    """Of the client that a module is lowered for, which may be a topology's and only compile."""
    if module.backend is not None:
        return module.backend.devices()
    try:
        return jax.devices(platform)
    except RuntimeError:
        # A program can be lowered for a platform that this machine lacks.
        return []


def layouts_of_bytes(module: Any) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The shape and the axes, outermost first, of each `uint8` argument that has a layout.

    One that is missed may be copied.
    """
    for function in module.module.body.operations:
        attributes = function.attributes
        if "arg_attrs" not in attributes or attributes["sym_name"].value != "main":
            continue
        for argument, given in zip(function.arguments, attributes["arg_attrs"], strict=False):
            if "mhlo.layout_mode" in given and str(argument.type).endswith("xui8>"):
                minor_to_major = given["mhlo.layout_mode"].value.partition(":")[0]
                axes = tuple(map(int, reversed(re.findall(r"\d+", minor_to_major))))
                if len(axes) == argument.type.rank:
                    yield tuple(argument.type.shape), axes


def register_cpu_type(name: str, registration: Any) -> None:
    """Before the backend starts, `jax.ffi` queues a type behind the handlers that need it."""
    xla_client._xla.register_custom_type(name, registration)
