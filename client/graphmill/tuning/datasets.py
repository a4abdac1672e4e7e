"""From tables to batches: reading every row, naming the bad ones, and holding some out."""

import math
import random
from collections import Counter
from dataclasses import dataclass

from graphmill.bulk.progress import Reporter
from graphmill.files.tables import Row, Table
from graphmill.tuning import labels
from graphmill.tuning.classifiers import Classification
from graphmill.tuning.tasks import Example, Task
from graphmill_models.api.variables import JOBS_PER_EVALUATION
from graphmill_models.errors import InvalidInput

HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 2000
_SORTED_TOGETHER = 50
"""So many batches are sorted by length. Few enough that each is still a fair sample."""
_NAMED = 10

Batch = list[Example]
Rows = list[list[Example]]


@dataclass(frozen=True)
class Dataset:
    """A batch keeps its rows in every epoch, and so is stored once. Only their order changes."""

    batches: list[Batch]
    held_out: list[Batch]


def prepare(task: Task, table: Table, other: Table | None, reporter: Reporter) -> Dataset:
    """`other` is what to evaluate on. Without it, some of the table's rows are."""
    chance = random.Random(task.settings.seed)
    rows = _read(task, table, reporter)
    if isinstance(task, Classification):
        task.labels = labels.in_order((row[0].label for row in rows), task.config.id2label)
    chance.shuffle(rows)
    if other is None:
        rows, held_out = _split(rows, table.name)
    else:
        held_out = _read(task, other, reporter)
    if cut := sum(row[0].truncated for row in (*rows, *held_out)):
        task.notices.append(f"{cut:,} texts are longer than the model reads, and are cut")
    task.notices.append(
        f"Training {task.noun} on {len(rows):,} rows of {table.name}, and evaluating on "
        f"{len(held_out):,} {f'of {other.name}' if other else 'that are held out'}"
    )
    if task.labels:
        counts = Counter(row[0].label for row in rows)
        listed = [f"{label!r:.40} ({counts[label]:,})" for label in task.labels[:_NAMED]]
        more = ", …" if len(task.labels) > _NAMED else ""
        task.notices.append(f"Its {len(task.labels):,} labels are {', '.join(listed)}{more}")
    size = task.settings.batch_size or task.batch_size
    scored = [example for row in held_out for example in row]
    return Dataset(
        _batches([example for row in rows for example in row], size),
        _batches(scored, max(size, math.ceil(len(scored) / JOBS_PER_EVALUATION))),
    )


def _read(task: Task, table: Table, reporter: Reporter) -> Rows:
    if not table.count:
        raise InvalidInput(f"{table.name} has no rows")
    read, rows, bad = task.reader(table), [], []
    task.notices += table.notices
    for number, row in enumerate(table.rows(), 1):
        reporter.show(f"Reading {table.name}", number, table.count)
        try:
            if row.error:
                raise InvalidInput(row.error)
            examples = read(row.values)
            if task.labels and examples[0].label not in task.labels:
                raise InvalidInput(f"no training row has its label {examples[0].label!r:.60}")
            rows.append(examples)
        except InvalidInput as error:
            bad.append(f"{_place(table, row, number)}: {error}")
    for problem in bad[:_NAMED]:
        reporter.notify(problem)
    count = f"{len(bad):,} of the {table.count:,} rows of {table.name}"
    if bad and not (task.settings.skip_bad_rows and rows):
        advice = ". Mend them, or add --skip-bad-rows" if rows else ""
        raise InvalidInput(f"{count} cannot be used, the first at {bad[0]}{advice}")
    if bad:
        task.notices.append(f"Skipping {count}")
    return rows


def _place(table: Table, row: Row, number: int) -> str:
    if table.of_media:
        return f"{table.name}/{row.values['path']}"
    return f"{row.file or table.name}, {f'line {row.line}' if row.line else f'row {number}'}"


def _split(rows: Rows, name: str) -> tuple[Rows, Rows]:
    """A share of each label's rows, but never its last."""
    counts = Counter(row[0].label for row in rows)
    share = min(HELD_OUT_SHARE, MOST_HELD_OUT / len(rows))
    due = {label: min(math.ceil(share * count), count - 1) for label, count in counts.items()}
    kept: Rows = []
    held_out: Rows = []
    for row in rows:
        due[row[0].label] -= 1
        (held_out if due[row[0].label] >= 0 else kept).append(row)
    if not held_out:
        raise InvalidInput(f"{name} has too few rows to hold any out; give --eval")
    return kept, held_out


def _batches(examples: list[Example], size: int) -> list[Batch]:
    """Of like lengths, which spares padding, and of like sizes, so that none has a lone row."""
    stretch, ordered = size * _SORTED_TOGETHER, []
    for start in range(0, len(examples), stretch):
        ordered += sorted(examples[start : start + stretch], key=lambda example: example.length)
    count, total = math.ceil(len(ordered) / size), len(ordered)
    return [ordered[at * total // count : (at + 1) * total // count] for at in range(count)]
