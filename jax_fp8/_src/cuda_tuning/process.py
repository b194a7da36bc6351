"""The process in which `tune` uses the GPU, and which a kernel may wreck."""

import json
import os
import pickle
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any

# Starts each line that the child writes for us. Libraries print on its stdout too.
PREFIX = "jax_fp8 tune: "


def report(**message: Any) -> None:
    """In the child: the `stage` that it has reached, or its `answer`."""
    print(f"\n{PREFIX}{json.dumps(message)}", flush=True)


class Child:
    """Answers one task after another, so that JAX starts and XLA autotunes only once.

    A fault may have spoiled the GPU's context, so a new process takes the task after one.
    """

    def __init__(self, command: Sequence[str], device: int) -> None:
        self._command, self._device = command, device
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, task: object, time_limit: float) -> dict[str, Any]:
        """The child's answer, or a `fault` that says what became of it."""
        answer = self._exchange(self._process or self._start(), task, time_limit)
        if answer.get("fault"):
            self.close()
        return answer

    def close(self) -> None:
        if self._process is not None:
            # Leaving it closes its pipes, which the listener must be done with.
            with self._process, self._log:
                self._process.kill()
                self._listener.join()
            self._process = None

    def _start(self) -> subprocess.Popen[bytes]:
        environment = {
            **os.environ,
            "CUDA_VISIBLE_DEVICES": _visible_name(self._device),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "JAX_PLATFORMS": "",  # A child uses the CPU too.
        }
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._messages: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            self._command, bufsize=0, stdin=pipe, stdout=pipe, stderr=self._log, env=environment
        )
        self._listener = threading.Thread(
            target=_listen, args=(process, self._messages), daemon=True
        )
        self._listener.start()
        self._process = process
        return process

    def _exchange(
        self, process: subprocess.Popen[bytes], task: object, time_limit: float
    ) -> dict[str, Any]:
        assert process.stdin is not None
        deadline, stage = time.monotonic() + time_limit, "starting"
        try:
            process.stdin.write(pickle.dumps(task))
            while message := self._messages.get(timeout=max(deadline - time.monotonic(), 0)):
                if "answer" in message:
                    return message["answer"]
                stage = message["stage"]
        except queue.Empty:
            return {"fault": f"hung: no answer in {time_limit:g} s, while {stage}"}
        except BrokenPipeError:
            pass
        if (status := process.wait()) < 0:
            return {"fault": f"crashed: {signal.strsignal(-status)}, while {stage}"}
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return {"fault": f"crashed: exit status {status}, after {last_words!r}"}


def _listen(process: subprocess.Popen[bytes], messages: queue.SimpleQueue[Any]) -> None:
    """Passes on the child's messages, and then None."""
    for line in process.stdout or ():
        if line.startswith(PREFIX.encode()):
            messages.put(json.loads(line[len(PREFIX) :]))
    messages.put(None)


def _visible_name(device: int) -> str:
    """What the driver calls the GPU that has this number in our own process."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return str(device)
    names = visible.split(",")
    return names[device] if device < len(names) else ""
