import json
import random
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from calibrant import formats
from calibrant.engine.rows import Layout
from calibrant.errors import Invalid, Refusal, Unsupported
from calibrant.formats.batches import concatenate_rows
from calibrant.settings import Settings
from tests.support.tables import (
    ARROW,
    JSON,
    PARQUET,
    WRITERS,
    decode_body,
    rows_to_dict,
    write_arrow,
    write_parquet,
)

BINARY = Layout("binary", 1)


def test_form_content_type_is_decoded_as_json():
    assert len(decode_body({"prob": 0.5}, "application/x-www-form-urlencoded").rows) == 1


@pytest.mark.parametrize(("content_type", "encoding"), [("image/png", None), (JSON, "br")])
def test_unsupported_content_type_or_encoding_is_rejected(content_type, encoding):
    with pytest.raises(Unsupported):
        decode_body({"prob": 0.5}, content_type, encoding=encoding)


@pytest.mark.parametrize(
    "body", ["", "0.5", "[0.5]", '{"prob": 0.5', "[" * 100_000, b"\xff", b"\x1f\x8b\x08"]
)
def test_malformed_or_non_row_json_is_rejected(body):
    with pytest.raises(Invalid):
        decode_body(body)


@pytest.mark.parametrize("body", [{"prob": [0.2, 0.8]}, {"prob": [0.2, 0.8], "outcome": 1}])
def test_list_in_scalar_column_is_not_decoded_as_columnar(body):
    with pytest.raises(Invalid, match="column 'prob'"):
        decode_body(body)


def test_single_row_with_lists_is_distinguished_from_columnar():
    assert len(decode_body({"probs": [0.2, 0.8], "features": [1, 2]}).rows) == 1
    assert len(decode_body({"probs": [[0.2, 0.8]] * 3, "outcome": [0, 1, 1]}).rows) == 3


def test_cached_decoder_neither_drops_nor_adds_columns():
    first = {"logit": 1, "id": 1}
    decode_body([first, first])
    rows, request = decode_body([first, {"logit": 0.5, "id": "a", "outcome": 1, "note": "x"}])
    assert (rows_to_dict(rows)["outcome"], request.ignored_columns) == ([None, 1], ("note",))
    rows, request = decode_body([first, {"logit": 2, "id": 2**60 + 1}])
    assert (rows_to_dict(rows)["id"], request.ignored_columns) == (["1", str(2**60 + 1)], ())


@pytest.mark.parametrize("name", ['a"b', "a\\b", "\n", "}"])
def test_ignored_column_name_may_contain_special_characters(name):
    for _ in range(2):
        assert len(decode_body([{"prob": 0.5, name: 1}] * 2).rows) == 2


def test_csv_with_form_content_type_suggests_text_csv():
    with pytest.raises(Invalid, match="text/csv"):
        decode_body("prob\n0.5", "application/x-www-form-urlencoded")


def test_ndjson_error_reports_line_number():
    with pytest.raises(Invalid, match=r"row 1, column 'prob'.*line 3"):
        decode_body('{"prob": 0.5}\n\n{"prob": 5}\n')
    with pytest.raises(Invalid, match="line 3"):
        decode_body('{"prob": 0.5}\n\n{"prob": \n')


def test_ndjson_line_that_is_not_an_object_can_be_skipped():
    body = '{"prob": 0.1}\nWARNING: retrying\n3\n{"prob": 0.2}\n{"prob": 0.'
    with pytest.raises(Invalid, match=r"row 1: .*not a valid JSON object \(line 2\)"):
        decode_body(body)
    rows, request = decode_body(body, skip_invalid=True)
    assert (rows.values.tolist(), request.skipped) == ([[0.1], [0.2]], (1, 2, 4))


@pytest.mark.parametrize(
    ("content_type", "write"), [(ARROW, write_arrow), (PARQUET, write_parquet)]
)
def test_arrow_types_are_normalized(content_type, write):
    table = pa.table(
        {
            "logits": pa.array([[1, 2, 3], [4, 5, 6]], pa.list_(pa.float32(), 3)),
            "source": pa.array(["a", None]).dictionary_encode(),
            "id": pa.array(["x", "y"], pa.string_view()),
            "event": pa.array(["e", "f"], pa.large_string()),
            "horizon": pa.array([1, 2], pa.uint8()),
            "outcome": pa.array([Decimal("2.0"), None]),
            "segment": pa.nulls(2),
            "extra": [{"a": [1]}, None],
        }
    )
    actual = rows_to_dict(
        decode_body(write(pa.concat_tables([table, table[1:]])), content_type).rows
    )
    assert actual["values"] == [[1, 2, 3], [4, 5, 6], [4, 5, 6]]
    assert actual["outcome"] == [2, None, None]
    keys = [actual[name][0] for name in ("source", "id", "event", "horizon", "segment")]
    assert keys == ["a", "x", "e", "1", None]


