"""From messages to tokens and from tokens to text, with the libraries that the folder's files are written for."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from fusewright.api.generation.folder import Folder
from fusewright.errors import Error, InputError, ModelError, UnsupportedError

try:
    import jinja2
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from tokenizers import Tokenizer, decoders
except ImportError:
    raise UnsupportedError("chat needs the [text] extra; install it with: pip install tokenizers jinja2") from None

_TRAINING_MARK = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")  # Only transformers knows this tag.


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")


class Text:
    def __init__(self, folder: Folder) -> None:
        if (content := folder.text("tokenizer.json")) is None:
            raise ModelError(f"{folder} has no tokenizer.json, which chat needs")
        try:
            self._tokenizer = Tokenizer.from_str(content)
        except Exception as error:  # The library raises nothing more exact.
            raise ModelError(f"cannot read {folder}/tokenizer.json: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        settings = folder.settings("special_tokens_map.json") | folder.settings("tokenizer_config.json")
        self._names = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token")
        }
        self._template = _compiled(folder.text("chat_template.jinja") or settings.get("chat_template"), folder)
        end = self._tokenizer.token_to_id(str(self._names.get("eos_token")))
        self.stop_tokens: list[int] = [] if end is None else [end]

    def prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        listed = isinstance(messages, Sequence) and all(isinstance(x, Mapping) and "role" in x for x in messages)
        if not (listed and messages):
            raise InputError("messages must be a list such as [{'role': 'user', 'content': 'Hello'}]")
        try:
            text = self._template.render(self._names, messages=messages, add_generation_prompt=True)
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        except Error:
            raise
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(f"the chat template is not safe to run: {error}") from None
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"the chat template cannot take these messages: {error}") from None

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """A character that takes several tokens comes when it is whole."""
        decoder = decoders.DecodeStream(skip_special_tokens=True)
        return filter(None, (decoder.step(self._tokenizer, token) for token in tokens))


def _compiled(template: object, folder: Folder) -> jinja2.Template:
    if isinstance(template, list):
        template = next((x.get("template") for x in template if isinstance(x, dict) and x.get("name") == "default"), 0)
    if not isinstance(template, str):
        raise ModelError(f"{folder} has no chat template, in chat_template.jinja or tokenizer_config.json")
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda x, **options: json.dumps(x, **{"ensure_ascii": False, **options})
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    try:
        return jinja.from_string(_TRAINING_MARK.sub(r"\1\2with\3", template))
    except jinja2.TemplateError as error:
        raise ModelError(f"the chat template of {folder} is not valid: {error}") from None
