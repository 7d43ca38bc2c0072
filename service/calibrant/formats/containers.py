"""Identifies an input by its content, and unpacks compression and archives to their parts."""

import io
import re
import shutil
from collections.abc import Buffer, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from pathlib import PurePosixPath
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple, cast
lazy import tarfile
lazy import zipfile

lazy from xopen import xopen

from calibrant.errors import Invalid, Refusal
from calibrant.formats import limits
from calibrant.formats.arrow_size import ARROW_STREAM_MARKER
from calibrant.formats.text import detect_content

#: The format of each binary media type that `detect_content` reports and that can be read.
_BINARY_FORMATS = {
    "application/gzip": "compressed",
    "application/x-bzip2": "compressed",
    "application/x-xz": "compressed",
    "application/zstd": "compressed",
    "application/zip": "zip",
    "application/x-tar": "tar",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "zip",
    "application/vnd.apache.parquet": "parquet",
    "application/vnd.apache.arrow.file": "arrow",
}
#: Read as text, so that the error describes what is wrong with it as text.
_UNKNOWN_TYPE = "application/octet-stream"
_HEAD_SIZE = 1024
#: Enough for a compressed part in a compressed archive, sent with a Content-Encoding.
_MAX_DEPTH = 4

#: A function that opens each file of an archive, by name.
type _Openers = dict[str, Callable[[], IO[bytes]]]


class Part(NamedTuple):
    """One table's bytes, in the format `text`, `workbook`, `parquet` or `arrow`.

    Attributes:
        file: Seekable, unless the format is `text`.
        path: Its path within directories and archives; `.` if it is in neither.
    """

    file: IO[bytes]
    format_name: str
    path: PurePosixPath


def identify_format(data: bytes) -> str:
    """Return `text`, a format in `_BINARY_FORMATS`, or else the media type of `data`."""
    if data.startswith(ARROW_STREAM_MARKER):
        return "arrow"
    return _detect_format(data[:_HEAD_SIZE])


@lru_cache(64)  # A body is identified when it is queued, and again when it is decoded.
def _detect_format(head: bytes) -> str:
    content = detect_content(head)
    media_type = content["mime_type"] or _UNKNOWN_TYPE
    if content["encoding"] or media_type == _UNKNOWN_TYPE:
        return "text"
    return _BINARY_FORMATS.get(media_type, media_type)


def iter_parts(
    file: IO[bytes], path: PurePosixPath, budget: limits.Budget | None, depth: int = 0
) -> Iterator[Part]:
    """Yield the non-empty parts of `file`. Each is valid until the next is requested."""
    if not (head := _peek_head(file)):
        return
    format_name = identify_format(head)
    if format_name == "text":
        yield Part(file, format_name, path)
        return
    if format_name not in _BINARY_FORMATS.values():
        raise Invalid(
            f"{path.name or 'the input'!s:.80} is binary data ({format_name}); "
            "save it as CSV, JSON, xlsx, Parquet or Arrow"
        )
    if depth > _MAX_DEPTH:
        raise Invalid(f"the input is compressed or archived more than {_MAX_DEPTH} times")
    with ExitStack() as stack:
        if format_name == "compressed":
            stream = stack.enter_context(open_compressed(file, budget, depth))
            yield from iter_parts(stream, path, budget, depth + 1)
            return
        if not file.seekable():  # Seeking in a compressed stream would decompress it each time.
            copy = stack.enter_context(SpooledTemporaryFile(limits.MAX_BODY_BYTES))
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            file = copy
        if format_name in ("zip", "tar"):
            yield from _iter_archive_parts(file, format_name, path, budget, depth)
        else:
            yield Part(file, format_name, path)


def _peek_head(file: IO[bytes]) -> bytes:
    if not file.seekable():
        return cast(io.BufferedReader, file).peek(_HEAD_SIZE)
    head = file.read(_HEAD_SIZE)
    file.seek(0)
    return head


def open_compressed(file: IO[bytes], budget: limits.Budget | None, depth: int = 0) -> IO[bytes]:
    # Wrapping `file` hides its name, which `xopen` would trust over its content.
    source = io.BufferedReader(_UnpackedStream(file, None, depth))
    return io.BufferedReader(_UnpackedStream(xopen(source, "rb", threads=0), budget, depth))


def _iter_archive_parts(
    file: IO[bytes], format_name: str, path: PurePosixPath, budget: limits.Budget | None, depth: int
) -> Iterator[Part]:
    with translate_library_errors(f"{format_name} archive"):
        openers = _list_zip_members(file) if format_name == "zip" else _list_tar_members(file)
    if budget:
        budget.add_parts(len(openers))

    def open_stream(name: str) -> IO[bytes]:
        with translate_library_errors(f"{format_name} archive"):
            return io.BufferedReader(_UnpackedStream(openers[name](), budget, depth))

    if format_name == "zip" and "xl/workbook.xml" in openers:
        for name in openers if budget else ():
            xml = open_stream(name).read()
            limits.enforce_element_limit(xml.count(b"<") - xml.count(b"</"))
        yield Part(file, "workbook", path)
        return
    for name in select_part_names(openers):
        with open_stream(name) as stream:
            yield from iter_parts(stream, path / name, budget, depth + 1)


def _list_zip_members(file: IO[bytes]) -> _Openers:
    archive = zipfile.ZipFile(file)
    members = (member for member in archive.infolist() if not member.is_dir())
    return {member.filename: partial(archive.open, member) for member in members}


def _list_tar_members(file: IO[bytes]) -> _Openers:
    archive = tarfile.TarFile(fileobj=file)
    members = (member for member in archive if member.isfile())
    return cast(_Openers, {member.name: partial(archive.extractfile, member) for member in members})


def select_part_names(names: Iterable[str]) -> list[str]:
    """Sort the relative paths of data files, dropping those like `_SUCCESS` and `.part-0.crc`."""
    selected = []
    for name in names:
        components = PurePosixPath(name).parts
        if "_delta_log" in components:
            raise Invalid("a Delta Lake table keeps the files of deleted rows; export it first")
        if not any(c.startswith((".", "_")) and "=" not in c for c in components):
            selected.append(name)
    # Padding the numbers sorts `part-2` before `part-10`.
    return sorted(selected, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))


@contextmanager
def translate_library_errors(format_name: str) -> Iterator[None]:
    """Raise `Invalid` for corrupt input, whose exceptions share no base class but `Exception`."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Invalid(
            f"the input is not a valid {format_name}, or is truncated: {str(error)[:200]!r}"
        ) from None


class _UnpackedStream(io.RawIOBase):
    """A forward-only view of a stream that translates its errors and counts its bytes."""

    def __init__(self, stream: IO[bytes], budget: limits.Budget | None, depth: int) -> None:
        self._stream = stream
        self._budget = budget
        self._depth = depth

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer, /) -> int:
        view = memoryview(buffer)
        with translate_library_errors("compressed file"):
            data = self._stream.read(min(len(view), 2**18))
        if self._budget:
            self._budget.add_bytes(len(data), layer=self._depth)
        view[: len(data)] = data
        return len(data)
