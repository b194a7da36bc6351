"""Llama-8B's blocks, compiled for an H100 with no GPU. `make bench-gpu-compile` runs this."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

import jax_fp8 as fp8
from benchmarks import llama_blocks
from benchmarks.gpu_estimates import Program
from benchmarks.llama_blocks import WIDTH, accumulated, bf16, block_shapes, lora_loss, loss
from benchmarks.results import report
from tests.support.gpu_compiler import MIB, compile_for, placed_on

TOKENS = 8192


class Step(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]


def gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    """The input's too, as for a block within a model."""
    return jax.grad(function, (0, 1))


def blocks(count: int) -> dict[str, Step]:
    args = [block_shapes() for _ in range(count)], bf16(TOKENS, WIDTH)
    losses: dict[str, Any] = {"bf16": loss, '"rowwise"': fp8.autocast(loss, "rowwise")}
    if count == 1:
        losses['"tensorwise"'] = fp8.autocast(loss, "tensorwise")
    losses['"rowwise", save="fp8"'] = fp8.autocast(loss, "rowwise", save="fp8")
    return {name: Step(gradients(each), args) for name, each in losses.items()}


def microbatches() -> dict[str, Step]:
    args = [block_shapes()], bf16(4, TOKENS // 4, WIDTH)
    stock = functools.partial(loss, remat=True)
    ours = accumulated(fp8.autocast(stock, "rowwise"))
    steps = {"bf16": accumulated(stock), '"rowwise"': ours, "and `rewrite`": fp8.rewrite(ours)}
    return {name: Step(each, args) for name, each in steps.items()}


def lora() -> dict[str, Step]:
    base, args = block_shapes(), (llama_blocks.adapter_shapes(), bf16(TOKENS, WIDTH))
    base8 = fp8.quantize_params(llama_blocks.block, *placed_on("H100", (base, args[1])))
    return {
        "bf16": Step(gradients(lora_loss), (*args, base)),
        '"rowwise", on an FP8 base': Step(gradients(fp8.autocast(lora_loss)), (*args, base8)),
    }


CASES: dict[str, Callable[[], dict[str, Step]]] = {
    "One block": functools.partial(blocks, 1),
    "Three blocks": functools.partial(blocks, 3),
    "Four microbatches, under remat": microbatches,
    "LoRA": lora,
}


def rows_of(case: str) -> list[list[Any]]:
    rows = []
    for name, (function, args) in CASES[case]().items():
        compiled = compile_for("H100", function, *args, triton=False)
        totals = Program(compiled.text).totals()
        if name == "bf16":
            stock = totals["seconds"]
        products = f"{totals['fp8 products']} of {totals['fp8 products'] + totals['wide products']}"
        sizes = totals["bytes"] / 1e9, compiled.temporary // MIB
        rows.append([case, name, products, *sizes, stock / totals["seconds"]])
    return rows


def main() -> None:
    headings = "Case", "Step", "FP8 products", "GB moved outside them", "Temporary MiB"
    rows = [row for case in CASES for row in rows_of(case)]
    title = f"Llama-8B's blocks on {TOKENS} tokens. Speeds are estimates, not timings"
    report("estimates", title, (*headings, "Estimated speed"), rows, "H100, compiled only")


if __name__ == "__main__":
    main()
