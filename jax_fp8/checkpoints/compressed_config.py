"""compressed-tensors' `quantization_config`: which modules are quantized, and in what way."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping

from jax_fp8.checkpoints.config import Json

# For the module of each matrix: its `weights` settings, or None if it is wide.
Schemes = Mapping[str, Json | None]

_HEAD = "lm_head"
_HEAD_NAMES = (_HEAD, "embed_out")
# vLLM joins these into one matrix.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_EXPERT = re.compile(r"(.*\.experts)\.\d+\..*")
_FP8_WEIGHTS = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}


def _is_head(module: str) -> bool:
    return module.rpartition(".")[2] in _HEAD_NAMES


def head_scheme(schemes: Schemes) -> Json | None:
    return next((scheme for module, scheme in schemes.items() if _is_head(module)), None)


def quantization(schemes: Schemes) -> Json:
    _check_experts(schemes)
    _warn_of_mixed_fusions(schemes)
    # A tied head is a linear layer with no tensor, under a name that only the model's code knows.
    has_every_linear = any(map(_is_head, schemes))
    # transformers gives this name to a head that was stored under another.
    schemes = {_HEAD: head_scheme(schemes), **schemes}
    alike = defaultdict(list)
    for module, scheme in schemes.items():
        if scheme is not None:
            alike[json.dumps(scheme)].append(module)
    quantized = [module for module, scheme in schemes.items() if scheme is not None]
    groups, is_uniform = [], has_every_linear and len(alike) == 1
    for text, modules in alike.items():
        scheme = json.loads(text)
        # vLLM's head is not of the class Linear.
        by_class = ["Linear", *filter(_is_head, modules)]
        group = {
            "targets": by_class if is_uniform else _targets(modules, quantized),
            "weights": _FP8_WEIGHTS | scheme,
            "input_activations": None,
            "format": "mxfp8-quantized" if "scale_dtype" in scheme else "float-quantized",
        }
        groups.append(group)
    kinds = {group["format"] for group in groups}
    wide = [module for module, scheme in schemes.items() if scheme is None]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": _targets(wide, list(schemes)),
    }


def _targets(modules: list[str], among: list[str]) -> list[str]:
    """Their names, and a pattern for the shortest ending of each that no other module has.

    transformers renames the outer modules of multimodal models, but not the names in this config.
    An ignored module is never a target, so a group's patterns need not avoid those.
    """
    others = set(among) - set(modules) | {parent for each in among for parent in _parents(each)}
    taken = {ending for other in others for ending in _endings(other)}
    patterns = set()
    for module in modules:
        if own := [ending for ending in _endings(module) if ending not in taken]:
            # `language_model.model` becomes `model.language_model`.
            is_renamed = own[0].startswith("model.") and "language_model." in module
            prefix = r"(.*[._])?" if is_renamed else r"(.*\.)?"
            patterns.add(f"re:{prefix}{re.escape(own[0])}$")
    return [*modules, *sorted(patterns)]


def _parents(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]


def _endings(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _check_experts(schemes: Schemes) -> None:
    first_of_layer: dict[str, str] = {}
    for module, scheme in schemes.items():
        if expert := _EXPERT.fullmatch(module):
            first = first_of_layer.setdefault(expert[1], module)
            if scheme != schemes[first]:
                raise ValueError(
                    f"compressed-tensors cannot hold '{module}.weight': its readers stack a "
                    f"layer's experts, and '{first}.weight' is not quantized alike"
                )


def _warn_of_mixed_fusions(schemes: Schemes) -> None:
    for module, scheme in schemes.items():
        parent, _, leaf = module.rpartition(".")
        for fused in (each for each in _FUSED if leaf == each[0]):
            if any(schemes.get(f"{parent}.{other}", scheme) != scheme for other in fused):
                warnings.warn(
                    f"{', '.join(fused)} of {parent!r} are not quantized alike. transformers can "
                    "serve that, but vLLM joins them into one matrix, and needs one format for it.",
                    stacklevel=6,
                )
                return
