"""Decodes a file or a directory of parts in chunks, so that memory use does not grow with it."""

import stat
from collections.abc import Iterator
from pathlib import Path

from calibrant.errors import Invalid
from calibrant.formats.containers import select_part_names
from calibrant.formats.decoders import Decoder, add_partition_columns
from calibrant.formats.table import Table
from calibrant.settings import Settings

#: The target size of a chunk of text.
CHUNK_BYTES = 2**20


def read_file(
    path: Path, settings: Settings, part_paths: list[Path] | None = None
) -> Iterator[tuple[Table, float]]:
    """Yield each chunk's table, with the fraction of the file or directory read so far.

    `part_paths` selects some of a directory's files; the default is `list_part_paths(path)`.
    """
    paths = part_paths or list_part_paths(path)
    total_size, completed_size = sum(part.stat().st_size for part in paths), 0
    for part_path in paths:
        part_name = part_path.relative_to(path).as_posix()
        with part_path.open("rb") as file:
            for table in Decoder(settings, chunk_size=CHUNK_BYTES).iter_tables(file, part_name):
                table = add_partition_columns(table, path.parent if part_path == path else path)
                yield table, min((completed_size + file.tell()) / max(total_size, 1), 1)
        completed_size += part_path.stat().st_size


def list_part_paths(path: Path) -> list[Path]:
    """Return the non-empty data files in a directory tree in reading order, or else `[path]`."""
    paths = [path]
    if is_directory := path.is_dir():
        paths = [path / name for name in select_part_names(_iter_file_names(path))]
    for part_path in paths:
        if not stat.S_ISREG(part_path.stat().st_mode):
            raise Invalid(f"{part_path.name!r} is not a regular file")
    if not (paths := [part_path for part_path in paths if part_path.stat().st_size]):
        raise Invalid("the directory has no data files" if is_directory else "the file is empty")
    return paths


def _iter_file_names(directory: Path) -> Iterator[str]:
    def raise_error(error: OSError) -> None:
        raise error  # By default, `walk` would silently omit an unreadable subdirectory.

    for parent, _, names in directory.walk(on_error=raise_error):
        yield from ((parent / name).relative_to(directory).as_posix() for name in names)
