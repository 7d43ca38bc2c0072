"""Keeps a command from overwriting one of its inputs."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from calibrant.errors import Invalid

#: The path that means standard input.
STDIN = Path("-")


def validate_output_path(output: Path, inputs: Iterable[Path | None]) -> None:
    """Raise `Invalid` if `output` is one of `inputs` under any name, or is in an input directory.

    `inputs` may hold `STDIN`, None and paths that do not exist.
    """
    output_id = _get_file_id(output.absolute())
    parent_ids = set(map(_get_file_id, Path(os.path.realpath(output)).parents)) - {None}
    for path in filter(None, inputs):
        if _get_file_id(path) in parent_ids:
            raise Invalid(f"{output} is inside the input directory {path}: choose another path")
        files = path.rglob("*") if path != STDIN and path.is_dir() else [path]
        if output_id and output_id in map(_get_file_id, files):
            name = "standard input" if path == STDIN else f"the input {path}"
            raise Invalid(f"writing {output} would overwrite {name}: choose another path")


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which links to one file share, or None if there is no file."""
    with suppress(OSError):
        status = os.fstat(sys.stdin.fileno()) if path == STDIN else path.stat()
        return status.st_dev, status.st_ino
    return None
