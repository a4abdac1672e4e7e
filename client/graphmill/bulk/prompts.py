"""`--prompt`: a text with `{column}` wherever a row's cell goes. And its answer's columns."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from graphmill.bulk.feeds import Feed, RawItem
from graphmill.files.arrays import Arrays
from graphmill.files.tables import Table, Values, plain
from graphmill.hf import Codec
from graphmill_models.codecs.tasks.generation import PromptCodec
from graphmill_models.errors import InvalidInput

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
"""Not `str.format`, which would read `{a.b}` and `{0}` as more than names of columns."""


@dataclass(frozen=True)
class Prompt:
    template: str
    system: str | None = None

    @classmethod
    def of(cls, template: str | None, system: str | None) -> "Prompt | None":
        if template is None and system is not None:
            raise InvalidInput('--system needs --prompt too, as in --prompt "{text}"')
        return None if template is None else cls(template, system)

    def __post_init__(self) -> None:
        if any(match[0] in ("{", "}", "{}") for match in _BRACES.finditer(self.template)):
            raise InvalidInput(
                "--prompt takes a column's name in braces, as in {text}. Double any other brace"
            )
        if not self.names:
            raise InvalidInput(
                "--prompt names no column, so every row would ask the same. Put one in braces, "
                'as in "Summarise: {text}"'
            )

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, _BRACES.findall(self.template))))

    def filled(self, cells: dict[str, Any]) -> str:
        """In one pass, so that braces in a cell stay as they are."""

        def written(match: re.Match[str]) -> str:
            cell = match[0][0] if match[1] is None else cells[match[1]]
            if isinstance(cell, dict | list):
                return json.dumps(cell, ensure_ascii=False, default=str)
            return str(cell)

        return _BRACES.sub(written, self.template)


def prompt_feed(
    data: Table | Arrays,
    codec: Codec[Any] | None,
    prompt: Prompt,
    batch_size: int | None,
    params: dict[str, Any],
) -> Feed:
    if not isinstance(codec, PromptCodec):
        raise InvalidInput("--prompt is for an hf: model that generates text; this one does not")
    if prompt.system is not None and not codec.chats:
        raise InvalidInput("--system needs a chat template, which this model has not")
    table = data.table(list(data.arrays)) if isinstance(data, Arrays) else data
    try:
        columns = {name: table.column(name) for name in prompt.names}
    except InvalidInput as error:
        raise InvalidInput(f"--prompt: {error}. Double a brace to have it in the prompt") from None

    def encode(values: Values) -> tuple[RawItem, bool]:
        text = prompt.filled({name: plain(values[column]) for name, column in columns.items()})
        turns = [("system", prompt.system), ("user", text)]
        messages = [{"role": role, "content": said} for role, said in turns if said is not None]
        return RawItem({"messages": messages} if codec.chats else text), False

    used, options = list(dict.fromkeys(columns.values())), {"max_batch": batch_size}
    return Feed(
        table,
        used,
        table.columns,
        encode,
        lambda parts: parts[0],
        options=options if batch_size else {},
        params=params,
    )


def as_columns(answer: Values, taken: Collection[str]) -> Values:
    """Without the tokens' ids, and with their counts in columns of their own."""
    name = "generated_text" if "text" in taken else "text"
    rest = {k: cell for k, cell in answer.items() if k not in ("text", "tokens", "usage")}
    counts = {key: answer["usage"][key] for key in ("prompt_tokens", "completion_tokens")}
    return {name: answer["text"], **rest, **({} if "language" in answer else counts)}
