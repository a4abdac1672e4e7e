"""OpenAI's requests for text, and the jobs that each stands for.

A field that is not declared here is refused by name, as any route's is.
"""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from graphmill_models.api.basics import Request
from graphmill_models.api.jobs import Item, Submit
from graphmill_models.errors import InvalidInput
from graphmill_models.items import forms
from graphmill_models.items.chats import Chat
from graphmill_models.options import Count, JobOptions, Seed
from graphmill_scheduler.http import items

MOST_CHOICES = 128

_Label = Annotated[str, Meta(max_length=1024)] | None


class StreamOptions(Request):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Generate(Request, kw_only=True):
    """What the two routes share. A setting that is left out is the model's own."""

    passed_on: ClassVar[tuple[str, ...]] = (
        *("max_tokens", "temperature", "top_p", "top_k", "stop"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    )
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"logit_bias": ({},)}
    """Fields that clients send out of habit, with the values at which they ask for nothing."""

    model: Annotated[str, Meta(max_length=256)]
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    seed: Seed | None = None
    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Any = None
    user: _Label = None
    """It changes no answer, and is not kept."""
    top_k: int | None = None
    """Graphmill's own, like the two fields below."""
    repetition_penalty: float | None = None
    options: JobOptions = JobOptions()

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def params(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.passed_on}

    def submit(self) -> Submit:
        """A job for each choice, with its item inline."""
        for name, harmless in self.unsupported.items():
            if (value := getattr(self, name)) is not None and value not in harmless:
                raise InvalidInput(f"{name} is not supported; got {value!r:.60}")
        params = {name: value for name, value in self.params().items() if value is not None}
        prompts, count = self.prompts(), self.n or 1
        if len(prompts) * count > MOST_CHOICES:
            raise InvalidInput(f"a request makes at most {MOST_CHOICES} choices, of all prompts")
        first = self.options.seed if self.seed is None else self.seed
        # Far apart, so that no choice of one seed is also a choice of the next.
        seeds = [None if first is None else first ^ (choice << 48) for choice in range(count)]
        packed = map(forms.pack_item, prompts)
        jobs = [Item({**inputs}, seed=seed) for inputs in packed for seed in seeds]
        return Submit(jobs, items.with_params(self.options, params or None))


class Complete(Generate, kw_only=True):
    unsupported = Generate.unsupported | {"echo": (False,), "best_of": (1,), "suffix": ("",)}

    prompt: str | Annotated[list[Any], Meta(min_length=1, max_length=MOST_CHOICES)]
    logprobs: int | None = None
    echo: Any = None
    best_of: Any = None
    suffix: Any = None

    def prompts(self) -> list[Any]:
        texts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if not all(isinstance(text, str) for text in texts):
            raise InvalidInput("prompt takes texts, and no token ids")
        return texts

    def params(self) -> dict[str, Any]:
        return super().params() | {"logprobs": self.logprobs}


class NamedSchema(Request):
    schema: dict[str, Any]
    name: _Label = None
    description: str | None = None
    """The model is shown neither this nor the schema. Say what is wanted in a message."""
    strict: bool | None = None
    """A schema is always enforced."""


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidInput(
                "response_format has a json_schema if, and only if, that is its type"
            )
        if self.json_schema:
            return self.json_schema.schema
        return {"type": "object"} if self.type == "json_object" else None


class Converse(Generate, kw_only=True):
    unsupported = Generate.unsupported | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "modalities": (["text"],),
        "store": (False,),
    }

    messages: list[dict[str, Any]]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    response_format: ResponseFormat | None = None
    tools: Any = None
    tool_choice: Any = None
    modalities: Any = None
    store: Any = None
    # These change no answer, and are not kept.
    parallel_tool_calls: bool | None = None
    metadata: dict[str, str] | None = None
    service_tier: _Label = None
    safety_identifier: _Label = None
    prompt_cache_key: _Label = None

    def prompts(self) -> list[Any]:
        # A reply that is sent back as it came has empty fields, such as `tool_calls`.
        messages = [{k: v for k, v in m.items() if v not in (None, [])} for m in self.messages]
        for message in messages:
            if message.get("role") == "developer":
                message["role"] = "system"
        try:
            return [{"messages": msgspec.convert({"messages": messages}, Chat).plain()}]
        except msgspec.ValidationError as error:
            raise InvalidInput(
                f"a message is a system's, a user's or an assistant's text: {error}"
            ) from None

    def params(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidInput("top_logprobs needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise InvalidInput("give max_tokens or max_completion_tokens; got both")
        return super().params() | {
            "max_tokens": self.max_tokens or self.max_completion_tokens,
            "logprobs": self.top_logprobs or 0 if self.logprobs else None,
            "json_schema": self.response_format and self.response_format.schema(),
        }