def test_parquet_with_delta_encoded_text():
    table = pa.table({"prob": [0.5, 0.5], "id": ["aa", "ab"]})
    body = write_parquet(table, use_dictionary=False, column_encoding={"id": "DELTA_BYTE_ARRAY"})
    assert rows_to_dict(decode_body(body, PARQUET).rows)["id"] == ["aa", "ab"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_corrupt_body_raises_only_refusal(suffix):
    content_type, write = WRITERS[suffix]
    table = pa.table({"ts": ["2024-03-14"] * 3, "id": list("abc"), "prob": [0.1, 0.2, 0.3]})
    body, rng, refusal_count = write(table), random.Random(1), 0
    for _ in range(300):
        corrupted = bytearray(body[: rng.choice([len(body), rng.randrange(1, len(body))])])
        corrupted[rng.randrange(len(corrupted))] = rng.randrange(256)
        try:
            decode_body(bytes(corrupted), content_type)
        except Refusal:
            refusal_count += 1
    assert refusal_count > 100


@pytest.mark.parametrize("batch_count", [1, 2])
@pytest.mark.parametrize("suffix", ["arrows", "feather"])
def test_corrupt_dictionary_does_not_crash_the_process(suffix, batch_count):
    content_type, write = WRITERS[suffix]
    table = pa.table({"prob": [0.5] * 3, "id": pa.array(list("abc")).dictionary_encode()})
    body = write(pa.concat_tables([table] * batch_count))
    for index in range(len(body)):
        with suppress(Refusal):
            decode_body(body[:index] + b"\x7f" + body[index + 1 :], content_type)


COLUMN_NAMES = ["prob", "logits", "mean", "std", "outcome", "ts", "id", "event", "end", "other"]
SCALARS = st.one_of(
    st.sampled_from([None, True, 0, 1, 0.5, 1.7e9, "0,5", "1,234", "13/02/2024", "01/02/2024"]),
    st.integers(),
    st.floats(),
    st.text(max_size=3),
)
CELLS = SCALARS | st.lists(SCALARS, max_size=3) | st.just({"a": 1})
ROWS = st.dictionaries(st.sampled_from(COLUMN_NAMES), CELLS, max_size=2).map(
    lambda row: {"prob": 1} | row
)


@hypothesis_settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(ROWS, min_size=1, max_size=4))
def test_skip_invalid_returns_finite_rows_deterministically(body):
    rows, request = decode_body(body, skip_invalid=True)
    assert len(rows) + len(request.skipped) == len(body)
    assert np.isfinite(rows.values).all()
    assert rows_to_dict(decode_body(body, skip_invalid=True).rows) == rows_to_dict(rows)


@hypothesis_settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(ROWS | st.lists(ROWS, max_size=2), min_size=1, max_size=3))
def test_combined_decoding_equals_separate_decoding(documents):
    bodies = [json.dumps(document).encode() for document in documents]
    combined = formats.decode_requests(
        bodies, kind="predictions", settings=Settings(), layout=BINARY
    )
    separate = None
    with suppress(Invalid):
        separate = [decode_body(body, layout=BINARY) for body in bodies]
    assert separate or not combined
    if combined:
        assert rows_to_dict(combined[0]) == rows_to_dict(
            concatenate_rows([rows for rows, _ in separate])
        )
        assert combined[1] == [request for _, request in separate]


def test_compatible_bodies_are_decoded_together():
    bodies = [b'{"prob": 0.1, "note": 1}', b'[{"prob": 0.2, "id": 7}, {"prob": 0.3}]']
    rows, requests = formats.decode_requests(
        bodies, kind="predictions", settings=Settings(), layout=BINARY
    )
    assert rows_to_dict(rows)["id"] == [None, "7", None]
    assert [(item.row_count, item.ignored_columns) for item in requests] == [
        (1, ("note",)),
        (2, ()),
    ]
