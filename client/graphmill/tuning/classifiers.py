"""Text and image classification."""

import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.bulk.items import TEXT_COLUMNS, as_file, as_text, columns_for, first_of, holds_words
from graphmill.files.media import MediaFiles
from graphmill.files.tables import Table, Values
from graphmill.hf.adapters import classifier_options
from graphmill.hf.codecs import load_processor
from graphmill.hf.exports import longest_text
from graphmill.hf.processors import processor_name, settings_of
from graphmill.hf.repositories import Repository
from graphmill.hf.tokenizers import load_pretrained
from graphmill.transport.values import Arrays
from graphmill.tuning import labels
from graphmill.tuning.settings import Settings
from graphmill.tuning.tasks import Example, Reader, Task, padded
from graphmill_models.arrays import Array
from graphmill_models.codecs.images import levels_of, resized_pixels
from graphmill_models.codecs.pictures import open_picture
from graphmill_models.errors import InvalidGraph, InvalidInput

_PADDING = -1
_SPLITS = {"train", "test", "val", "valid", "validation", "dev", "eval"}


class _Classifier(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def scored(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        if self.training:
            return {"loss": nn.functional.cross_entropy(logits, labels)}
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        return {"accuracy": (logits.argmax(-1) == labels).float(), "loss": losses}


class _OfTexts(_Classifier):
    def forward(self, tokens: Tensor, labels: Tensor, types: Tensor | None = None) -> Any:
        mask = tokens != _PADDING
        ids = tokens.long().masked_fill(~mask, self.model.config.pad_token_id)
        more = {} if types is None else {"token_type_ids": types.long()}
        return self.scored(self.model(ids, attention_mask=mask.long(), **more).logits, labels)


class _OfImages(_Classifier):
    levels: Tensor

    def __init__(self, model: Any, levels: Array) -> None:
        super().__init__(model)
        self.register_buffer("levels", torch.tensor(levels), persistent=False)

    def forward(self, pixels: Tensor, labels: Tensor) -> Any:
        values = self.levels[torch.arange(3)[:, None, None], pixels.long()]
        return self.scored(self.model(pixel_values=values).logits, labels)


class Classification(Task):
    goals = {"highest": "accuracy", "lowest": "loss"}
    batch_size, lora_lr = 16, 5e-4

    def model_options(self) -> dict[str, Any]:
        return classifier_options(self.labels)

    def _indices(self, examples: Sequence[Example]) -> Array:
        return np.array([self.labels.index(example.label) for example in examples], np.int64)


class TextClassification(Classification):
    noun, loader, peft_task = "text classification", "AutoModelForSequenceClassification", "SEQ_CLS"

    def __init__(self, repository: Repository, config: Any, settings: Settings) -> None:
        super().__init__(repository, config, settings)
        if getattr(config, "summary_type", None) == "last":
            raise InvalidGraph(
                f"hf:{repository.name} classifies by its last position, which padding would fill"
            )
        # Models larger than BERT-base often diverge at the rate that suits it.
        self.lr = 7e-5 if getattr(config, "hidden_size", 0) <= 768 else 2e-5
        self._tokenizer = tokenizer = load_pretrained(repository, {})
        most = longest_text(config, tokenizer)
        if (settings.max_length or 0) > most:
            raise InvalidInput(f"--max-length is at most the model's {most:,} tokens")
        # Saved with the model, so that it later reads as much of a text as it was trained on.
        tokenizer.model_max_length = settings.max_length or most
        self._has_types = (
            len(settings.columns) > 1 and "token_type_ids" in tokenizer.model_input_names
        )

    def reader(self, table: Table) -> Reader:
        label = labels.column_of(table, self.settings.label)
        columns = list(map(table.column, self.settings.columns)) or [self._guess(table, label)]
        most = self._tokenizer.model_max_length

        def read(values: Values) -> list[Example]:
            texts = [as_text(values.get(column), column) for column in columns]
            if not all(map(str.strip, texts)):
                raise InvalidInput("it has no text")
            [encoding] = self._tokenizer(*texts, truncation=True, max_length=most).encodings[:1]
            data = np.array([encoding.ids, encoding.type_ids], np.int32)
            return [Example(data, labels.read(values.get(label)), bool(encoding.overflowing))]

        return read

    def _guess(self, table: Table, label: str) -> str:
        others = [c for c in table.columns if c != label and holds_words(table, c)]
        if not (column := first_of(table, TEXT_COLUMNS) or (len(others) == 1 and others[0])):
            raise InvalidInput(
                f"cannot tell which column of {table.name} holds the text: {table.listing()}. "
                "Name it with --column"
            )
        if column != table.find("text"):
            self.notices.append(f"Reading {column!r}; --column picks another")
        return column

    def collate(self, examples: Sequence[Example]) -> Arrays:
        tokens = padded([example.data[0] for example in examples], _PADDING)
        types = {"types": padded([e.data[1] for e in examples], 0)} if self._has_types else {}
        return {"tokens": tokens, "labels": self._indices(examples), **types}

    def model_options(self) -> dict[str, Any]:
        """A decoder finds each row's last token by the padding, which it may have no token for."""
        tokenizer = self._tokenizer
        known = (
            getattr(self.config, "pad_token_id", None),
            tokenizer.pad_token_id,
            tokenizer.eos_token_id,
            0,
        )
        return super().model_options() | {"pad_token_id": next(t for t in known if t is not None)}

    def module(self, model: Any) -> nn.Module:
        return _OfTexts(model)

    def save_preparation(self, folder: Path) -> None:
        self._tokenizer.backend_tokenizer.no_truncation()
        self._tokenizer.save_pretrained(folder)


class ImageClassification(Classification):
    noun, loader, peft_task = "image classification", "AutoModelForImageClassification", None
    lr = 1e-4

    def __init__(self, repository: Repository, config: Any, settings: Settings) -> None:
        super().__init__(repository, config, settings)
        if settings.max_length or len(settings.columns) > 1:
            raise InvalidInput("an image model takes no --max-length, and at most one --column")
        self._processor = load_processor(repository)
        image = settings_of(self._processor)
        if image is None or not (size := image.crop or image.size):
            raise InvalidGraph(
                f"cannot train hf:{repository.name}: its {processor_name(self._processor)} does "
                "more than resize, crop and normalise to one size"
            )
        self._image, self._shape = image, (3, *size)

    def reader(self, table: Table) -> Reader:
        if table.of_media:
            column, label = "path", None
            _check_layout(table)
        else:
            chosen = self.settings.columns or [first_of(table, columns_for("image")) or "path"]
            column, label = table.column(chosen[0]), labels.column_of(table, self.settings.label)
        cells = (as_file(row.values.get(column)) for row in table.rows())
        files = MediaFiles(table.folder, (cell for cell in cells if isinstance(cell, str)))
        # All of them may not fit in memory.
        with tempfile.TemporaryFile() as file:
            places = iter(np.memmap(file, np.uint8, "w+", shape=(table.count, *self._shape)))

        def read(values: Values) -> list[Example]:
            name = labels.read(values.get(label) if label else _class_folder(values["path"]))
            if isinstance(source := as_file(values.get(column)), str):
                with files.unchanged(source) as path:
                    picture = open_picture(path)
            else:
                picture = open_picture(source)
            return [Example(np.stack(resized_pixels(picture, self._image), out=next(places)), name)]

        return read

    def collate(self, examples: Sequence[Example]) -> Arrays:
        pixels = np.array([example.data for example in examples])
        return {"pixels": pixels, "labels": self._indices(examples)}

    def module(self, model: Any) -> nn.Module:
        return _OfImages(model, levels_of(self._image))

    def save_preparation(self, folder: Path) -> None:
        self._processor.save_pretrained(folder)


def _class_folder(path: str) -> str:
    if len(parts := PurePosixPath(path).parts) < 2:
        raise InvalidInput("it lies in no class's folder")
    return parts[0]


def _check_layout(table: Table) -> None:
    """Splits are known by their names, or by holding the same folders, which are the classes."""
    inside: dict[str, set[str]] = {}
    for row in table.rows():
        if folders := PurePosixPath(row.values["path"].lower()).parts[:-1]:
            inside.setdefault(folders[0], set()).update(folders[1:2])
    are_named_so = "train" in inside and inside.keys() & _SPLITS - {"train"}
    if are_named_so or (len(inside) > 1 and len(set.intersection(*inside.values())) > 1):
        raise InvalidInput(
            f"{table.name} holds {', '.join(sorted(inside)):.200}, which look like splits and no "
            "classes. Give its training folder as the input, and another as --eval. If they are "
            "classes, give a table with `path` and `label`"
        )
