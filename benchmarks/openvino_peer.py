"""The same Llama-style model in OpenVINO, with int8 weights. It needs the `engines` extra."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import safetensors.numpy
from openvino import opset13

_EXPORTER = Path(__file__).with_name("openvino_export.py")


def write_model(path: Path, settings: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    """The exporter pins other libraries, so OPENVINO_PYTHON names an environment of its own."""
    with tempfile.TemporaryDirectory() as folder:
        config = {**settings, "architectures": ["LlamaForCausalLM"], "torch_dtype": "float32"}
        Path(folder, "config.json").write_text(json.dumps(config))
        safetensors.numpy.save_file(dict(tensors), Path(folder, "model.safetensors"))
        subprocess.run([os.environ["OPENVINO_PYTHON"], "-I", _EXPORTER, folder, path], check=True)


def _score_only_the_last(model: openvino.Model) -> None:
    """As OpenVINO's own generation pipeline does."""
    head = model.output(0).node
    while head.get_type_name() != "MatMul":
        head = head.input_value(0).node
    last = opset13.slice(head.input_value(0), [-1], [-2], [-1], [1])
    head.input(0).replace_source_output(last.output(0))
    model.validate_nodes_and_infer_types()


class Peer:
    """With OpenVINO's defaults, which may round the activations to bf16 or int8."""

    def __init__(self, path: Path, threads: int) -> None:
        core = openvino.Core()
        model = core.read_model(path / "openvino_model.xml")
        _score_only_the_last(model)
        self.model = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": threads})

    def session(self, slots: int, sequences: int = 1) -> Callable[[np.ndarray, int], np.ndarray]:
        """It can start again or go on, but not go back."""
        request = self.model.create_infer_request()

        def run(tokens: np.ndarray, start: int) -> np.ndarray:
            if start == 0:
                request.reset_state()
            end = start + len(tokens)
            inputs = {
                "input_ids": np.tile(tokens, (sequences, 1)).astype(np.int64),
                "position_ids": np.tile(np.arange(start, end), (sequences, 1)),
                "attention_mask": np.ones((sequences, end), np.int64),
                "beam_idx": np.arange(sequences, dtype=np.int32),
            }
            return request.infer(inputs, share_outputs=True)[0][0, -1].copy()

        return run
