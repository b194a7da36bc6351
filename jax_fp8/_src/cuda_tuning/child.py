"""All of `tune` that touches the GPU. Tasks arrive pickled on stdin."""

import functools
import os
import pickle
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fp8._native import cuda as backend
from jax_fp8._src.core.formats import F32
from jax_fp8._src.cuda_tuning.process import report
from jax_fp8._src.cuda_tuning.steps import Step, relative_error
from jax_fp8._src.cuda_tuning.trial import Case, Trial
from jax_fp8._src.native import cuda
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.kernel import KernelOp

REPEATS = 48
# One timed call runs this many cases, each on its own arrays, so that no weight stays in L2.
COPIES = 8
ROUNDS = 7
# Calls in flight together, which hides the cost of a dispatch.
QUEUED = 10


def gpu() -> Device:
    if "cuda" not in jax.devices()[0].client.platform_version.lower():
        raise RuntimeError(
            f"JAX has no CUDA GPU; install jax[cuda13] or jax[cuda12]. {cuda.status()}"
        )
    return Device.nvidia(backend.device()[1])


def survey(trials: Sequence[Trial]) -> dict[str, Any]:
    """The machine, and each trial's class if it can run here."""
    gpu()
    machine, (_, architecture, multiprocessors) = cuda.machine(), backend.devices()[0]
    classes = [
        trial.shape_class(architecture, multiprocessors)
        if trial.family != "cublaslt" or cuda.has_cublaslt()
        else None
        for trial in trials
    ]
    return {"machine": vars(machine), "classes": classes}


def run_trial(trial: Trial) -> dict[str, Any]:
    """The fields of its Finding."""
    report(stage="checking")
    os.environ["JAX_FP8_CUDA"] = trial.choice
    device, cases = gpu(), trial.cases()
    kernels = [op.kernel("cuda", args) or "" for op, args in cases]
    if not all(name.startswith(trial.family) for name in kernels):
        return {"fault": "failed: no kernel of the family takes its shapes"}
    args = jax.device_put(trial.fill(cases[0], "normal"))
    stock = _over_copies(*trial.in_bf16(cases[0], args))
    for case in cases:
        if fault := _check(trial, case, stock):
            return {"kernel": kernels[0], "fault": fault}

    report(stage="timing")
    op = cases[0].op
    rivals = {
        "seconds": _over_copies(_on_kernel(op), args),
        "default_seconds": _over_copies(lambda args: op.default(device, args), args),
        "bf16_seconds": stock,
    }
    return {"kernel": kernels[0], **{name: s / COPIES for name, s in _timed(rivals).items()}}


def run_step(step: Step) -> dict[str, Any]:
    """As a user's program would run it."""
    report(stage="timing")
    os.environ["JAX_FP8_CUDA"] = "auto"
    ours, stock = step.runs()
    error = float(relative_error(ours(), stock()))
    return {"error": error, **_timed({"seconds": ours, "bf16_seconds": stock})}


def _on_kernel(op: KernelOp) -> Callable[[Any], Sequence[Array]]:
    return functools.partial(op.on_device, gpu())


def _timed(rivals: dict[str, Callable[[], object]]) -> dict[str, float]:
    """They take turns, so that a falling clock slows them alike. The first round compiles."""
    rounds = [{name: seconds(run) for name, run in rivals.items()} for _ in range(1 + ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in rivals}


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(QUEUED):
        result = run()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / QUEUED


def _over_copies(function: Callable[[Any], Any], args: Any) -> Callable[[], object]:
    copies = [jax.tree.map(jnp.copy, args) for _ in range(COPIES)]
    compiled = jax.jit(lambda copies: [function(each) for each in copies])
    return lambda: compiled(copies)


@jax.jit
def _count_wrong(results: Sequence[Array], expected: Sequence[Array]) -> Array:
    pairs = zip(results, expected, strict=True)
    return sum((jnp.sum(a.astype(F32) != b.astype(F32)) for a, b in pairs), jnp.array(0))


def _check(trial: Trial, case: Case, load: Callable[[], object]) -> str:
    """What is wrong with the kernel's results, if anything."""
    # Two sets take turns, so that a result left in reused memory is not the right one.
    on_host = [trial.fill(case, "integers"), trial.fill(case, "codes")]
    inputs = jax.device_put(on_host)
    expected = [jax.device_put(jax.device_get(trial.expected(case, args))) for args in inputs]
    kernel, counts = jax.jit(_on_kernel(case.op)), []
    for repeat in range(REPEATS):
        # Nothing waits. So a run follows another at once, or follows other work that has heated
        # the chip and emptied its caches, or competes with a copy from the host.
        if repeat % 3 == 1:
            load()
        if repeat % 7 == 2:
            inputs[1 - repeat % 2] = jax.device_put(on_host[1 - repeat % 2])
        counts.append(_count_wrong(kernel(inputs[repeat % 2]), expected[repeat % 2]))
    wrong = np.array(jax.device_get(counts))
    if not wrong.any():
        return ""
    shape = " by ".join(map(str, expected[0][0].shape))
    return f"wrong: up to {wrong.max()} of {shape}, in {np.count_nonzero(wrong)} of {REPEATS} runs"


def _answer(task: Any) -> dict[str, Any]:
    if isinstance(task, Trial):
        return run_trial(task)
    return run_step(task) if isinstance(task, Step) else survey(task)


def main() -> None:
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        task = pickle.load(sys.stdin.buffer)
        try:
            answer = _answer(task)
        except Exception as error:
            cause = " ".join(str(error).split()) or type(error).__name__
            answer = {"fault": f"failed: {cause[:300]}"}
        report(answer=answer)


if __name__ == "__main__":
    main()
