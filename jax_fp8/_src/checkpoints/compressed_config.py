"""compressed-tensors' `quantization_config`: which modules are quantized, and in what way.

A reader matches the config against its own modules, which it may have renamed. So the commonest
scheme goes to the class `Linear`, and the exceptions are described by their role. Only in a model
that is known to keep its names may an exception be any other module.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from jax_fp8._src.checkpoints import servers
from jax_fp8._src.checkpoints.architectures import KEEP_NAMES
from jax_fp8._src.checkpoints.config import Json
from jax_fp8._src.checkpoints.servers import BLOCK, HEAD, MX_GROUP, Layers, Scheme

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_MX = {"strategy": "group", "group_size": MX_GROUP, "scale_dtype": "torch.uint8"}
# The scales of the weights, and of the activations that go with them.
_SCALES: dict[Scheme, tuple[Json, Json]] = {
    Scheme.ROWS: ({"strategy": "channel"}, {"strategy": "token"}),
    Scheme.BLOCKS: (
        {"strategy": "block", "block_structure": [BLOCK, BLOCK]},
        {"strategy": "group", "group_size": BLOCK},
    ),
    Scheme.MX: (_MX, _MX),
}

# Each role has every name that the readers give it.
_EXPERTS = r".*\.experts\.\d+\..*"
_ROLES = (
    HEAD,
    _EXPERTS,
    r"(.*\.)?(gate|router|shared_expert_gate)(\.\w+)?",
    r"(.*\.)?(\w*classifier|score)",
    r"(.*\.)?pooler\.dense",
    r"(.*\.)?(embed_(tokens|positions|in)|\w*embeddings?|wte|wpe|shared|relative_attention_bias)",
)
# A tied head has no tensor, so the file does not show which of these it is.
_TIED_HEADS = (
    r"(.*\.)?(\w*predictions|lm_head)\.(decoder|out_proj)",
    r"(decoder|proj_out|output_projection|vocab_projector|generator_lm_head|pred_layer\.proj"
    r"|lm_loss|unembedding_projection)",
)


def quantization(layers: Layers, model_types: Sequence[str], activations: str) -> Json:
    schemes = {module: layer.scheme for module, layer in layers.items()}
    counts = Counter(
        scheme
        for module, scheme in schemes.items()
        if scheme is not Scheme.WIDE and not re.fullmatch(HEAD, module)
    )
    commonest = max(counts, key=counts.__getitem__, default=None)
    targets = {
        scheme: ["Linear"] if scheme is commonest else _targets(scheme, layers, model_types)
        for scheme in Scheme
        if scheme is Scheme.WIDE or scheme in schemes.values()
    }
    # To the servers, a head is not of the class Linear.
    if commonest is not None and _schemes_in(HEAD, schemes) == {commonest}:
        targets[commonest].insert(0, f"re:{HEAD}$")
    ignore = targets.pop(Scheme.WIDE)
    groups = [_group(scheme, names, activations) for scheme, names in targets.items()]
    kinds = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignore,
    }


def _group(scheme: Scheme, targets: list[str], activations: str) -> Json:
    of_weights, of_inputs = _SCALES[scheme]
    inputs = _FP8 | {"dynamic": True} | of_inputs
    return {
        "targets": targets,
        "weights": _FP8 | {"dynamic": False} | of_weights,
        "input_activations": inputs if activations == "dynamic" else None,
        "format": "mxfp8-quantized" if scheme is Scheme.MX else "float-quantized",
    }


def _schemes_in(role: str, schemes: Mapping[str, Scheme]) -> set[Scheme]:
    return {scheme for module, scheme in schemes.items() if re.fullmatch(role, module)}


def _targets(scheme: Scheme, layers: Layers, model_types: Sequence[str]) -> list[str]:
    """What matches the modules that have this scheme, and no others."""
    schemes = {module: layer.scheme for module, layer in layers.items()}
    roles = [role for role in _ROLES if _schemes_in(role, schemes) == {scheme}]
    if scheme is Scheme.WIDE:
        # The model may have these though no matrix is named for them, if they are tied or stacked.
        roles += [role for role in (HEAD, *_TIED_HEADS, _EXPERTS) if not _schemes_in(role, schemes)]
    rest = [
        module
        for module in schemes
        if schemes[module] is scheme and not any(re.fullmatch(role, module) for role in roles)
    ]
    if rest and (unknown := [each for each in model_types if each not in KEEP_NAMES]):
        raise _cannot_name(rest, layers, unknown[0])
    # SGLang tries the class before the parts of a joined matrix, so that needs a name too.
    schemes |= {
        fused: schemes[parts[0]]
        for fused, parts in servers.fusions(layers)
        if fused not in schemes and not servers.EXPERT.fullmatch(fused)
    }
    named = {*rest, *(m for m in schemes.keys() - layers.keys() if rest and schemes[m] is scheme)}
    others = [module for module in schemes if schemes[module] is not scheme]
    return [*(f"re:{role}$" for role in roles), *_names(named, others, schemes)]


def _cannot_name(modules: list[str], layers: Layers, model_type: str) -> ValueError:
    why = (
        f"the config must name it, and transformers may rename the modules of a {model_type} model"
    )
    if stuck := [module for module in modules if not layers[module].is_linear]:
        return servers.cannot_hold(
            f"{stuck[0]}.weight",
            f"it is not known to be a linear layer, so it must be wide. Then {why}. Save the model "
            "in the default format, or dequantized",
        )
    return servers.cannot_hold(
        f"{modules[0]}.weight",
        f"it is {layers[modules[0]].scheme.value}, unlike most layers, so {why}. Quantize it as "
        f"the others are ({len(modules)} in all)",
    )


def _names(modules: Collection[str], others: list[str], every: Collection[str]) -> list[str]:
    """Each module's whole name, and a pattern for the shortest ending that no other has.

    The servers rename a whole name along with its module. transformers does not, and it changes the
    outer parts of names, so it needs the pattern.
    """
    parents = {parent for module in every for parent in _parents(module)}
    taken = {ending for name in (*map(_generic, others), *parents) for ending in _endings(name)}
    names = set()
    for module in set(map(_generic, modules)):
        own = [ending for ending in _endings(module) if ending not in taken]
        # `language_model.model` becomes `model.language_model`.
        is_renamed = own and own[0].startswith("model.") and "language_model." in module
        prefix = r"(.*[._])?" if is_renamed else r"(.*\.)?" if own else ""
        ending = re.escape((own or [module])[0]).replace(r"\*", r"\w+")
        names.add(f"re:{prefix}{ending}$")
        # SGLang matches a name to the endings of others, and one with no dot stands for a class.
        if own and "." in module and "*" not in module:
            names.add(module)
    return sorted(names)


def _generic(module: str) -> str:
    """All of a layer's experts, whatever each reader calls their block and their matrices."""
    expert = servers.EXPERT.fullmatch(module)
    return f"{expert[1].rsplit('.', 2)[0]}.*.experts.*.*" if expert else module


def _parents(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]


def _endings(module: str) -> list[str]:
    """From the shortest, but none begins with a wildcard."""
    parts = module.split(".")
    return [".".join(parts[i:]) for i in reversed(range(len(parts))) if parts[i] != "*"]
