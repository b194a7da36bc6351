"""Runs each trial in a child process, then prints and saves the verdict."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import jax

from jax_fp8 import cuda, verdict
from jax_fp8.tuning.process import Child
from jax_fp8.tuning.trials import TRIALS, Trial
from jax_fp8.verdict import Finding, Machine, Verdict

CHILD = (sys.executable, "-m", "jax_fp8.tuning.child")
# Most of a trial's time goes to XLA's autotuning.
TIME_LIMIT = 180.0


def _outcome(finding: Finding) -> str:
    return finding.fault or ("used" if finding.won else "not faster")


def table(found: Verdict) -> str:
    """In Markdown. The two ratios are the kernel's speed over each rival's."""
    rows = [["Family and class", "Kernel", "us", "Over XLA's FP8", "Over bf16", "Verdict"]]
    for each in found.findings:
        figures = ["", "", ""]
        if not each.fault:
            ratios = each.default_seconds / each.seconds, each.bf16_seconds / each.seconds
            figures = [f"{each.seconds * 1e6:.1f}", *(f"{ratio:.2f}" for ratio in ratios)]
        rows.append([each.shape_class, each.kernel, *figures, _outcome(each).replace("|", "/")])
    # A fault's long message does not widen the other rows.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[-1] = len("not faster")
    rows.insert(1, ["-" * width for width in widths])
    machine = found.machine
    heading = (
        f"{machine.gpu}; {machine.driver}; NVRTC {machine.nvrtc}; kernels {machine.kernels[:12]}; "
        f"jax {jax.__version__}"
    )
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    return "\n".join([heading, "", *lines])


def tune(
    trials: Sequence[Trial] = TRIALS,
    command: Sequence[str] = CHILD,
    time_limit: float = TIME_LIMIT,
    device: int = 0,
) -> int:
    """The exit status: 1 if a kernel has a fault. Exits with the cause if nothing can be tried."""
    folder = cuda.verdict_folder()
    if folder is None:
        sys.exit("tune: JAX_FP8_CUDA_CACHE is empty, so a verdict could not be saved")
    with contextlib.closing(Child(command, device)) as child:
        return _tune(child, trials, time_limit, folder)


def _tune(child: Child, trials: Sequence[Trial], time_limit: float, folder: Path) -> int:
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
        start = time.monotonic()
        findings.append(Finding(shape_class, **child.ask(trial, time_limit)))
        print(f"{_outcome(findings[-1])} ({time.monotonic() - start:.0f} s)", file=sys.stderr)
    found = Verdict(machine, tuple(findings))
    print(f"\n{table(found)}\n")
    path = verdict.save(folder, found)
    print(f"`auto` now uses a kernel in {len(found.winners)} of {len(findings)} classes: {path}")
    return int(any(each.fault for each in findings))
