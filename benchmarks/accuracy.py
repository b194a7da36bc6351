"""What rounding costs GPT-2, SmolLM2 and Pythia, with and without calibration."""

import functools
import resource
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp

import jax_fp8 as fp8
from benchmarks import pythia
from benchmarks.timing import interleaved, print_table
from examples import gpt2, gpt2_model, llama_model
from examples.model_files import load_config, load_tokenizer
from examples.quantizing import calibration_batches

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
# Neither is part of the text that calibrates.
TEXTS = {"a story": gpt2.PAGE, "Python's manual": topics["execmodel"]}
SCORED_TOKENS = 400


@dataclass(frozen=True)
class Model:
    name: str
    forward: Callable[..., Any]
    params: Any
    head: str
    encode: Callable[[str], Sequence[int]]
    # The arguments that follow the parameters, for some tokens and a cache of some length.
    inputs: Callable[[Sequence[int], int], tuple[Any, ...]]

    def by_default(self) -> Any:
        return fp8.quantize_params(self.forward, self.params, *self.inputs([0], 8))

    def quantized(self, calibrate: bool) -> Any:
        """All of it, the head too."""
        batches = (self.inputs(x, len(x)) for x in calibration_batches(self.encode))
        options: Any = {"where": lambda c: True, "calibration": batches if calibrate else None}
        return fp8.quantize_params(self.forward, self.params, *self.inputs([0], 8), **options)

    def with_wide_head(self, params8: Any) -> Any:
        return params8 | {self.head: self.params[self.head]}

    def kl(self, params8: Any, text: str) -> float:
        tokens = self.encode(" ".join(text.split()))[:SCORED_TOKENS]
        run, args = jax.jit(fp8.rewrite(self.forward)), self.inputs(tokens, len(tokens))
        exact, actual = (jax.nn.log_softmax(run(p, *args)[0]) for p in (self.params, params8))
        return float((jnp.exp(exact) * (exact - actual)).sum(-1).mean())

    def decoding(self, params: Any, in_fp8: bool) -> Callable[[], object]:
        def step(*args: Any) -> Any:
            logits, cache = self.forward(*args)
            return logits.argmax(), cache

        args = list(self.inputs([0], 32))
        at = next(i for i, x in enumerate(args) if isinstance(x, list))
        if in_fp8:
            args[at] = fp8.quantize_cache(args[at])
        compiled = jax.jit(fp8.rewrite(step), donate_argnums=1 + at)

        def run() -> object:
            token, args[at] = compiled(params, *args)
            return token

        return run


def load_gpt2(stacked: bool = False) -> Model:
    weights = gpt2.load_weights(gpt2.MODEL)

    def inputs(tokens: Sequence[int], length: int) -> tuple[Any, ...]:
        cache = gpt2_model.empty_cache(weights.config, length, stacked)
        return jnp.array(tokens), cache, jnp.int32(0)

    params = gpt2_model.make_params(weights.tensors, weights.config, jnp.float32, stacked)
    return Model("GPT-2", gpt2_model.forward, params, "wte", weights.encode, inputs)


def load_smollm() -> Model:
    config, tokenizer = llama_model.Config.from_json(load_config(SMOLLM)), load_tokenizer(SMOLLM)
    return Model(
        "SmolLM2-135M",
        functools.partial(llama_model.forward, config),
        {name: x.astype(jnp.float32) for name, x in fp8.load(SMOLLM).items()},
        "model.embed_tokens.weight",
        lambda text: list(tokenizer.encode(text).ids),
        lambda tokens, length: (
            jnp.array(tokens),
            jnp.int32(0),
            llama_model.empty_cache(config, length, jnp.float32),
        ),
    )


def load_pythia() -> Model:
    config, tokenizer = load_config(PYTHIA), load_tokenizer(PYTHIA)

    def inputs(tokens: Sequence[int], length: int) -> tuple[Any, ...]:
        return jnp.array(tokens), pythia.empty_cache(config, length), jnp.int32(0)

    return Model(
        "Pythia-70m",
        functools.partial(pythia.forward, config),
        {name: x.astype(jnp.float32) for name, x in fp8.load(PYTHIA).items()},
        "embed_out.weight",
        lambda text: list(tokenizer.encode(text).ids),
        inputs,
    )


def report_accuracy(model: Model) -> None:
    start = time.perf_counter()
    calibrated = model.quantized(calibrate=True)
    seconds = time.perf_counter() - start
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    cases = {
        ("the default", "nearest"): model.by_default(),
        ("the default", "calibrated"): model.with_wide_head(calibrated),
        ("the head too", "nearest"): model.quantized(calibrate=False),
        ("the head too", "calibrated"): calibrated,
    }
    rows = [[*case, *(model.kl(x, text) for text in TEXTS.values())] for case, x in cases.items()]
    cost = f"calibrated in {seconds:.0f} s, and this process has held {gigabytes:.1f} GB at most"
    print_table(f"{model.name}, KL from f32; {cost}", ["weights", "rounding", *TEXTS], rows)


def report_speed(models: dict[str, Model]) -> None:
    """Calibration changes no format, and so no time."""
    cases = {}
    for layers, model in models.items():
        whole = model.quantized(calibrate=False)
        cases[layers, "stock f32"] = model.decoding(model.params, in_fp8=False)
        cases[layers, "layers"] = model.decoding(model.by_default(), in_fp8=True)
        cases[layers, "all"] = model.decoding(whole, in_fp8=True)
    seconds = interleaved(cases, rounds=25)
    stock = min(seconds[layers, "stock f32"] for layers in models)
    rows = [[*case, 1 / time, stock / time] for case, time in seconds.items()]
    print_table("Decoding with GPT-2", ["layers", "in FP8", "tokens/s", "speed"], rows)


def main() -> None:
    for load in load_gpt2, load_smollm, load_pythia:
        report_accuracy(load())
    report_speed({"in a Python loop": load_gpt2(), "under scan": load_gpt2(stacked=True)})


if __name__ == "__main__":
    main()
