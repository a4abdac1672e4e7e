"""Names that users choose, and ids that the scheduler gives out."""

import re
from collections.abc import Sequence
from itertools import repeat
from typing import Annotated

from msgspec import Meta

from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.patterns import matching

_NAME = r"[A-Za-z0-9_-]{1,64}"
_NAME_IN_WORDS = "1 to 64 letters, digits, '_' or '-'"
_CHECKPOINT = r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,63}"
_CHECKPOINT_IN_WORDS = "1 to 64 letters, digits, '_', '-' or '.', and no '.' first"
_JOB_ID = re.compile(r"[0-9a-f]{1,15}")
_JOB_IDS = re.compile(rf"{_JOB_ID.pattern}(?:,{_JOB_ID.pattern})*+")

Name = Annotated[str, matching(rf"^{_NAME}$(?!\n)", f"a name of {_NAME_IN_WORDS}")]
CheckpointName = Annotated[
    str, matching(rf"^{_CHECKPOINT}$(?!\n)", f"a name of {_CHECKPOINT_IN_WORDS}")
]
"""It may hold a score, as `loss-0.31` does. Other names are joined by dots, so they have none."""
Text = Annotated[
    str,
    Meta(min_length=1, max_length=256),
    matching(r"^[^\x00]*$", "a text with no null character"),
]
"""A short label of the user's, such as a key, a tag or a glob."""

Serial = Annotated[int, Meta(ge=0, le=2**62)]

DEFAULT_TENANT = "default"


def check_name(what: str, name: object) -> str:
    pattern, in_words = _NAME, _NAME_IN_WORDS
    if what == "checkpoint":
        pattern, in_words = _CHECKPOINT, _CHECKPOINT_IN_WORDS
    if not isinstance(name, str) or not re.fullmatch(pattern, name):
        raise InvalidInput(f"a {what}'s name is {in_words}; got {name!r}")
    return name


def job_id(number: int) -> str:
    """A job's public id. Its number is its position: a later job always has a higher one."""
    return f"{number:x}"


def job_number(public_id: str) -> int:
    if not _JOB_ID.fullmatch(public_id):
        raise no_such_job(public_id)
    return int(public_id, 16)


def job_numbers(public_ids: Sequence[str]) -> list[int]:
    """Many times faster than one by one."""
    joined = ",".join(public_ids)
    if joined.count(",") < len(public_ids) and _JOB_IDS.fullmatch(joined):
        return list(map(int, public_ids, repeat(16)))
    return list(map(job_number, public_ids))


def no_such_job(public_id: str) -> NotFound:
    return NotFound(f"no job has the id {public_id!r}")
