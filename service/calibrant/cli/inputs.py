"""Opens the logs that a command's arguments name."""

import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from calibrant.cli.paths import STDIN
from calibrant.cli.terminal import print_diagnostic, show_progress
from calibrant.errors import Invalid
from calibrant.formats.header import RowKind
from calibrant.offline.log import Log, LogFile


@dataclass
class LogOpener:
    """Opens logs that share a progress bar, and a directory for the copies of pipes."""

    skip_invalid: bool
    set_progress: Callable[[float], None]
    temporary_directory: Path
    logs: list[Log] = field(default_factory=list)
    _copied_paths: list[Path] = field(default_factory=list)

    def open_log(self, paths: Sequence[Path], kind: RowKind = "predictions") -> Log:
        files = [
            LogFile(
                self._copy_if_pipe(path),
                kind,
                self.skip_invalid,
                self.set_progress,
                name="standard input" if path == STDIN else str(path),
            )
            for path in paths
        ]
        self.logs.append(Log(files))
        return self.logs[-1]

    def _copy_if_pipe(self, path: Path) -> Path:
        """Return a path that can be read more than once."""
        if path != STDIN and not path.is_fifo():
            return path
        if path in self._copied_paths:
            raise Invalid(f"{path} can be read only once, but is given twice")
        self._copied_paths.append(path)
        copy_path = self.temporary_directory / str(len(self._copied_paths))
        with (
            sys.stdin.buffer if path == STDIN else path.open("rb") as pipe,
            copy_path.open("wb") as copy,
        ):
            shutil.copyfileobj(pipe, copy)
        return copy_path


@contextmanager
def open_logs(progress_label: str, skip_invalid: bool) -> Iterator[LogOpener]:
    """Yield an opener. On success, print what each of its logs ignored or skipped."""
    with (
        TemporaryDirectory(prefix="calibrant-") as directory,
        show_progress(progress_label) as set_progress,
    ):
        opener = LogOpener(skip_invalid, set_progress, Path(directory))
        yield opener
    for log in opener.logs:
        for message in log.iter_warnings():
            print_diagnostic(message)
