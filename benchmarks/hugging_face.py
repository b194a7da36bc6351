"""SmolLM2 and MiniLM through torchax, beside stock JAX. It needs the `torchax` extra."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import transformers

import jax_fp8 as fp8
from benchmarks.results import report
from benchmarks.timing import interleaved
from examples import hugging_face

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def row(name: str, cases: dict[str, Any], report: fp8.Report) -> list[Any]:
    seconds = interleaved(cases, rounds=15)
    stock = min(time for case, time in seconds.items() if case != "FP8")
    shares = f"{report.fp8_share:.1%}", f"{report.kernel_share:.1%}"
    return [name, *shares, stock * 1e3, seconds["FP8"] * 1e3, stock / seconds["FP8"]]


def decoding() -> list[Any]:
    call, wide, config = hugging_face.load(SMOLLM, transformers.AutoModelForCausalLM)
    step, inputs = hugging_face.decoder(call, config, 512), hugging_face.FIRST_TOKEN
    params, cache = hugging_face.in_fp8(step, wide)
    report = fp8.explain(step)(params, *inputs, cache)
    zeros = [tuple(jnp.zeros(x.shape) for x in pair) for pair in cache]
    cases = {}
    for name, function, weights, empty in (
        ("FP8", fp8.rewrite(step), params, cache),
        ("f32", step, wide, zeros),
    ):
        tokens = hugging_face.generate(jax.jit(function, donate_argnums=3), weights, empty, [1])
        cases[name] = itertools.islice(tokens, 512).__next__
    return row("SmolLM2-135M, a token", cases, report)


def embedding() -> list[Any]:
    call, wide, _ = hugging_face.load(MINILM, transformers.AutoModel)
    tokens = np.random.default_rng(0).integers(1000, 20000, (16, 64), np.int32)
    embed, inputs = hugging_face.embedder(call), (tokens, np.ones_like(tokens))
    params = fp8.quantize_params(embed, wide, *inputs, recipe="e3m4")
    ours, stock = jax.jit(fp8.rewrite(embed)), jax.jit(embed)
    similarity = (ours(params, *inputs) * stock(wide, *inputs)).sum(-1).min()
    cases = {"FP8": lambda: ours(params, *inputs), "f32": lambda: stock(wide, *inputs)}
    name = f"MiniLM, 16 by 64 tokens; cosine to f32 at least {similarity:.4f}"
    return row(name, cases, fp8.explain(embed)(params, *inputs))


def main() -> None:
    headings = "model", "in FP8", "on the kernels", "stock f32, ms", "ours, ms", "speed"
    report("hugging_face", "Through torchax", headings, [decoding(), embedding()])


if __name__ == "__main__":
    main()
