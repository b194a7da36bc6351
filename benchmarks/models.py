"""Whole Llama-style models beside llama.cpp's Q8_0, OpenVINO's int8 and stock JAX.

`make bench-engines` installs those, and runs this.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import psutil
import scipy.special

from benchmarks import llama_cpp_peer, llamas, openvino_peer
from benchmarks.llamas import InJax, Llama, Session
from benchmarks.results import report
from benchmarks.timing import interleaved

OURS = "jax_fp8, bf16", "jax_fp8, f32"
STACKED = "jax_fp8, bf16, stacked"
LLAMA_CPP, OPENVINO, STOCK = "llama.cpp Q8_0", "OpenVINO int8", "stock JAX f32"
RIVALS = LLAMA_CPP, OPENVINO, STOCK
SEQUENCES, SCORED_TOKENS = 16, 128

# By name and setting. An engine with several settings counts by its fastest.
Engines = Mapping[tuple[str, str], Any]
Case = Callable[[], np.ndarray]


def engines_for(llama: Llama, folder: Path) -> Engines:
    threads = psutil.cpu_count(logical=False) or 1
    folder.mkdir(parents=True, exist_ok=True)
    gguf, openvino = folder / "model.gguf", folder / "openvino"
    for peer, path in (llama_cpp_peer, gguf), (openvino_peer, openvino):
        if not path.exists():
            peer.write_model(path, llama.settings, llama.tensors)
    return {
        (OURS[0], ""): InJax(llama, jnp.bfloat16, quantized=True),
        (OURS[1], ""): InJax(llama, jnp.float32, quantized=True),
        (STACKED, ""): InJax(llama, jnp.bfloat16, quantized=True, stacked=True),
        (LLAMA_CPP, "plain"): llama_cpp_peer.Peer(gguf, threads, flash_attention=False),
        (LLAMA_CPP, "flash"): llama_cpp_peer.Peer(gguf, threads, flash_attention=True),
        (OPENVINO, ""): openvino_peer.Peer(openvino, threads),
        (STOCK, "[N, K]"): InJax(llama, jnp.float32),
        (STOCK, "[K, N]"): InJax(llama, jnp.float32, k_first=True),
    }


def filled(session: Session, tokens: np.ndarray) -> Session:
    for start in range(0, len(tokens), 256):
        session(tokens[start : start + 256], start)
    return session


def advancing(session: Session, tokens: np.ndarray, held: int) -> Case:
    places = itertools.count(held)
    return lambda: session(tokens[(at := next(places)) :][:1], at)


def decoding(engines: Engines, tokens: np.ndarray, held: int) -> dict[Any, Case]:
    """The same token at the same place, over and over. OpenVINO can only go on to the next."""

    def case(name: str, engine: Any) -> Case:
        session = filled(engine.session(held + min(held, 256)), tokens[:held])
        if name == OPENVINO:
            return advancing(session, tokens, held)
        return functools.partial(session, tokens[held:][:1], held)

    return {key: case(key[0], engine) for key, engine in engines.items() if key[1] != "[N, K]"}


def decoding_together(engines: Engines, tokens: np.ndarray) -> dict[Any, Case]:
    """From 256 tokens on."""

    def case(engine: Any) -> Case:
        return advancing(filled(engine.session(512, SEQUENCES), tokens[:256]), tokens, 256)

    return {
        key: case(engine) for key, engine in engines.items() if key[0] in (*OURS, STACKED, OPENVINO)
    }


def prefill(engines: Engines, tokens: np.ndarray) -> dict[Any, Case]:
    return {
        key: functools.partial(engine.session(len(tokens)), tokens, 0)
        for key, engine in engines.items()
        if key[1] != "[K, N]"
    }


def row(name: str, count: int, cases: Mapping[Any, Case], **options: Any) -> list[Any]:
    logits = {key: np.float32(case()) for key, case in cases.items()}
    for key, actual in logits.items():
        # Rounding moves the logits of random layers by a tenth. A wrong step is off by about one.
        if not np.corrcoef(actual, logits[OURS[1], ""])[0, 1] > 0.9:
            raise AssertionError(f"{key} disagrees in {name}")
    rates: dict[str, float] = {}
    for (engine, _), seconds in interleaved(cases, **options).items():
        rates[engine] = max(count / seconds, rates.get(engine, 0))
    ours = max(rates[each] for each in OURS)
    speed = ours / max(rates.get(each, 0) for each in RIVALS)
    return [name, *(rates.get(each, "") for each in (*OURS, STACKED, *RIVALS)), speed]


def divergences(engines: Engines, tokens: np.ndarray) -> list[Any]:
    """The mean KL from stock f32, as each engine decodes the text with its own cache."""

    def log_probabilities(key: tuple[str, str]) -> np.ndarray:
        session = engines[key].session(SCORED_TOKENS)
        logits = [np.float64(session(tokens[at:][:1], at)) for at in range(SCORED_TOKENS)]
        return scipy.special.log_softmax(np.array(logits), -1)

    exact = log_probabilities((STOCK, "[K, N]"))
    keys = (OURS[0], ""), (OURS[1], ""), (STACKED, ""), (LLAMA_CPP, "flash"), (OPENVINO, "")
    found = [(np.exp(exact) * (exact - log_probabilities(key))).sum(-1).mean() for key in keys]
    return ["KL from stock f32", *map(float, found), 0, ""]


def measure(name: str, llama: Llama, folder: Path) -> None:
    engines, tokens = engines_for(llama, folder / llama.name), llama.tokens
    steps = {"rounds": 21, "sample_seconds": 0.1}
    rows = [
        *(
            row(f"Decoding at {n} tokens", 1, decoding(engines, tokens, n), **steps)
            for n in (16, 2048)
        ),
        row(
            f"Decoding {SEQUENCES} sequences",
            SEQUENCES,
            decoding_together(engines, tokens),
            rounds=21,
        ),
        row("Prefill of 256", 256, prefill(engines, tokens[:256]), rounds=11, patience=4),
        row("Prefill of 2048", 2048, prefill(engines, tokens[:2048]), rounds=3, patience=10),
        divergences(engines, tokens),
    ]
    headings = "Case", *OURS, STACKED, *RIVALS, "Our speed, unstacked"
    report(f"models.{name}", f"{llama.name}, in tokens a second", headings, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=("small", "large"), help="only this model")
    parser.add_argument(
        "--folder", type=Path, default=Path("build/engines"), help="for their files"
    )
    args = parser.parse_args()
    for load in llamas.small, llamas.large:
        if args.size in (None, load.__name__):
            measure(load.__name__, load(), args.folder)


if __name__ == "__main__":
    main()
