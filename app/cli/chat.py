"""Turns a prompt into tokens and tokens into text, by the files that come with a model on Hugging Face's hub."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from workers.errors import InvalidRequest


class Chat:
    """`path` is a tokenizer.json, or a folder with that. Only a folder can have a chat template and end tokens."""

    def __init__(self, path: Path) -> None:
        self._folder = path if path.is_dir() else None
        file = path / "tokenizer.json" if self._folder else path
        try:
            self._tokenizer = Tokenizer.from_file(file).compile()
        except (OSError, ValueError) as error:
            raise InvalidRequest(f"The tokenizer {str(file)!r} cannot be read: {error}.") from None
        self._config = self._settings("tokenizer_config.json")

    def encode(self, prompt: str, system: str | None, *, is_raw: bool) -> list[int]:
        """A template writes the special tokens itself, so the tokenizer adds none then."""
        template = None if is_raw else self._template()
        if template is None and system is not None:
            raise InvalidRequest("--system needs a chat template, and none is in use.")
        messages = [{"role": "system", "content": system}] * (system is not None) + [
            {"role": "user", "content": prompt}
        ]
        text = prompt if template is None else self._rendered(template, messages)
        encoded = self._tokenizer.encode(text, add_special_tokens=template is None, padding=None, truncation=None)
        return list(encoded.ids)

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yields text as soon as it is whole, since one character may take several tokens."""
        stream = self._tokenizer.decode_stream(skip_special_tokens=True)
        return (stream.step(token) or "" for token in tokens)

    def end_tokens(self) -> set[int]:
        named = self._special_tokens().get("eos_token")
        configs = self._settings("generation_config.json"), self._settings("genai_config.json").get("model", {})
        given = [*(config.get("eos_token_id") for config in configs), named and self._tokenizer.token_to_id(named)]
        return {
            token for each in given for token in (each if isinstance(each, list) else [each]) if isinstance(token, int)
        }

    def _text(self, name: str) -> str | None:
        if not (self._folder and (path := self._folder / name).exists()):
            return None
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InvalidRequest(f"{str(path)!r} cannot be read: {error}.") from None

    def _settings(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._text(name) or "{}"))
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"The tokenizer's {name} is not a JSON object: {error}.") from None

    def _special_tokens(self) -> dict[str, str]:
        given = {name: value for name, value in self._config.items() if name.endswith("_token")}
        texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in given.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    def _template(self) -> str | None:
        given = self._text("chat_template.jinja") or self._config.get("chat_template")
        return {each["name"]: each["template"] for each in given}.get("default") if isinstance(given, list) else given

    def _rendered(self, template: str, messages: list[dict[str, Any]]) -> str:
        """The settings and the two functions are those that templates are written for. A template is not trusted."""

        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals.update(raise_exception=refuse, strftime_now=datetime.now().astimezone().strftime)
        try:
            return jinja.from_string(template).render(
                messages=messages, add_generation_prompt=True, **self._special_tokens()
            )
        except TemplateError as error:
            raise InvalidRequest(f"The chat template fails: {error}. With --raw, none is used.") from None
