"""Builds the receipt of each request from the statuses of its rows."""

from calibrant.engine.join.state import CONFLICT, DUPLICATE, LATE, OUTCOME_CONFLICT, UNMATCHED
from calibrant.engine.records import Request
from calibrant.kernels.arrays import Bytes
from calibrant.report import Answer, Receipt


def build_receipts(
    requests: tuple[Request, ...], statuses: Bytes, answers: list[Answer | None]
) -> list[Receipt]:
    """Split a record's per-row `statuses` and `answers` into one receipt for each request."""
    receipts, start, status_bytes = [], 0, statuses.tobytes()
    if status_bytes == bytes(len(status_bytes)):  # all ACCEPTED, so there is nothing to count
        status_bytes = b""
    for request in requests:
        end = start + request.row_count
        count_status = status_bytes[start:end].count
        duplicate_count, conflict_count = count_status(DUPLICATE), count_status(CONFLICT)
        receipt: Receipt = {
            "accepted": request.row_count - duplicate_count - conflict_count,
            "duplicates": duplicate_count,
            "conflicts": conflict_count + count_status(OUTCOME_CONFLICT),
            "late": count_status(LATE),
            "unmatched": count_status(UNMATCHED),
            "ignored_columns": list(request.ignored_columns),
        }
        if request.skipped:
            receipt["skipped"], receipt["errors"] = len(request.skipped), list(request.errors)
        if request.answer:
            receipt["answers"] = _align_answers(answers[start:end], request.skipped)
        receipts.append(receipt)
        start = end
    return receipts


def _align_answers(
    answers: list[Answer | None], skipped_rows: tuple[int, ...]
) -> list[Answer | None]:
    """Insert None at each of `skipped_rows`, so that indexes match the request as posted."""
    if not skipped_rows:
        return answers
    remaining, skipped = iter(answers), set(skipped_rows)
    row_count = len(answers) + len(skipped_rows)
    return [None if row in skipped else next(remaining) for row in range(row_count)]
