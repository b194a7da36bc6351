"""Writes a conversation as the text that a model was trained on, as transformers would."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from examples.model_files import optional_file, optional_settings

Message = Mapping[str, str]


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the model's chat template says: {message}")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks an answer for training, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Scope:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


class ChatTemplate:
    def __init__(self, model: str) -> None:
        settings = optional_settings(model, "tokenizer_config.json")
        # Older tokenizers keep their special tokens in a file of their own.
        if "added_tokens_decoder" not in settings:
            settings |= optional_settings(model, "special_tokens_map.json")
        # A special token is its text, or a record of that and its options.
        self.special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        # The template comes with the model, so it must not run code of its own.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
        )
        # Jinja's own escapes for HTML, and sorts keys.
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        helpers = {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        source = _source(model, settings)
        self._template = environment.from_string(source, self.special_tokens | helpers)

    def render(self, messages: Sequence[Message]) -> str:
        """Up to where the model's answer begins."""
        return self._template.render(
            messages=messages, tools=None, documents=None, add_generation_prompt=True
        )


def _source(model: str, settings: Mapping[str, Any]) -> str:
    if own_file := optional_file(model, "chat_template.jinja"):
        return own_file.read_text("utf-8-sig")
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}.get("default")
    if not source:
        raise ValueError(f"{model} has no chat template; use an instruction-tuned model")
    return source
