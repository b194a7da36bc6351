"""What a checkpoint's headers and records say of its weights. Nothing unknown is passed over."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from jax_fp8._src.checkpoints import comfyui, four_bit, quanto, torchao
from jax_fp8._src.checkpoints.config import METHODS, Config, Json, wide_dtype
from jax_fp8._src.checkpoints.container import Header, Tensor
from jax_fp8._src.checkpoints.json_files import MALFORMED, parse_settings
from jax_fp8._src.checkpoints.layouts import Layout
from jax_fp8._src.checkpoints.refusals import unknown_metadata
from jax_fp8._src.core import formats

CONFIG_KEY = "quantization_config"
_ABOUT_LAYOUT = re.compile(
    r"swizzl|convrot|hadamard|(block|group)_?size|fp8_block|(scale|weight)_(layout|order)", re.I
)
_ABOUT_QUANTIZATION = re.compile(r"quant|scale_f", re.I)
# A model's card, the settings that Kohya's trainers ran with, and who made the file with what.
_DESCRIPTIVE = re.compile(r"^(modelspec\.|ss_)|[._](by|at|date|tool|url|source|author)$", re.I)
# A label such as "fp8_e4m3fn_scaled" says no more than the tensors do.
_PLAIN_LABEL = re.compile(r"(torch|fp8|f8|float8|e4m3|e5m2|fn|uz|scaled|mixed|true|[\W_])*", re.I)


def holds_codes(tensor: Tensor) -> bool:
    """Whether a quantization could have made this tensor."""
    if tensor.dtype.kind in "iu" and tensor.dtype.itemsize < 8:
        return tensor.shape != () and comfyui.weight_name(tensor.name) is None
    return formats.is_fp8(tensor.dtype)


class Metadata:
    """Of one checkpoint. What is not understood is raised only for the arrays that it concerns."""

    def __init__(self, headers: Sequence[Header], config: Config, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self._torchao = {
            n: text for h in headers for n, text in torchao.records(h.metadata).items()
        }
        stored = {name: tensor for header in headers for name, tensor in header.tensors.items()}
        # Under the names that the model gives them.
        self.tensors: dict[str, Tensor] = {}
        for name, tensor in stored.items():
            usual = (
                torchao.usual_name(name, self._torchao)
                or quanto.usual_name(name)
                or four_bit.usual_name(tensor)
            )
            is_free = usual not in stored and usual not in self.tensors
            self.tensors[usual if usual and is_free else name] = tensor
        self.configs = {header.file: config for header in headers}
        self._comfy_tensors: dict[str, Tensor] = {}
        if comfyui.RECORD not in ignored:
            self._comfy_tensors = {w: t for n, t in stored.items() if (w := comfyui.weight_name(n))}
        self._comfy_headers: dict[str, Json] = {}
        # For each file: the first key that is not understood, and why.
        self._unknown: dict[Path, tuple[str, str]] = {}
        # For each file: a layer that its header describes, but that no tensor is named for.
        self._unmatched: dict[Path, str] = {}
        # The files that ComfyUI's tools wrote, whether or not their records are ignored.
        self._comfy_files = {t.file for name, t in stored.items() if comfyui.weight_name(name)}
        # ModelOpt's single files, whose NVFP4 scales it tiles on request, and leaves no record.
        self._modelopt_files: set[Path] = set()
        for header in headers:
            self._read_header(header)

    def _read_header(self, header: Header) -> None:
        metadata = {
            key: value
            for key, value in sorted(header.metadata.items())
            if key not in self._ignored and key not in self._torchao
        }
        algorithm = None
        # The config comes first, since it shows whose records the others are.
        for key in sorted(metadata, key=lambda key: key != CONFIG_KEY):
            try:
                if key == CONFIG_KEY:
                    algorithm = self._read_config(header.file, parse_settings(metadata[key]))
                elif key == comfyui.HEADER_KEY:
                    self._read_records(header.file, metadata[key], algorithm)
                elif _is_unknown(key, metadata[key]):
                    self._unknown.setdefault(header.file, (key, f"{metadata[key]:.80}"))
            except MALFORMED as error:
                self._unknown.setdefault(header.file, (key, repr(error)))
        if algorithm is not None:
            self._modelopt_files.add(header.file)
        elif comfyui.HEADER_KEY in header.metadata:
            self._comfy_files.add(header.file)

    def _read_config(self, file: Path, settings: Json) -> str | None:
        """ModelOpt and `save` put the config in the header too. Returns ModelOpt's algorithm."""
        config = self.configs[file].quantized(file, settings, self._ignored)
        if config.method is None and "quant_method" not in self._ignored:
            raise ValueError("it names no quant_method")
        if config.blocks != (None,) or config.rotated or self.configs[file].file is None:
            self.configs[file] = replace(config, dtype=wide_dtype([settings]) or config.dtype)
        elif config.method not in (None, *METHODS):
            raise ValueError(f"its quant_method is {config.method}")
        return settings.get("quant_algo", "").lower() or None

    def _read_records(self, file: Path, text: str, algorithm: str | None) -> None:
        for name, record in comfyui.header_records(text, self.tensors).items():
            # ModelOpt's records only repeat its config, and its MXFP8 scales are not tiled.
            if record == {"format": algorithm}:
                continue
            self._comfy_headers[name] = record
            if name not in self.tensors:
                self._unmatched.setdefault(file, name)

    def layout(self, name: str) -> Layout:
        """What is stated of the array with this name. Raises if some of it is not understood."""
        weight = self.tensors[name]
        may_be_tiled = weight.file in self._comfy_files or (
            weight.file in self._modelopt_files and not formats.is_fp8(weight.dtype)
        )
        return replace(self._recorded_layout(name), may_be_tiled=may_be_tiled)

    def _recorded_layout(self, name: str) -> Layout:
        weight = self.tensors[name]
        if weight.file in self._unknown and holds_codes(weight):
            key, detail = self._unknown[weight.file]
            cause = f"cannot load {weight}: the header's {key!r} is not understood ({detail})"
            raise unknown_metadata(cause, key)
        if name in self._torchao:
            return torchao.read_layout(weight, self._torchao[name], self._ignored)
        if quanto.is_data(weight.name):
            return quanto.layout(weight, self.tensors.get(f"{name}_scale"))
        if name in self._comfy_tensors or name in self._comfy_headers:
            records = self._comfy_tensors.get(name), self._comfy_headers.get(name, {})
            return comfyui.read_layout(weight, *records, self._ignored)
        if weight.file in self._unmatched and holds_codes(weight):
            cause = (
                f"the header has no record of {weight}, but has one of "
                f"{self._unmatched[weight.file]!r}, which is missing: the tensors may have been "
                "renamed"
            )
            raise unknown_metadata(cause, comfyui.HEADER_KEY)
        described = comfyui.weight_name(name)
        if described in self._comfy_tensors and described not in self.tensors:
            cause = f"{weight} describes {described!r}, which is missing"
            raise unknown_metadata(cause, comfyui.RECORD)
        return Layout()


def _is_unknown(key: str, value: str) -> bool:
    if _DESCRIPTIVE.search(key):
        return False
    if _ABOUT_LAYOUT.search(key):
        return True
    return bool(_ABOUT_QUANTIZATION.search(key)) and not _PLAIN_LABEL.fullmatch(value)
