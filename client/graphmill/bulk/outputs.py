"""Writes a complete run's results in row order, beside the user's own columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap

from graphmill.api.groups import GroupEntry
from graphmill.bulk.decoding import decoded
from graphmill.bulk.feeds import Note
from graphmill.bulk.functions import UserFunction
from graphmill.bulk.progress import Reporter
from graphmill.bulk.runs import GRAPH, Run
from graphmill.bulk.salvage import Answer, row_of, salvage
from graphmill.bulk.tensors import with_row_axis
from graphmill.files.tables import Values, pack, unpack, unused_name
from graphmill.files.writers import Destination
from graphmill_models.arrays import Array
from graphmill_models.errors import JobFailed

ERROR = "error"


@dataclass
class Summary:
    rows: int = 0
    failed: int = 0
    first_failure: str = ""
    truncated: int = 0
    missing: int = 0
    """Rows that a cancelled run never uploaded."""

    @property
    def problems(self) -> list[str]:
        failed = f"{self.failed:,} of {self.rows:,} rows failed. The first is {self.first_failure}"
        missing = f"{self.missing:,} rows are missing, as the run was cancelled during its upload"
        return [failed] * bool(self.failed) + [missing] * bool(self.missing)


class OutputWriter:
    def __init__(
        self,
        run: Run,
        destination: Destination | None,
        decoder: UserFunction | None,
        reporter: Reporter,
    ) -> None:
        if destination is None:
            destination = Destination(None, run.record.text_format)
            reporter.stop()
        self.run, self.destination, self.reporter = run, destination, reporter
        self.decoder, self.summary, self.salvaging = decoder, Summary(), False
        graph, progress = run.session.graph(GRAPH), run.group.progress()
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
        if self.decoder:
            self._write_decoded()
        else:
            self._write(self.outputs, self._rows())
        self.summary.missing = record.rows - self.summary.rows
        if self.codec and (count := self.summary.truncated):
            self.reporter.notify(
                f"{count:,} {'text was' if count == 1 else 'texts were'} truncated "
                f"to the model's {self.codec.recipe.max_length} tokens"
            )
        return self.summary

    def _write_decoded(self) -> None:
        """The columns are known only once every row is decoded, so the rows wait on disk."""
        added: dict[str, None] = {}
        with self.destination.scratch() as scratch:
            for values, answer in self._rows():
                added |= dict.fromkeys(() if isinstance(answer, str) else answer)
                data = pack((values, answer))
                scratch.write(len(data).to_bytes(8) + data)
            scratch.seek(0)
            sizes = map(int.from_bytes, iter(partial(scratch.read, 8), b""))
            self._write(list(added), (unpack(scratch.read(size)) for size in sizes))

    def _write(self, added: list[str], rows: Iterable[tuple[Values, Values | str]]) -> None:
        columns = list(self.kept)
        for column in [*added, *[ERROR] * self.has_errors]:
            columns.append(name := unused_name(column, columns))
            if name != column:
                self.reporter.notify(f"The input has a column {column!r}, so ours is {name!r}")
        names = dict(zip(added, columns[len(self.kept) :], strict=False))

        def joined(values: Values, answer: Values | str) -> Values:
            if isinstance(answer, str):
                return values | {columns[-1]: answer}
            return values | {names[column]: cell for column, cell in answer.items()}

        self.destination.write_rows(columns, starmap(joined, rows), self.run.record.schema)

    def _rows(self) -> Iterator[tuple[Values, Values | str]]:
        """Each row's own cells, with the model's or else with why it has none."""
        summary = self.summary
        for entry in self.run.group.entries():
            if entry.error and not (entry.note and self.has_errors):
                raise entry.error  # The results have expired.
            note: Note = unpack(entry.note, Note)
            summary.truncated += note.truncated
            for values, answer in zip(note.rows, self._answers(entry, len(note.rows)), strict=True):
                summary.rows += 1
                if isinstance(answer, str):
                    summary.failed += 1
                    summary.first_failure = (
                        summary.first_failure or f"row {summary.rows:,}: {answer}"
                    )
                yield values, answer if isinstance(answer, str) else self._cells(answer, values)
            self.reporter.show("Writing", summary.rows, self.run.record.rows)

    def _answers(self, entry: GroupEntry, rows: int) -> Sequence[Answer]:
        record = self.run.record
        if entry.result is not None:
            if self.codec or record.cut == "each":
                return [entry.result]
            alone = rows == record.least_rows == 1
            result = with_row_axis(entry.result, self.signature) if alone else entry.result
            return [row_of(result, index) for index in range(rows)]
        if rows == 1 or not record.separable or not isinstance(entry.error, JobFailed):
            return [str(entry.reason)] * rows
        if not self.salvaging:
            self.salvaging = True
            self.reporter.notify("Running the rows of failed batches apart, to find the bad ones")
        return salvage(self.run, entry.id, rows)

    def _cells(self, outputs: dict[str, Array], values: Values) -> Values:
        cells: Values = outputs
        if self.codec:
            cells = self.codec.cells(outputs, values.get(self.run.record.used[0]))
        if self.decoder:
            return decoded(self.decoder, cells, values, f"row {self.summary.rows:,}")
        return cells
