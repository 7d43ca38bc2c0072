"""User-facing errors. A refused request changes no state, and its message contains no secret."""


class Refusal(Exception):
    """Base of every error that a user can cause or act on.

    Attributes:
        status: The HTTP status code.
        detail: The message, without the location.
        row: The zero-based index of the offending data row, if any.
        column: The name of the offending column, if any.
    """

    status = 400

    def __init__(self, detail: str, *, row: int | None = None, column: str | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        self.row = row
        self.column = column

    def __str__(self) -> str:
        location = [] if self.row is None else [f"row {self.row}"]
        if self.column is not None:
            location.append(f"column {self.column!r}")
        return f"{', '.join(location)}: {self.detail}" if location else self.detail


class NotFound(Refusal):
    status = 404


class Conflict(Refusal):
    status = 409


class TooLarge(Refusal):
    status = 413


class Unsupported(Refusal):
    status = 415


class Invalid(Refusal):
    status = 422


class Busy(Refusal):
    status = 429


class Unavailable(Refusal):
    status = 503
