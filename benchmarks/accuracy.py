"""What rounding costs GPT-2, SmolLM2 and Pythia, in each format and beside int8."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp

import jax_fp8 as fp8
from benchmarks import pythia
from benchmarks.llamas import SMOLLM
from benchmarks.results import report
from benchmarks.timing import interleaved
from examples import gpt2, gpt2_model, llama_model
from examples.model_files import load_config, load_tokenizer
from examples.quantizing import calibration_batches

PYTHIA = "EleutherAI/pythia-70m"
# Neither is part of the text that calibrates.
TEXTS = gpt2.PAGE, topics["execmodel"]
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

    def quantized(self, calibrate: bool = False, **options: Any) -> Any:
        batches = (self.inputs(x, len(x)) for x in calibration_batches(self.encode))
        options["calibration"] = batches if calibrate else None
        return fp8.quantize_params(self.forward, self.params, *self.inputs([0], 8), **options)

    def with_wide_head(self, params8: Any) -> Any:
        return params8 | {self.head: self.params[self.head]}

    def in_int8(self, like: Any, block: int | None) -> Any:
        """The weights that are FP8 in `like`, rounded to int8 and widened again."""

        def rounded(q: Any, w: jax.Array) -> jax.Array:
            return w if isinstance(q, jax.Array) else in_int8(w, q.block.index(None), block)

        return jax.tree.map(
            rounded, like, self.params, is_leaf=lambda x: isinstance(x, fp8.Fp8Array)
        )

    def cache8(self, by_step: bool = True, **options: Any) -> Any:
        """To make others like. Its offsets are from the token 0."""
        args = self.inputs([0], 8)
        step = (self.forward, self.params, *args) if by_step else (None,)
        return fp8.quantize_cache(args[cache_position(args)], *step, **options)

    def inputs_like(self, tokens: Sequence[int], length: int, cache8: Any) -> list[Any]:
        args = list(self.inputs(tokens, length))
        if cache8 is not None:
            args[cache_position(args)] = fp8.quantize_cache_like(args[cache_position(args)], cache8)
        return args

    @functools.cached_property
    def run(self) -> Callable[..., Any]:
        return jax.jit(fp8.rewrite(self.forward))

    def kl(self, params8: Any, cache8: Any, text: str) -> float:
        tokens = self.encode(" ".join(text.split()))[:SCORED_TOKENS]
        exact, actual = (
            jax.nn.log_softmax(self.run(p, *self.inputs_like(tokens, SCORED_TOKENS, c))[0])
            for p, c in ((self.params, None), (params8, cache8))
        )
        return float((jnp.exp(exact) * (exact - actual)).sum(-1).mean())

    def decoding(self, params: Any, cache8: Any = None) -> Callable[[], object]:
        def step(*args: Any) -> Any:
            logits, cache = self.forward(*args)
            return logits.argmax(), cache

        args = self.inputs_like([0], 32, cache8)
        at = cache_position(args)
        compiled = jax.jit(fp8.rewrite(step), donate_argnums=1 + at)

        def run() -> object:
            token, args[at] = compiled(params, *args)
            return token

        return run


def cache_position(args: Sequence[Any]) -> int:
    return next(i for i, x in enumerate(args) if isinstance(x, list))


@functools.partial(jax.jit, static_argnums=(1, 2))
def in_int8(w: jax.Array, inputs: int, block: int | None) -> jax.Array:
    """With a scale for each output, or for each block of its inputs as in llama.cpp's Q8_0."""
    rows = jnp.moveaxis(w, inputs, -1)
    blocks = rows.reshape(-1, block or rows.shape[-1])
    scale = jnp.maximum(jnp.abs(blocks).max(-1, keepdims=True) / 127, 1e-30)
    return jnp.moveaxis((jnp.round(blocks / scale) * scale).reshape(rows.shape), -1, inputs)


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


def cases(model: Model) -> Iterator[tuple[str, Any, Any]]:
    """Each one's name, parameters and cache. They are made in turn, since some are large."""
    whole, cache8 = model.quantized(recipe="e3m4"), model.cache8()
    yield '`"e3m4"`', whole, None
    yield '`"e3m4"`, calibrated', model.quantized(calibrate=True, recipe="e3m4"), None
    yield '`"e3m4"`, with the head wide', model.with_wide_head(whole), None
    yield "e3m4 in blocks of 32", model.quantized(recipe=fp8.Spec(jnp.float8_e3m4, (1, 32))), None
    yield "int8 by rows", model.in_int8(whole, None), None
    yield "int8 in blocks of 32, as in Q8_0", model.in_int8(whole, 32), None
    yield '`"rowwise"`, whose head is wide', model.quantized(), None
    yield '`"rowwise"`, with the head too', model.quantized(where=lambda _: True), None
    yield "The cache alone, in e3m4", model.params, cache8
    yield "The cache alone, in e4m3fn", model.params, model.cache8(dtype=jnp.float8_e4m3fn)
    yield "The cache alone, with no offsets", model.params, model.cache8(by_step=False)
    yield '`"e3m4"` and the cache', whole, cache8


def divergences(model: Model) -> dict[str, str]:
    return {
        name: ", ".join(f"{model.kl(params8, cache8, text):.4f}" for text in TEXTS)
        for name, params8, cache8 in cases(model)
    }


def report_speed(models: dict[str, Model]) -> None:
    """Calibration changes no format, and so no time."""
    cases = {}
    for layers, model in models.items():
        in_bf16 = jax.tree.map(lambda x: x.astype(jnp.bfloat16), model.params)
        cases[layers, "stock f32"] = model.decoding(model.params)
        cases[layers, "stock bf16"] = model.decoding(in_bf16)
        for recipe in "rowwise", "e3m4":
            cases[layers, recipe] = model.decoding(model.quantized(recipe=recipe), model.cache8())
    seconds = interleaved(cases, rounds=25)
    stock = min(time for (_, weights), time in seconds.items() if weights.startswith("stock"))
    rows = [[*case, 1 / time, stock / time] for case, time in seconds.items()]
    report(
        "gpt2",
        "Decoding with GPT-2; FP8 has f32 activations and an FP8 cache",
        ["Layers", "Weights", "Tokens a second", "Speed against the fastest stock form"],
        rows,
    )


def main() -> None:
    models = (load() for load in (load_gpt2, load_smollm, load_pythia))
    columns = {model.name: divergences(model) for model in models}
    rows = [(name, *(each[name] for each in columns.values())) for name in columns["GPT-2"]]
    report(
        "accuracy", "KL from f32, on a story and on Python's manual", ("Rounded", *columns), rows
    )
    report_speed({"in a Python loop": load_gpt2(), "under scan": load_gpt2(stacked=True)})


if __name__ == "__main__":
    main()
