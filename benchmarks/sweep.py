"""Rows from 1 to 1024 against real models' weights, to find cliffs."""

import itertools

from benchmarks import products
from benchmarks.products import quantized, random_bf16
from benchmarks.results import report
from benchmarks.timing import interleaved

# N and K.
WEIGHTS = {
    "GPT-2": (3072, 768),
    "Llama": (4096, 4096),
    "DeepSeek": (2048, 7168),
    "odd": (3001, 1531),
}
ROWS = (1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 24, 32, 33, 64, 127, 129, 256, 1024)
# More rows in this much less time is a cliff, and not noise.
CLIFF = 0.85
OWN = {
    "rows": ("rowwise", "nk"),
    "rows, [K, N]": ("rowwise", "kn"),
    "one scale": ("tensorwise", "nk"),
    "128-blocks": ("blockwise", "nk"),
    "MXFP8": ("mxfp8", "nk"),
}
# Each is the faster of its layouts.
PEERS = "XLA f32", "XLA bf16", "PyTorch f32", "PyTorch bf16"
Sweep = dict[int, dict[str, float]]


def sweep(n: int, k: int) -> Sweep:
    """Seconds by rows and by product."""
    w = random_bf16(1, n, k)
    makers = {
        name: products.ours(quantized(w, recipe), layout) for name, (recipe, layout) in OWN.items()
    }
    makers |= products.rivals(w)
    cases = {(m, name): make(random_bf16(0, m, k)) for m in ROWS for name, make in makers.items()}
    # One interleaved run for all rows, so that a noisy minute does not look like a cliff.
    seconds = interleaved(cases, rounds=5, patience=1)
    times: Sweep = {}
    for m in ROWS:
        times[m] = {name: seconds[m, name] for name in OWN}
        for peer in PEERS:
            times[m][peer] = min(seconds[m, name] for name in makers if name.startswith(peer))
    return times


def cliffs(times: Sweep) -> list[str]:
    return [
        f"{name}: {more} rows take {times[more][name] / times[fewer][name]:.2f} of {fewer}'s time"
        for name in OWN
        for fewer, more in itertools.pairwise(ROWS)
        if times[more][name] < CLIFF * times[fewer][name]
    ]


def main() -> None:
    for model, (n, k) in WEIGHTS.items():
        times = sweep(n, k)
        rows = [(m, *(each * 1e3 for each in times[m].values())) for m in ROWS]
        headings = "M", *(f"jax_fp8, {name}" for name in OWN), *PEERS
        report(f"sweep.{model}", f"{model}: N, K = {n}, {k}, in ms", headings, rows)
        print("\nCliffs:", "; ".join(cliffs(times)) or "none")


if __name__ == "__main__":
    main()
