"""The line of the user's program that an equation comes from."""

import re
from collections.abc import Iterable
from typing import Any

from jax.extend import source_info_util

# Their layers are all a few lines, which say nothing of a model. Flax has JAX pass its own by.
_FRAMEWORK = re.compile(r"(site|dist)-packages[/\\](torch|torchax|keras|keras_hub|equinox)[/\\]")
_MOST_FRAMES = 200


def users_line(source_infos: Iterable[Any]) -> str:
    """They are an equation's, and those of the calls around it, innermost first."""
    for info in source_infos:
        line = source_info_util.summarize(info)
        if _FRAMEWORK.search(line):
            frames = reversed(source_info_util.summarize(info, _MOST_FRAMES).splitlines())
            line = next((each for each in frames if not _FRAMEWORK.search(each)), "")
        if line:
            return line
    return ""


def is_in_a_framework(source_infos: Iterable[Any]) -> bool:
    lines = filter(None, map(source_info_util.summarize, source_infos))
    return bool(_FRAMEWORK.search(next(lines, "")))
