"""A large product's CPU time when XLA's pool has far more threads than there are cores."""

import os
import statistics
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import psutil

import jax_fp8 as fp8
from benchmarks.results import report

ROUNDS = 15


def serve() -> None:
    """Answers each line with the CPU seconds of a few products."""
    x = jax.random.normal(jax.random.key(0), (1024, 4096), jnp.bfloat16)
    w = fp8.quantize(jnp.tile(x, (4, 1)), block=(1, None))
    product = jax.jit(lambda x, w: fp8.dot(x, w.T))
    product(x, w).block_until_ready()
    for _ in sys.stdin:
        start = time.process_time()
        for _ in range(3):
            product(x, w).block_until_ready()
        print((time.process_time() - start) / 3, flush=True)


def main() -> None:
    # XLA sizes its pool once, so each size has a process.
    command = [sys.executable, "-c", "from benchmarks.threads import serve; serve()"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    cores = psutil.cpu_count() or 1
    servers: dict[int, Any] = {
        threads: subprocess.Popen(command, env=os.environ | {"PJRT_NPROC": str(threads)}, **pipes)
        for threads in (cores, 32 * cores)
    }
    samples: dict[int, list[float]] = {threads: [] for threads in servers}
    for _ in range(ROUNDS):
        for threads, server in servers.items():
            print(file=server.stdin, flush=True)
            samples[threads].append(float(server.stdout.readline()))
    started = {threads: psutil.Process(x.pid).num_threads() for threads, x in servers.items()}
    if started[32 * cores] < 32 * cores:
        raise AssertionError(f"XLA did not make the larger pool: {started}")
    for server in servers.values():
        server.communicate()
    seconds = {threads: statistics.median(each) for threads, each in samples.items()}
    rows = [(threads, each * 1e3, seconds[cores] / each) for threads, each in seconds.items()]
    headings = "Threads in the pool", "CPU ms", "Efficiency"
    report("threads", "1024 by 4096 by 4096, in bf16", headings, rows)


if __name__ == "__main__":
    main()
