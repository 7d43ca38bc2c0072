"""Size limits of one request. Files are read in chunks, so only `MAX_COLUMNS` applies to them."""

from calibrant.errors import TooLarge

MAX_BODY_BYTES = 16 * 2**20
MAX_ROWS = 200_000
#: Rows times the numbers in each row's prediction.
MAX_NUMBERS = 2_000_000
MAX_COLUMNS = 4_096
#: Files in an archive.
MAX_PARTS = 1_024
#: XML elements in one file of a workbook. A cell takes two, or three if it has a formula.
MAX_ELEMENTS = 1_000_000
#: The metadata of a Parquet body, which take up to 200 times as much once decoded.
MAX_FOOTER_BYTES = 2 * 2**20
#: Columns once their dictionaries, runs and views are expanded. It admits `MAX_ROWS` keys of
#: `MAX_TEXT_BYTES` each.
MAX_EXPANDED_BYTES = 4 * MAX_BODY_BYTES


class Budget:
    """Running totals over the parts and the columns of one body. Raises `TooLarge` at a limit."""

    __slots__ = ("_expanded_size", "_part_count", "_sizes", "_value_count")

    def __init__(self) -> None:
        self._sizes: dict[int | str, int] = {}
        self._expanded_size = self._part_count = self._value_count = 0

    def add_bytes(self, count: int, *, layer: int | str) -> None:
        """Count unpacked bytes. Each `layer` of nesting holds the same data, so has its own sum."""
        self._sizes[layer] = size = self._sizes.get(layer, 0) + count
        enforce_byte_limit(size)

    def add_expanded_bytes(self, count: int) -> None:
        self._expanded_size += count
        if self._expanded_size > MAX_EXPANDED_BYTES:
            raise TooLarge("the columns exceed 64 MiB once they are decoded; send smaller batches")

    def add_parts(self, count: int) -> None:
        self._part_count += count
        if self._part_count > MAX_PARTS:
            raise TooLarge(f"the archive exceeds {MAX_PARTS:,} files; send smaller batches")

    def add_values(self, count: int) -> None:
        self._value_count += count
        enforce_number_limit(self._value_count // 2)  # halved, because keys and times count too


def enforce_byte_limit(count: int) -> None:
    if count > MAX_BODY_BYTES:
        raise TooLarge("the body exceeds 16 MiB after decompression; send smaller batches")


def enforce_row_limit(count: int) -> None:
    if count > MAX_ROWS:
        raise TooLarge(f"the request exceeds {MAX_ROWS:,} rows; send smaller batches")


def enforce_number_limit(count: int) -> None:
    if count > MAX_NUMBERS:
        raise TooLarge(f"the request exceeds {MAX_NUMBERS:,} numbers; send smaller batches")


def enforce_element_limit(count: int) -> None:
    if count > MAX_ELEMENTS:
        raise TooLarge(f"the workbook exceeds {MAX_ELEMENTS:,} XML elements; send it as CSV")


def enforce_footer_limit(count: int) -> None:
    if count > MAX_FOOTER_BYTES:
        raise TooLarge("the Parquet footer exceeds 2 MiB; write fewer columns or row groups")


def enforce_column_limit(count: int) -> None:
    if count > MAX_COLUMNS:
        raise TooLarge(
            f"the table exceeds {MAX_COLUMNS:,} columns; if its newlines were stripped, "
            "use curl --data-binary instead of -d"
        )
