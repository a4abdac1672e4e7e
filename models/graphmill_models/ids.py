"""Names that users choose, and ids that the scheduler gives out."""

import re
from typing import Annotated

from msgspec import Meta

from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.patterns import matching

_NAME = r"[A-Za-z0-9_-]{1,64}"
_NAME_IN_WORDS = "1 to 64 letters, digits, '_' or '-'"
_JOB_ID = re.compile(r"[0-9a-f]{1,15}")

Name = Annotated[str, matching(rf"^{_NAME}$(?!\n)", f"a name of {_NAME_IN_WORDS}")]
Text = Annotated[
    str,
    Meta(min_length=1, max_length=256),
    matching(r"^[^\x00]*$", "a text with no null character"),
]
"""A short label of the user's, such as a key, a tag or a glob."""

Serial = Annotated[int, Meta(ge=0, le=2**62)]

DEFAULT_TENANT = "default"


def check_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise InvalidInput(f"a {what}'s name is {_NAME_IN_WORDS}; got {name!r}")
    return name


def job_id(number: int) -> str:
    """A job's public id. Its number is its position: a later job always has a higher one."""
    return f"{number:x}"


def job_number(public_id: str) -> int:
    if not _JOB_ID.fullmatch(public_id):
        raise no_such_job(public_id)
    return int(public_id, 16)


def no_such_job(public_id: str) -> NotFound:
    return NotFound(f"no job has the id {public_id!r}")
