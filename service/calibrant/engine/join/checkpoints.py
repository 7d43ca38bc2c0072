"""Named counts with which a sender records its progress, such as the rows of a file it has sent."""

from itertools import islice

from calibrant.engine.records import Checkpoint
from calibrant.engine.state import Persistent

MAX_CHECKPOINTS = 50_000
_MAX_STAGED_RECORDS = 256


class CheckpointStore(Persistent):
    """Keeps the `MAX_CHECKPOINTS` that were written last.

    A change can be *staged* under the idempotency key of a request that follows. It then takes
    effect with that request's rows, so that a sender never has to guess whether they arrived.
    """

    persistent_fields = ("counts", "_staged")

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self._staged: dict[str, dict[str, int]] = {}

    def apply_record(self, record: Checkpoint) -> None:
        if record.after_key is None:
            self._update_counts(record.counts)
            return
        self._staged[record.after_key] = record.counts
        while (
            len(self._staged) > _MAX_STAGED_RECORDS
            or sum(map(len, self._staged.values())) > MAX_CHECKPOINTS
        ):
            del self._staged[next(iter(self._staged))]

    def commit_staged(self, idempotency_key: str) -> None:
        if counts := self._staged.pop(idempotency_key, None):
            self._update_counts(counts)

    def _update_counts(self, counts: dict[str, int]) -> None:
        """A count of 0 deletes its checkpoint."""
        for name, count in counts.items():
            self.counts.pop(name, None)
            if count:
                self.counts[name] = count
        for name in list(islice(self.counts, max(0, len(self.counts) - MAX_CHECKPOINTS))):
            del self.counts[name]
