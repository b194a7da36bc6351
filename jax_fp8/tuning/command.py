"""Runs each trial in a child process, then prints and saves the verdict."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import jax

from jax_fp8 import cuda, verdict
from jax_fp8.tuning.child import STAGE
from jax_fp8.tuning.trials import TRIALS, Trial
from jax_fp8.verdict import Finding, Machine, Verdict

CHILD = (sys.executable, "-m", "jax_fp8.tuning.child")
# Most of a trial's time goes to XLA's autotuning.
TIME_LIMIT = 180.0


def _ask(child: Sequence[str], task: object, choice: str, time_limit: float) -> dict[str, Any]:
    """The child's answer, or a `fault` that says what became of it."""
    settings = {"JAX_FP8_CUDA": choice, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment = {**os.environ, **settings, "JAX_PLATFORMS": ""}  # A child uses the CPU too.
    try:
        done = subprocess.run(
            child,
            input=pickle.dumps(task),
            env=environment,
            timeout=time_limit,
            capture_output=True,
        )
    except subprocess.TimeoutExpired as late:
        return {"fault": f"hung: no answer in {time_limit:g} s, while {_last_stage(late.stderr)}"}
    if done.returncode < 0:
        cause = signal.strsignal(-done.returncode)
        return {"fault": f"crashed: {cause}, while {_last_stage(done.stderr)}"}
    if done.returncode > 0 or not done.stdout.strip():
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return {"fault": f"crashed: exit status {done.returncode}, after {last_words!r}"}
    return json.loads(done.stdout.splitlines()[-1])


def _last_stage(log: bytes | None) -> str:
    _, found, rest = (log or b"").decode(errors="replace").rpartition(STAGE)
    return rest.partition("\n")[0] if found else "starting"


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
    trials: Sequence[Trial] = TRIALS, child: Sequence[str] = CHILD, time_limit: float = TIME_LIMIT
) -> int:
    """The exit status: 1 if a kernel has a fault. Exits with the cause if nothing can be tried."""
    folder = cuda.verdict_folder()
    if folder is None:
        sys.exit("tune: JAX_FP8_CUDA_CACHE is empty, so a verdict could not be saved")
    # No kernel runs in the survey, so a short limit for the trials does not apply to it.
    survey = _ask(child, tuple(trials), "off", max(time_limit, TIME_LIMIT))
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
        findings.append(Finding(shape_class, **_ask(child, trial, trial.choice, time_limit)))
        print(_outcome(findings[-1]), file=sys.stderr)
    found = Verdict(machine, tuple(findings))
    print(f"\n{table(found)}\n")
    path = verdict.save(folder, found)
    print(f"`auto` now uses a kernel in {len(found.winners)} of {len(findings)} classes: {path}")
    return int(any(each.fault for each in findings))
