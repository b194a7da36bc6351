"""What `python -m jax_fp8 tune` found on a machine, and the file that keeps it."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

# A kernel must be this much faster. That is past the noise, and pays for the fusions with its
# neighbours that XLA cannot make around a call.
MARGIN = 1.05


@dataclass(frozen=True)
class Machine:
    """All that a verdict depends on."""

    gpu: str
    driver: str
    nvrtc: str
    kernels: str  # A digest of their source.
    cublaslt: str = "absent"

    def changes_from(self, other: "Machine") -> list[str]:
        return [name for name, value in vars(self).items() if value != vars(other)[name]]


@dataclass(frozen=True)
class Finding:
    """One family on one class of shapes. It has either a `fault`, or its seconds a call."""

    shape_class: str
    kernel: str = ""
    fault: str = ""
    seconds: float = 0
    default_seconds: float = 0
    bf16_seconds: float = 0

    @property
    def speed(self) -> float:
        """Over the default lowering's."""
        return self.default_seconds / self.seconds

    @property
    def won(self) -> bool:
        return not self.fault and 0 < self.seconds * MARGIN <= self.default_seconds


@dataclass(frozen=True)
class Verdict:
    machine: Machine
    findings: tuple[Finding, ...]

    @property
    def winners(self) -> set[str]:
        """Where two families won on the same shapes, the faster one."""
        slowest_first = sorted((x for x in self.findings if x.won), key=lambda x: -x.seconds)
        by_shapes = {x.shape_class.partition(": ")[2]: x.shape_class for x in slowest_first}
        return set(by_shapes.values())


class NoVerdict(Exception):
    """Its message says why not."""


def path_for(folder: Path, machine: Machine) -> Path:
    """Machines that share a folder keep a file each."""
    digest = hashlib.sha256(json.dumps(vars(machine), sort_keys=True).encode()).hexdigest()
    return folder / f"{digest[:16]}.json"


def save(folder: Path, verdict: Verdict) -> Path:
    path = path_for(folder, verdict.machine)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(dataclasses.asdict(verdict), indent=1), "utf-8")
    return partial.replace(path)


def _read(path: Path) -> Verdict | None:
    """None if the file is damaged."""
    try:
        content = json.loads(path.read_bytes())
        findings = tuple(Finding(**each) for each in content["findings"])
        return Verdict(Machine(**content["machine"]), findings)
    except (OSError, ValueError, TypeError, KeyError):
        return None


def load(folder: Path, machine: Machine) -> Verdict:
    path = path_for(folder, machine)
    if path.exists():
        verdict = _read(path)
        if verdict is None or verdict.machine != machine:
            raise NoVerdict(f"the verdict in {path} is damaged")
        return verdict
    others = [each.machine for each in map(_read, folder.glob("*.json")) if each]
    changes = [machine.changes_from(other) for other in others if other.gpu == machine.gpu]
    if changes:
        changes.sort(key=len)
        changed = " and ".join(changes[0]).replace("nvrtc", "NVRTC").replace("cublaslt", "cuBLASLt")
        raise NoVerdict(f"this GPU's verdict is stale, as the {changed} changed")
    raise NoVerdict("this GPU has no verdict")
