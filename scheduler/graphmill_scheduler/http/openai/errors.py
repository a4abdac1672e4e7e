"""Errors as OpenAI's and Cohere's clients read them."""

from msgspec import Struct

from graphmill_models.errors import Error, InvalidInput, NotFound, Overloaded, Unauthorized
from graphmill_scheduler.http.handlers import Refusals


class UnknownModel(NotFound):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"no model is named {name[:200]!r}. A model is SESSION.GRAPH; /v1/models lists them"
        )


class TooLong(InvalidInput):
    """A text has more tokens than its model reads."""


class OpenAiReason(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAiError(Struct):
    error: OpenAiReason


class CohereError(Struct):
    message: str


_CODES: dict[type[Error], tuple[str | None, str]] = {
    UnknownModel: ("model", "model_not_found"),
    TooLong: ("input", "context_length_exceeded"),
    Unauthorized: (None, "invalid_api_key"),
    Overloaded: (None, "rate_limit_exceeded"),
}


def _for_openai(error: Error) -> OpenAiError:
    status, (param, code) = error.http_status, _CODES.get(type(error), (None, None))
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return OpenAiError(OpenAiReason(str(error), kind, param, code))


OPENAI = Refusals(OpenAiError, _for_openai)
COHERE = Refusals(CohereError, lambda error: CohereError(str(error)))
