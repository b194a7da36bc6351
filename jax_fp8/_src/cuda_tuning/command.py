"""Runs the trials in a child process, saves the verdict, and prints a report in Markdown."""

import contextlib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jax_fp8._src.cuda_tuning.process import Child
from jax_fp8._src.cuda_tuning.steps import STEPS, Step
from jax_fp8._src.cuda_tuning.trial import Trial
from jax_fp8._src.cuda_tuning.trials import TRIALS
from jax_fp8._src.native import cuda, verdict
from jax_fp8._src.native.verdict import Finding, Machine, Verdict

CHILD = (sys.executable, "-m", "jax_fp8._src.cuda_tuning.child")
# Most of a trial's time goes to XLA's autotuning.
TIME_LIMIT = 180.0


def tune(
    trials: Sequence[Trial] = TRIALS,
    command: Sequence[str] = CHILD,
    time_limit: float = TIME_LIMIT,
    device: int = 0,
    steps: Sequence[Step] = STEPS,
) -> int:
    """The exit status: 1 if anything has a fault. Exits with the cause if nothing can be tried."""
    folder = cuda.verdict_folder()
    if folder is None:
        sys.exit("tune: JAX_FP8_CUDA_CACHE is empty, so a verdict could not be saved")
    with contextlib.closing(Child(command, device)) as child:
        found = _try_kernels(child, trials, time_limit, folder)
        path = verdict.save(folder, found)
        print(f"\n{_kernel_table(found)}\n")
        count = f"{len(found.winners)} of {len(found.findings)}"
        print(f"`auto` now uses a kernel in {count} classes: {path}", flush=True)
        # A process reads the verdict once, so the steps get a new one.
        child.close()
        answers = [child.ask(step, time_limit) for step in steps]
    print(f"\n{_heading(found.machine)}\n\n{_step_table(steps, answers)}")
    faults = [each.fault for each in found.findings] + [each.get("fault") for each in answers]
    return int(any(faults))


def _try_kernels(child: Child, trials: Sequence[Trial], time_limit: float, folder: Path) -> Verdict:
    # No kernel runs in the survey, so a short limit for the trials does not apply to it.
    survey = child.ask(tuple(trials), max(time_limit, TIME_LIMIT))
    if "fault" in survey:
        sys.exit(f"tune {survey['fault']}")
    machine = Machine(**survey["machine"])
    possible = [pair for pair in zip(trials, survey["classes"], strict=True) if pair[1]]
    if not possible:
        sys.exit(f"tune: the kernels need compute capability 8.0 or later; this is a {machine.gpu}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        sys.exit(f"tune: cannot write to {folder} ({error.strerror}); set JAX_FP8_CUDA_CACHE")

    findings = []
    for number, (trial, shape_class) in enumerate(possible, 1):
        print(f"[{number}/{len(possible)}] {shape_class}: ", end="", file=sys.stderr, flush=True)
        finding = Finding(shape_class, **child.ask(trial, time_limit))
        print(finding.fault or f"right, {finding.speed:.2f} of XLA's speed", file=sys.stderr)
        findings.append(finding)
    return Verdict(machine, tuple(findings))


def _heading(machine: Machine) -> str:
    return (
        f"{machine.gpu}; {machine.driver}; NVRTC {machine.nvrtc}; cuBLASLt {machine.cublaslt}; "
        f"kernels {machine.kernels[:12]}; jax {jax.__version__}"
    )


def _kernel_table(found: Verdict) -> str:
    """The two ratios are the kernel's speed over each rival's."""
    rows = [["Family and class", "Kernel", "us", "Over XLA's FP8", "Over bf16", "Verdict"]]
    for each in found.findings:
        if each.fault:
            rows.append([each.shape_class, each.kernel, "", "", "", each.fault])
            continue
        ratios = f"{each.speed:.2f}", f"{each.bf16_seconds / each.seconds:.2f}"
        outcome = "second best" if each.won else "not faster"
        outcome = "used" if each.shape_class in found.winners else outcome
        rows.append([each.shape_class, each.kernel, f"{each.seconds * 1e6:.1f}", *ratios, outcome])
    return _markdown(rows)


def _step_table(steps: Sequence[Step], answers: Sequence[dict[str, Any]]) -> str:
    rows = [["Step", "ms", "bf16, ms", "Over bf16", "Error"]]
    for step, answer in zip(steps, answers, strict=True):
        if "fault" in answer:
            rows.append([str(step), "", "", "", answer["fault"]])
            continue
        ours, stock = answer["seconds"], answer["bf16_seconds"]
        times = f"{ours * 1e3:.3f}", f"{stock * 1e3:.3f}"
        rows.append([str(step), *times, f"{stock / ours:.2f}", f"{answer['error']:.3f}"])
    return _markdown(rows)


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    # A fault's long message does not widen the other rows.
    widths[-1] = min(widths[-1], len("second best"))
    cells = [[cell.replace("|", "/") for cell in row] for row in rows]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
