"""A language model, which learns only its answers: an assistant's turns, or the completions."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from torch import Tensor, nn

from graphmill.bulk.items import as_chat, as_text
from graphmill.files.tables import Table, Values
from graphmill.hf.repositories import Repository
from graphmill.hf.tokenizers import load_pretrained
from graphmill.transport.values import Arrays
from graphmill.tuning.settings import Settings
from graphmill.tuning.tasks import Example, Reader, Task, padded
from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.items.chats import Chat

COLUMNS = ("messages", "prompt", "completion")

_USUAL_LENGTH = 2048
_TEMPLATES_DATE = datetime(2025, 1, 1)
"""Some templates write today's date, and the same command must give the same tokens tomorrow."""


class _NextTokens(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, answers: Tensor) -> dict[str, Tensor]:
        """`answers` are places in the flattened batch. Padding comes last, so no token sees it."""
        ids, places = tokens.long(), answers.long()

        def only_before_answers(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0].flatten(0, 1)[places - 1][None]

        # Logits take more time and memory than any layer, and the prompts' would go unread.
        with self.model.get_output_embeddings().register_forward_pre_hook(only_before_answers):
            logits = self.model(input_ids=ids, use_cache=False).logits[0]
        if self.training:
            return {"loss": nn.functional.cross_entropy(logits, ids.flatten()[places])}
        # One for each row, so that the held-out loss does not depend on how rows are batched.
        losses = nn.functional.cross_entropy(logits, ids.flatten()[places], reduction="none")
        rows, zeros = places // ids.shape[1], losses.new_zeros(ids.shape[0])
        counts = zeros.index_add(0, rows, losses.new_ones(losses.shape))
        return {"loss": zeros.index_add(0, rows, losses) / counts}


def fits(table: Table) -> bool:
    return bool(table.find("messages") or (table.find("prompt") and table.find("completion")))


class LanguageModel(Task):
    """Under an example's tokens is a 1 for each that is part of an answer."""

    noun, loader, peft_task = "a language model", "AutoModelForCausalLM", "CAUSAL_LM"
    goals = {"lowest": "loss"}
    batch_size, lr, lora_lr = 8, 5e-5, 3e-4

    def __init__(self, repository: Repository, config: Any, settings: Settings) -> None:
        super().__init__(repository, config, settings)
        architecture = (config.architectures or ["an unnamed architecture"])[0]
        is_causal = architecture.endswith(("ForCausalLM", "LMHeadModel"))
        if not is_causal or (
            architecture.startswith(("Bert", "Roberta")) and not config.is_decoder
        ):
            raise InvalidGraph(
                f"chats and completions train a decoder; hf:{repository.name} is {architecture}"
            )
        self._tokenizer = load_pretrained(repository, {})
        context = getattr(config, "max_position_embeddings", None) or _USUAL_LENGTH
        if (settings.max_length or 0) > context:
            raise InvalidInput(f"--max-length is at most the model's {context:,} tokens")
        self._most = settings.max_length or min(context, _USUAL_LENGTH)

    def reader(self, table: Table) -> Reader:
        if chats := table.find("messages"):
            if not self._tokenizer.chat_template:
                raise InvalidGraph(
                    f"hf:{self.repository.name} has no chat template, so it takes no messages. "
                    "Give the columns `prompt` and `completion`, or choose a chat model"
                )
            return lambda values: self._of_chat(as_chat(values.get(chats), chats))
        if self._tokenizer.eos_token_id is None:
            raise InvalidGraph(f"hf:{self.repository.name} has no token to end a completion with")
        columns = table.column("prompt"), table.column("completion")

        def read(values: Values) -> list[Example]:
            return [self._of_completion(*(as_text(values.get(name), name) for name in columns))]

        return read

    def _of_completion(self, prompt: str, completion: str) -> Example:
        """The prompt has the very tokens that it will have when it is continued."""
        if not (prompt and completion):
            raise InvalidInput(f"it has no {'completion' if prompt else 'prompt'}")
        asked, whole = (self._tokenizer(text).input_ids for text in (prompt, prompt + completion))
        if whole[: len(asked)] != asked:
            whole = asked + self._tokenizer(completion, add_special_tokens=False).input_ids
        tokens = [*whole, self._tokenizer.eos_token_id]
        return self._example(tokens, [at >= len(asked) for at in range(len(tokens))])

    def _of_chat(self, given: Any) -> list[Example]:
        """One, unless the template rewrites a turn once another follows it."""
        try:
            messages = msgspec.convert(given, Chat).plain()
        except msgspec.ValidationError as error:
            raise InvalidInput(f"its messages each need a role and a content: {error}") from None
        answers: dict[str, list[range]] = {}
        for turn in reversed(range(1, len(messages))):
            if messages[turn]["role"] == "assistant":
                before = self._rendered(messages[:turn], add_generation_prompt=True)
                text = self._rendered(messages[: turn + 1], add_generation_prompt=False)
                if not text.startswith(before):
                    raise InvalidInput(
                        "the chat template does not write its answer after its prompt"
                    )
                whole = next((longer for longer in answers if longer.startswith(text)), text)
                answers.setdefault(whole, []).append(range(len(before), len(text)))
        if not answers:
            raise InvalidInput("it has no assistant's answer to learn")
        return [self._of_spans(text, spans) for text, spans in answers.items()]

    def _of_spans(self, text: str, spans: list[range]) -> Example:
        [encoding] = self._tokenizer(text, add_special_tokens=False, verbose=False).encodings
        ends = [max(start, end - 1) for start, end in encoding.offsets]
        return self._example(encoding.ids, [any(end in span for span in spans) for end in ends])

    def _rendered(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                strftime_now=_TEMPLATES_DATE.strftime,
            )
        except Exception as error:  # A template may refuse a chat in any way that it likes.
            raise InvalidInput(f"the chat template refuses it: {error!s:.200}") from None
        return str(text)

    def _example(self, tokens: list[int], is_answer: list[bool]) -> Example:
        if len(tokens) > self._most:  # Cut short, it would teach the model never to end.
            raise InvalidInput(f"it has {len(tokens):,} tokens, and --max-length is {self._most:,}")
        if not any(is_answer[1:]):
            raise InvalidInput("its answer has no tokens")
        return Example(np.array([tokens, [False, *is_answer[1:]]], np.int32))

    def collate(self, examples: Sequence[Example]) -> Arrays:
        tokens, marks = (padded([example.data[row] for example in examples], 0) for row in (0, 1))
        return {"tokens": tokens, "answers": np.flatnonzero(marks).astype(np.int32)}

    def module(self, model: Any) -> nn.Module:
        return _NextTokens(model)

    def save_preparation(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)
