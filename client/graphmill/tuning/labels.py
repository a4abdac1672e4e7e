"""A classifier's labels: reading them from cells, and putting them in order."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from graphmill.bulk.items import first_of
from graphmill.files.tables import Table, cell_text, plain
from graphmill_models.errors import InvalidInput

COLUMNS = ("label", "labels", "class", "category", "target")

_FEWEST_TO_JUDGE = 50
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?")


def column_of(table: Table, chosen: str | None) -> str:
    if chosen:
        return table.column(chosen)
    if found := first_of(table, COLUMNS):
        return found
    raise InvalidInput(
        f"cannot tell what to learn from {table.name}: {table.listing()}. A classifier needs "
        "`label`, or --label COLUMN. A language model needs `messages`, or `prompt` and "
        "`completion`"
    )


def read(cell: Any) -> str:
    """A spreadsheet turns 1 into 1.0 when its column has a gap, so the two are one label."""
    cell = plain(cell)
    if isinstance(cell, dict | list):
        raise InvalidInput(f"a row has one label; got {cell!r:.60}")
    if not (text := cell_text(cell).strip()) or (isinstance(cell, float) and math.isnan(cell)):
        raise InvalidInput("it has no label")
    return re.sub(r"^([-+]?\d+)[.,]0$", r"\1", text)


def in_order(found: Iterable[str], known: Mapping[int, str]) -> list[str]:
    """A model that already has these labels keeps their order, and so what its head has learnt."""
    counts = Counter(found)
    spellings: dict[str, str] = {}
    for label in counts:
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise InvalidInput(
                f"the labels {other!r} ({counts[other]:,} rows) and {label!r} ({counts[label]:,}) "
                "differ only in case. If they mean the same, spell them alike"
            )
    _check_classes(counts)
    theirs = [str(known[index]).casefold() for index in sorted(known)]
    if sorted(theirs) == sorted(spellings):
        return [spellings[label] for label in theirs]
    if all(map(_NUMBER.fullmatch, counts)):
        return sorted(counts, key=lambda label: float(label.replace(",", ".")))
    return sorted(counts)


def _check_classes(counts: Counter[str]) -> None:
    if len(counts) < 2:
        raise InvalidInput(f"a classifier needs two labels or more; got only {list(counts)}")
    if counts.total() >= _FEWEST_TO_JUDGE and 2 * len(counts) > counts.total():
        some = ", ".join(repr(label[:30]) for label in list(counts)[:3])
        raise InvalidInput(
            f"{counts.total():,} rows have {len(counts):,} different labels, such as {some}, which "
            "are no classes. Name the right column with --label. Regression is not supported"
        )
