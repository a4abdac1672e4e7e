"""Everything about a fine-tuning that can be settled, or refused, before a server is involved."""

import hashlib
import random
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from graphmill.bulk.items import TEXT_COLUMNS
from graphmill.bulk.progress import Reporter
from graphmill.files.arrays import Arrays
from graphmill.files.cache import cache_key
from graphmill.files.inputs import open_input
from graphmill.files.tables import Row, Table
from graphmill.hf.repositories import Repository
from graphmill.hf.tasks import check_plain
from graphmill.tuning import datasets, labels, language
from graphmill.tuning.classifiers import ImageClassification, TextClassification
from graphmill.tuning.datasets import Batch, Dataset
from graphmill.tuning.settings import Data, Request, paths_in
from graphmill.tuning.tasks import Task
from graphmill_models.errors import InvalidGraph, InvalidInput

_WARM_UP_SHARE = 0.06


@dataclass(frozen=True)
class Plan:
    task: Task
    dataset: Dataset
    command: str
    """A hash of the arguments, by which an interrupted run is found."""
    version: str
    """A hash of the settings, the model and every batch, which shows a change."""
    stem: str

    @property
    def name(self) -> str:
        """For a run that was given none."""
        return self.name_at(self.version)

    def name_at(self, version: str) -> str:
        return f"{self.stem}-{version[:10]}"

    @property
    def lr(self) -> float:
        settings = self.task.settings
        return settings.lr or (self.task.lora_lr if settings.lora else self.task.lr)

    def epoch(self, number: int) -> Iterator[tuple[Batch, int, float]]:
        """Each step's batch, seed and rate. The rate rises briefly, and then falls to zero."""
        settings, order = self.task.settings, list(self.dataset.batches)
        random.Random(f"{settings.seed}/{number}").shuffle(order)
        total = settings.epochs * len(order)
        # The CPU's generator reads only a seed's low 32 bits.
        first_seed = random.Random(settings.seed).getrandbits(31)
        warm_up = int(_WARM_UP_SHARE * total)
        for step, batch in enumerate(order, number * len(order)):
            share = min((step + 1) / (warm_up + 1), (total - step) / (total - warm_up))
            yield batch, first_seed + step, self.lr * share


def make_plan(request: Request, repository: Repository, reporter: Reporter) -> Plan:
    settings = request.settings
    _check_apart(request)
    with ExitStack() as stack:
        table = _table(request.data, "the data", request, stack)
        other = _table(request.eval, "the eval data", request, stack) if request.eval else None
        task = _task(repository, table, request)
        dataset = datasets.prepare(task, table, other, reporter)
    content = hashlib.sha256()
    for batch in (*dataset.batches, *dataset.held_out):
        for array in task.collate(batch).values():
            content.update(repr(array.shape).encode() + array.tobytes())
    chosen = msgspec.json.encode(settings).decode()
    version = cache_key(
        repository.name, repository.revision, chosen, ascii(task.labels), content.hexdigest()
    )
    paths = paths_in(request.data)
    places = ascii([Path(path).resolve() for path in paths]) if paths else version
    stem = re.sub(r"\W+", "-", Path(paths[0]).stem if paths else "", flags=re.ASCII)[:32].strip("-")
    command = cache_key("train", ascii(repository.name), places, chosen)
    return Plan(task, dataset, command, version, stem or "train")


def _check_apart(request: Request) -> None:
    trained = {Path(path).resolve() for path in paths_in(request.data)}
    for path in paths_in(request.eval) if request.eval else ():
        if Path(path).resolve() in trained:
            raise InvalidInput(
                f"{path} is both trained and evaluated on, which would flatter the score"
            )


def _task(repository: Repository, table: Table, request: Request) -> Task:
    import transformers

    check_plain(repository)
    config, settings = repository.pretrained(transformers.AutoConfig), request.settings
    if config.is_encoder_decoder:
        raise InvalidGraph(
            f"hf:{repository.name} is an encoder-decoder, which cannot be trained here"
        )
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return ImageClassification(repository, config, settings)
    if table.of_media:
        raise InvalidInput(f"{table.name} holds images, and hf:{repository.name} classifies none")
    if language.fits(table) and not (settings.label or settings.columns):
        return language.LanguageModel(repository, config, settings)
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InvalidGraph(f"transformers has no classifier for hf:{repository.name}")
    return TextClassification(repository, config, settings)


def _table(data: Data, name: str, request: Request, stack: ExitStack) -> Table:
    if not (paths := paths_in(data)):
        return _table_of_rows(data, name)
    settings = request.settings
    wanted = [*settings.columns, settings.label] if settings.label else [*settings.columns]
    wanted = wanted or [*TEXT_COLUMNS, *labels.COLUMNS, *language.COLUMNS]
    source = stack.enter_context(
        open_input(paths, request.format, wanted, **asdict(request.dialect))
    )
    found = source.read(wanted)
    return found.table(list(found.arrays)) if isinstance(found, Arrays) else found


def _table_of_rows(data: Data, name: str) -> Table:
    rows = [Row(dict(row)) for row in data]
    columns = list(dict.fromkeys(column for row in rows for column in row.values))
    return Table(name, columns, len(rows), lambda: iter(rows))
