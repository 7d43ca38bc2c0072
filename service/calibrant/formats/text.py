"""Converts a stream of bytes to chunks of text that end at a row boundary."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

lazy import chardet

from calibrant.errors import Invalid, TooLarge, Unsupported
from calibrant.formats import limits

#: Unrestricted detection would choose among similar code pages on the evidence of one letter.
_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
DEFAULT_CHARSET = "windows-1252"

#: A UTF-8 letter of Western Europe, which Windows-1252 would show as "Ã" and a symbol.
_UTF8_LETTER = re.compile(rb"\xc3[\x80-\xbf]")
#: A quote that is still open after this many characters is a literal character.
_MAX_QUOTED_LENGTH = 2**20


def detect_content(data: bytes, charset: str = DEFAULT_CHARSET) -> chardet.DetectionDict:
    """Return the media type of `data`, and its encoding: Unicode, `charset`, or None if binary."""
    encodings = (*_UNICODE_ENCODINGS, charset)
    try:
        return chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=encodings, no_match_encoding=None
        )
    except ValueError:
        raise Unsupported(f"charset {charset[:40]!r} is unknown; send UTF-8") from None


def iter_text_blocks(file: IO[bytes], block_size: int, charset: str) -> Iterator[str]:
    """Decode `file`, removing byte-order marks and translating line endings to newlines.

    ASCII reads the same in every candidate, so the first block with another byte sets the encoding.
    """
    encoding = "ascii"
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        while block := file.read(block_size) + file.readline(block_size):
            if encoding == "ascii":
                encoding = detect_content(block, charset)["encoding"] or "utf-8"
                decoder = codecs.getincrementaldecoder(encoding)()
            if encoding.lower() == DEFAULT_CHARSET and _UTF8_LETTER.search(block):
                raise Invalid("the text mixes UTF-8 with another encoding; save all of it as UTF-8")
            yield newlines.decode(decoder.decode(block)).replace("\ufeff", "")
        decoder.decode(b"", final=True)
    except UnicodeError:
        raise Invalid(f"the text is not valid {encoding} throughout; save it as UTF-8") from None


def align_blocks(blocks: Iterator[str], *, has_quoted_newlines: bool = False) -> Iterator[str]:
    """Regroup `blocks` into one or more chunks of complete rows."""
    pending = next(blocks, "")
    for block in blocks:
        end = pending.rfind("\n") + 1
        if has_quoted_newlines and '"' in pending:
            end = _find_unquoted_line_end(pending, end)
        if end:
            yield pending[:end]
        elif len(pending) > limits.MAX_BODY_BYTES:
            raise TooLarge("a line exceeds 16 MiB; write each row on a line of its own")
        pending = pending[end:] + block
    yield pending


def _find_unquoted_line_end(text: str, last_line_end: int) -> int:
    """Return the end of the last line of `text` that leaves no quote open."""
    end = last_line_end
    quote_count = text.count('"', 0, end)
    while quote_count % 2:
        start = text.rfind("\n", 0, text.rfind('"', 0, end)) + 1
        if last_line_end - start > _MAX_QUOTED_LENGTH:
            return last_line_end
        quote_count -= text.count('"', start, end)
        end = start
    return end
