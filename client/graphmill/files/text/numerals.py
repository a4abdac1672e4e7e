"""Numbers as they are written around the world: 1234.5, 1,234.5, 1234,5 and 1.234,5."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from graphmill.files.tables import Row
from graphmill_models.errors import InvalidInput

_GAPS = "\u00a0\u202f\u2009'\u2019"
"""What sets thousands apart, and never stands for a decimal mark."""
_OTHER = {".": ",", ",": "."}
_FORMS = {
    mark: re.compile(
        rf"[+\-\u2212]?(?:(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
        rf"|[1-9]\d{{0,2}}([{other}{_GAPS}])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?)"
    )
    for mark, other in _OTHER.items()
}


def possible_marks(text: str) -> str:
    """The decimal marks under which the text is a number: both for 12, and for 1,234."""
    return "".join(mark for mark, form in _FORMS.items() if form.fullmatch(text))


def is_number(text: str) -> bool:
    return bool(possible_marks(text.strip()))


@dataclass(frozen=True)
class Notation:
    """How one column writes its numbers."""

    mark: str = "."
    stated: bool = False
    """The user named the mark. Only then is 1,234 or 1.234 taken for over a thousand."""

    def plain(self, text: str, column: str) -> str:
        """A number with a point and no separators. Other text is left as it is."""
        text = text.replace("\u2212", "-")
        if self.mark == "." and text.isascii() and "," not in text and "'" not in text:
            return text
        if not (marks := possible_marks(text)):
            return text
        if len(marks) == 2 and not self.stated and _OTHER[self.mark] in text:
            raise InvalidInput(
                f"{column!r} holds {text!r:.60}, in which {_OTHER[self.mark]!r} may mark decimals "
                "or thousands. Name the decimal mark, with --decimal . or --decimal ,"
            )
        if self.mark not in marks and (self.stated or marks == ","):
            raise InvalidInput(
                f"{column!r} must hold a number with the decimal mark {self.mark!r}; "
                f"got {text!r:.60}. Correct it, or pass --decimal {marks} for the whole file"
            )
        mark = self.mark if self.mark in marks else marks
        return re.sub(f"[{_OTHER[mark]}{_GAPS}]", "", text).replace(mark, ".")


def find_notations(rows: Iterable[Row], columns: list[str]) -> dict[str, Notation]:
    """A column has the mark that most of its cells prove, or failing that, most of the file's."""
    votes: dict[str, Counter[str]] = {column: Counter() for column in columns}
    by_file: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        for column, counter in votes.items():
            counter[marks := possible_marks(row.values[column].strip())] += 1
            by_file[row.file][marks] += 1
    files = {n[","] > n["."]: file for file, n in by_file.items() if n[","] != n["."]}
    if len(files) > 1:
        raise InvalidInput(
            f"{files[True]} has decimal commas, and {files[False]} has points. Run them apart"
        )
    overall = sum(votes.values(), Counter[str]())
    deciding = {column: own if own["."] or own[","] else overall for column, own in votes.items()}
    return {column: Notation("," if n[","] > n["."] else ".") for column, n in deciding.items()}
