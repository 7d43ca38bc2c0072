"""Sizes Parquet data by its page headers. pyarrow allocates by these, but shows only the footer."""

import pyarrow as pa
import pyarrow.parquet as pq
from thrift.protocol.TBase import TBase
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TType
from thrift.transport.TTransport import TMemoryBuffer

from calibrant.formats import limits
from calibrant.formats.containers import translate_library_errors

# Values of `PageType` in parquet.thrift.
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
#: What a page costs in the budget at least, which bounds the number of pages.
_MIN_PAGE_SIZE = 256
_MAX_HEADER_SIZE = 2**16


class _Protocol(TCompactProtocol):  # type: ignore[misc]
    """Pure Python, because the accelerated protocol can segfault on corrupt input."""

    readString = TCompactProtocol.readBinary  # Skipping a field would decode it as UTF-8.


class _Values(TBase):  # type: ignore[misc]
    """The first field of `DataPageHeader`, `DictionaryPageHeader` and `DataPageHeaderV2`."""

    thrift_spec = (None, (1, TType.I32, "count", None, None))
    count = 0


_VALUES_SPEC = [_Values, _Values.thrift_spec]


class _PageHeader(TBase):  # type: ignore[misc]
    thrift_spec = (
        None,
        (1, TType.I32, "page_type", None, None),
        (2, TType.I32, "uncompressed_size", None, None),
        (3, TType.I32, "compressed_size", None, None),
        None,
        (5, TType.STRUCT, "data", _VALUES_SPEC, None),
        None,
        (7, TType.STRUCT, "dictionary", _VALUES_SPEC, None),
        (8, TType.STRUCT, "data_v2", _VALUES_SPEC, None),
    )
    page_type = uncompressed_size = compressed_size = -1
    data = dictionary = data_v2 = _Values()


def measure_column_chunk(
    body: bytes, chunk: pq.ColumnChunkMetaData, budget: limits.Budget
) -> tuple[int, int]:
    """Add the pages of `chunk` to `budget`, and return its decompressed size and value count."""
    offset = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < offset:
        offset = chunk.dictionary_page_offset
    size = value_count = dictionary_length = 0
    while value_count < chunk.num_values:
        page, header_size = _read_page_header(body[offset : offset + _MAX_HEADER_SIZE])
        offset += header_size + page.compressed_size
        page_size = header_size + max(page.uncompressed_size, page.compressed_size, _MIN_PAGE_SIZE)
        budget.add_bytes(page_size, layer="cells")
        size += page_size
        if page.page_type == _DICTIONARY_PAGE:
            dictionary_length = max(page.dictionary.count, dictionary_length)
        elif page.page_type in (_DATA_PAGE, _DATA_PAGE_V2):
            value_count += max((page.data_v2 if page.page_type else page.data).count, 0)
    value_count = max(value_count, dictionary_length)
    budget.add_values(value_count)
    return size, value_count


def _read_page_header(data: bytes) -> tuple[_PageHeader, int]:
    """Return the header that `data` starts with, and its size."""
    page, transport = _PageHeader(), TMemoryBuffer(data)
    with translate_library_errors("Parquet file"):
        page.read(_Protocol(transport))
    if page.compressed_size < 0:
        raise pa.ArrowInvalid("a page header is corrupt")
    return page, transport.cstringio_buf.tell()
