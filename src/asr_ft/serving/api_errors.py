"""Errors in the format of OpenAI's API."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi.responses import JSONResponse

from asr_ft.errors import UserError
from asr_ft.serving.request_queue import InferenceError, QueueFullError, ShuttingDownError, UnknownModelError

INTERNAL_ERROR_MESSAGE = "The request failed with an internal error. See the server log."
ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "service_unavailable_error"}
DEFAULT_ERROR_CODES = {
    400: "invalid_value",
    401: "invalid_api_key",
    404: "unknown_url",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    503: "server_is_overloaded",
}


class ApiError(Exception):
    """An error that is sent to the client. `param` is the request parameter that caused it."""

    def __init__(self, status_code: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.param = param
        self.code = code or DEFAULT_ERROR_CODES.get(status_code)

    @classmethod
    def from_user_error(cls, error: UserError, param: str | None = None) -> ApiError:
        """Convert `error`. Unless it is one of the request queue's errors, it is a 400 that names `param`."""
        match error:
            case UnknownModelError():
                return cls(404, str(error), "model", "model_not_found")
            case QueueFullError():
                return cls(429, str(error))
            case InferenceError():
                return cls(500, str(error))
            case ShuttingDownError():
                return cls(503, str(error))
        return cls(400, str(error), param)

    def to_body(self) -> dict[str, Any]:
        error_type = ERROR_TYPES.get(self.status_code, "invalid_request_error")
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}

    def to_response(self, headers: Mapping[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.to_body(), self.status_code, headers)


@contextmanager
def attribute_errors_to(param: str) -> Iterator[None]:
    """Convert a `UserError` to an `ApiError` that names the request parameter `param`."""
    try:
        yield
    except UserError as error:
        raise ApiError.from_user_error(error, param) from error
