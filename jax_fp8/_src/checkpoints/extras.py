"""The libraries of the `checkpoints` extra, imported on first use."""

import importlib
from types import ModuleType


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"checkpoints need {error.name}: install the `checkpoints` extra", name=error.name
        ) from error


def require_flax() -> ModuleType:
    try:
        return importlib.import_module("flax.core")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "the saved tree has a FrozenDict: install flax, or pass like=dict", name=error.name
        ) from error
