"""What a GPU does with an op, worked out on any machine from the op's own lowering."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jax_fp8._src.core.formats import E4M3FN, E5M2
from jax_fp8._src.cuda_tuning.trial import HOPPER_ONLY, plan
from jax_fp8._src.cuda_tuning.trials import TRIALS
from jax_fp8._src.primitives import cudnn_attention
from jax_fp8._src.primitives.attention import Attention
from jax_fp8._src.primitives.contraction import Contraction
from jax_fp8._src.primitives.device import ADA, BLACKWELL, Device
from jax_fp8._src.primitives.kernel import KernelOp


class Gpu(NamedTuple):
    name: str
    architecture: int  # The compute capability times ten.
    multiprocessors: int


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", 80, 108),
        Gpu("A10", 86, 72),
        Gpu("L4", 89, 58),
        Gpu("L40S", 89, 142),
        Gpu("H100", 90, 132),
        Gpu("H200", 90, 132),
        Gpu("GH200", 90, 132),
        Gpu("B200", 100, 148),
    )
}


def named(name: str) -> Gpu:
    if not isinstance(name, str) or name.upper() not in GPUS:
        raise ValueError(f"unknown device {name!r}; pass one of {', '.join(GPUS)}")
    return GPUS[name.upper()]


class TriedKernel(NamedTuple):
    """A kernel that `tune` tries on the class of shapes that a call is in."""

    name: str
    shape_class: str


def is_on_fp8_cores(kernel: str) -> bool:
    """The other families widen their operands to bf16 in registers."""
    return kernel.partition(" ")[0] in HOPPER_ONLY


@functools.cache
def tried_classes(gpu: Gpu) -> set[str]:
    classes = (trial.shape_class(gpu.architecture, gpu.multiprocessors) for trial in TRIALS)
    return set(filter(None, classes))


def candidates(gpu: Gpu, op: KernelOp, args: Any) -> list[TriedKernel]:
    if isinstance(op, Attention):
        cudnn = TriedKernel(cudnn_attention.KERNEL, cudnn_attention.SHAPE_CLASS)
        return [cudnn] if op.suits_cudnn(args) else []
    choices = (*HOPPER_ONLY, "mma") if gpu.architecture == 90 else ("mma",)
    plans = [plan(op, args, choice, gpu.architecture, gpu.multiprocessors) for choice in choices]
    tried = [each for each in plans if each.get("class") in tried_classes(gpu)]
    return list(dict.fromkeys(TriedKernel(each["name"], each["class"]) for each in tried))


def default_is_on_fp8_cores(gpu: Gpu, op: KernelOp, args: Any) -> bool:
    default = functools.partial(op.default, Device.nvidia(gpu.architecture))
    products = list(_products(jax.make_jaxpr(default)(args).jaxpr))
    return bool(products) and all(_is_fp8_product(gpu, each) for each in products)


def _products(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("dot_general", "scaled_dot"):
            yield eqn
        else:
            for inner in jaxprs_in_params(eqn.params):
                yield from _products(inner)


def _is_fp8_product(gpu: Gpu, eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "scaled_dot":
        return gpu.architecture >= BLACKWELL
    contraction = Contraction.of_equation(eqn)
    assert contraction is not None
    for side, var in enumerate(eqn.invars):
        aval: Any = var.aval
        rows = math.prod(aval.shape[axis] for axis in contraction.free(side, aval.ndim))
        # XLA makes a sum of a product with one row.
        if aval.dtype not in (E4M3FN, E5M2) or rows == 1:
            return False
    return gpu.architecture >= ADA
