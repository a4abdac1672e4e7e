"""The forms that a text in a message may have to take, each with the words that describe it.

msgspec refuses a text by quoting the regular expression, which tells a user little.
"""

import re

from msgspec import Meta

_WORDS: dict[str, str] = {}
_REFUSAL = re.compile(r"`str` matching regex ('(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\")")


def matching(pattern: str, words: str) -> Meta:
    """`words` follow "Expected" in a refusal."""
    _WORDS[repr(pattern)] = words
    return Meta(pattern=pattern)


def in_words(error: Exception) -> str:
    """What msgspec said, for a user to read."""
    return _REFUSAL.sub(lambda found: _WORDS.get(found[1], "a text of another form"), str(error))
