"""Writes a complete run's results in row order, beside the user's own columns."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import Path

from graphmill.api.groups import GroupEntry
from graphmill.bulk.decoding import decoded, load_decoder
from graphmill.bulk.feeds import Note
from graphmill.bulk.functions import UserFunction
from graphmill.bulk.progress import Reporter
from graphmill.bulk.prompts import as_columns
from graphmill.bulk.runs import Run
from graphmill.bulk.salvage import row_of, salvage
from graphmill.bulk.tensors import with_row_axis
from graphmill.files.tables import Values, pack, unpack, unused_name
from graphmill.files.writers import Destination
from graphmill_models.errors import JobFailed

ERROR, TRUNCATED = "error", "truncated"

AnsweredRow = tuple[Values, Values | str, bool]
"""A row's own cells, the model's or else why it has none, and whether its text was cut."""


@dataclass(frozen=True)
class OutputArguments:
    destination: Destination | None
    decoder: UserFunction | None
    truncated: bool | None
    """Whether to write that column. None writes it only if some row was cut."""

    @classmethod
    def of(cls, path: Path | None, decode: str | None, truncated: bool | None) -> "OutputArguments":
        """Refuses now what could otherwise fail only once all the work is done."""
        return cls(Destination.file(path) if path else None, load_decoder(decode), truncated)


@dataclass
class Summary:
    rows: int = 0
    failed: int = 0
    first_failure: str = ""
    truncated: int = 0
    unfinished: int = 0
    """Answers that reached their most tokens."""
    missing: int = 0
    """Rows that a cancelled run never uploaded."""

    @property
    def problems(self) -> list[str]:
        failed = f"{self.failed:,} of {self.rows:,} rows failed. The first is {self.first_failure}"
        missing = f"{self.missing:,} rows are missing, as the run was cancelled during its upload"
        return [failed] * bool(self.failed) + [missing] * bool(self.missing)


class OutputWriter:
    def __init__(self, run: Run, out: OutputArguments, reporter: Reporter) -> None:
        if (destination := out.destination) is None:
            destination = Destination(None, run.record.text_format)
            reporter.stop()
        self.run, self.destination, self.reporter = run, destination, reporter
        self.decoder, self.marks_truncated = out.decoder, out.truncated
        self.summary, self.salvaging = Summary(), False
        graph, progress = run.graph(), run.group.progress()
        self.signature = graph.signature
        self.codec = graph.open_codec() if graph.codec else None
        # As an array, a column of text is as wide as its longest cell in every row.
        dropped = run.record.used if destination.holds_arrays else []
        self.kept = [column for column in run.record.kept if column not in dropped]
        self.outputs = [*(self.codec.columns if self.codec else graph.outputs)]
        self.has_errors = bool(progress.failed or progress.cancelled)

    def write(self) -> Summary:
        record = self.run.record
        if record.cut == "whole":
            (result,) = self.run.group.results()
            if self.decoder:
                cells = decoded(self.decoder, result, {}, "the result")
                self.destination.write_rows(list(cells), [cells])
            else:
                self.destination.write_arrays(result)
            return self.summary
        if self.decoder or self.codec:
            self._write_spooled()
        else:
            self._write(self.outputs, self._rows())
        self.summary.missing = record.rows - self.summary.rows
        if self.codec and (count := self.summary.truncated):
            limit = record.params.get("max_length") or f"the model's {self.codec.recipe.max_length}"
            texts = "text was" if count == 1 else "texts were"
            self.reporter.notify(f"{count:,} {texts} truncated to {limit} tokens")
        if count := self.summary.unfinished:
            answers = "answer was" if count == 1 else "answers were"
            self.reporter.notify(f"{count:,} {answers} cut short, with the finish_reason 'length'")
        return self.summary

    def _write_spooled(self) -> None:
        """The columns are known only once every answer is read, so the rows wait on disk."""
        added: dict[str, None] = {}
        with self.destination.scratch() as scratch:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "a text was truncated")
                for row in self._rows():
                    added |= dict.fromkeys(() if isinstance(row[1], str) else row[1])
                    data = pack(row)
                    scratch.write(len(data).to_bytes(8) + data)
            scratch.seek(0)
            sizes = map(int.from_bytes, iter(partial(scratch.read, 8), b""))
            columns = list(added) if added or self.decoder else self.outputs
            self._write(columns, (unpack(scratch.read(size)) for size in sizes))

    def _write(self, added: list[str], rows: Iterable[AnsweredRow]) -> None:
        columns = list(self.kept)

        def append(column: str) -> str:
            columns.append(name := unused_name(column, columns))
            if name != column:
                self.reporter.notify(f"The input has a column {column!r}, so ours is {name!r}")
            return name

        names = {column: append(column) for column in added}
        error = append(ERROR) if self.has_errors else ERROR
        # Last, so that every column that version 0.1 wrote keeps its place.
        marks = self.summary.truncated if self.marks_truncated is None else self.marks_truncated
        mark = append(TRUNCATED) if marks else None

        def joined(values: Values, answer: Values | str, truncated: bool) -> Values:
            values = values | {mark: truncated} if mark else values
            if isinstance(answer, str):
                return values | {error: answer}
            return values | {names[column]: cell for column, cell in answer.items()}

        self.destination.write_rows(columns, starmap(joined, rows), self.run.record.schema)

    def _rows(self) -> Iterator[AnsweredRow]:
        summary = self.summary
        for entry in self.run.group.entries():
            if entry.error and not (entry.note and self.has_errors):
                raise entry.error  # The results have expired.
            note: Note = unpack(entry.note, Note)
            truncated = note.truncated or entry.truncated
            summary.truncated += truncated
            for values, answer in zip(note.rows, self._answers(entry, note), strict=True):
                summary.rows += 1
                if isinstance(answer, str):
                    summary.failed += 1
                    summary.first_failure = (
                        summary.first_failure or f"row {summary.rows:,}: {answer}"
                    )
                elif self.decoder:
                    answer = decoded(self.decoder, answer, values, f"row {summary.rows:,}")
                elif self.codec and self.codec.recipe.generation:
                    summary.unfinished += answer["finish_reason"] == "length"
                    answer = as_columns(answer, self.kept)
                yield values, answer, truncated
            self.reporter.show("Writing", summary.rows, self.run.record.rows)

    def _answers(self, entry: GroupEntry, note: Note) -> Sequence[Values | str]:
        record, rows = self.run.record, len(note.rows)
        if entry.result is not None:
            if note.raw_at is not None or record.cut == "each":
                return [entry.result]
            if self.codec:
                texts = [note.rows[0].get(column) for column in record.used]
                item = texts[0] if len(texts) == 1 else texts
                return [self.codec.cells(entry.result, item, record.params)]
            alone = rows == record.least_rows == 1
            result = with_row_axis(entry.result, self.signature) if alone else entry.result
            return [row_of(result, index) for index in range(rows)]
        failed = isinstance(entry.error, JobFailed)
        if rows == 1 or not record.separable or not failed:
            return [(note.raw_at or "") * failed + str(entry.reason)] * rows
        if not self.salvaging:
            self.salvaging = True
            self.reporter.notify("Running the rows of failed batches apart, to find the bad ones")
        return salvage(self.run, entry.id, rows)
