"""Writes a conversation as the text that a model was trained on."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import NoReturn

import jinja2.sandbox

from examples.model_files import model_file

Message = Mapping[str, str]


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the model's chat template says: {message}")


class ChatTemplate:
    def __init__(self, model: str) -> None:
        settings = json.loads(model_file(model, "tokenizer_config.json").read_bytes())
        # A special token is its text, or a record of that and its options.
        self.special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        source = settings.get("chat_template") or _from_own_file(model)
        if isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}["default"]
        # The template comes with the model, so it must not run code of its own.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        helpers = {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        self._template = environment.from_string(source, self.special_tokens | helpers)

    def render(self, messages: Sequence[Message]) -> str:
        """Up to where the model's answer begins."""
        return self._template.render(messages=messages, add_generation_prompt=True)


def _from_own_file(model: str) -> str:
    try:
        return model_file(model, "chat_template.jinja").read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"{model} has no chat template; use an instruction-tuned model") from error
