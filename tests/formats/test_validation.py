"""Row validation, which is the same for every format."""

import gzip
import math

import pyarrow as pa
import pytest

from calibrant.engine.rows import Layout
from calibrant.errors import Invalid
from tests.support.tables import ARROW, CSV, WRITERS, decode_body, rows_to_dict, write_arrow

BINARY = Layout("binary", 1)
CLASSES = {"classes": ["ok", "fault"]}


def capture_error(body, *args, **options):
    with pytest.raises(Invalid) as raised:
        decode_body(body, *args, **options)
    return raised.value


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_decodes_to_the_same_rows(suffix, is_gzipped):
    table = pa.table(
        {
            "ts": ["2024-03-14T10:00:00Z", None, "2024-03-14T11:00:00.25+01:00"],
            "id": ["007", "7", None],
            "horizon": [1, None, 24],
            "prob": [0.25, 1.0, 0.0],
            "outcome": ["fault", None, "ok"],
            "end": [None, True, False],
            "note": ["a", "b", "c"],
        }
    )
    content_type, write = WRITERS[suffix]
    body = gzip.compress(write(table)) if is_gzipped else write(table)
    for _ in range(2):  # for JSON, the second iteration uses the cached typed decoder
        rows, request = decode_body(body, content_type, settings=CLASSES)
        assert rows_to_dict(rows) == {
            "values": [[0.25], [1.0], [0.0]],
            "is_logit": [False] * 3,
            "outcome": [1, None, 0],
            "ts": [1710410400, None, 1710410400.25],
            "end": [False, True, False],
            "id": ["007", "7", None],
            "horizon": ["1", None, "24"],
            **{name: [None] * 3 for name in ("source", "event", "segment")},
        }
        assert (rows.layout, request.row_count, request.ignored_columns) == (BINARY, 3, ("note",))
        for array in (rows.values, rows.outcome, rows.ts, rows.end, rows.id.data, rows.id.offsets):
            assert array.flags.writeable
            assert array.flags.c_contiguous


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("valid_row", "column", "invalid_cell"),
    [
        ({"prob": 0.5}, "prob", math.nan),
        ({"prob": 0.5}, "prob", math.inf),
        ({"prob": 0.5}, "prob", 1.01),
        ({"prob": 0.5}, "prob", -0.01),
        ({"prob": 0.5}, "prob", None),
        ({"prob": 0.5, "outcome": 1.0}, "outcome", 2.0),
        ({"prob": 0.5, "outcome": 1.0}, "outcome", 0.5),
        ({"prob": 0.5, "outcome": 1.0}, "outcome", math.inf),
        ({"prob": 0.5, "id": "a"}, "id", "é" * 129),
        ({"prob": 0.5, "ts": 1.7e9}, "ts", 1.7e11),
        ({"prob": 0.5, "end": 1}, "end", 2),
        ({"mean": 1.0, "std": 1.0}, "std", -1.0),
        ({"mean": 1.0, "std": 1.0}, "std", math.inf),
        ({"mean": 1.0, "std": 1.0}, "std", None),
        ({"mean": 1.0, "std": 1.0}, "mean", 1e101),
        ({"point": 1.0, "outcome": 1.0}, "outcome", -1e101),
        ({"lower": 1.0, "upper": 2.0}, "upper", 0.5),
        ({"q_0.1": 1.0, "q_0.9": 2.0}, "q_0.9", -math.inf),
        ({"q_0.1": 1.0, "q_0.5": 2.0}, "q_0.5", math.inf),
        ({"lower": 1.0, "upper": 2.0}, "lower", math.inf),
    ],
)
def test_invalid_row_is_reported_or_skipped(suffix, valid_row, column, invalid_cell):
    content_type, write = WRITERS[suffix]
    body = write(
        pa.Table.from_pylist(
            [row | {"n": 1} for row in (valid_row, valid_row | {column: invalid_cell}, valid_row)]
        )
    )
    error = capture_error(body, content_type)
    assert (error.row, error.column, error.status) == (1, column, 422)

    rows, request = decode_body(body, content_type, skip_invalid=True)
    assert (len(rows), request.row_count, request.skipped) == (2, 2, (1,))
    assert request.errors == ({"row": 1, "column": column, "detail": error.detail},)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    "row",
    [
        {"mean": 1.0, "std": 0.0},
        {"lower": -math.inf, "upper": math.inf},
        {"q_0.1": -math.inf, "q_0.5": 2.0, "q_0.9": math.inf},
        {"q_0.1": 3.0, "q_0.9": 2.0},
    ],
)
def test_zero_std_unbounded_sides_and_crossed_quantiles_are_accepted(suffix, row):
    content_type, write = WRITERS[suffix]
    rows, _ = decode_body(write(pa.Table.from_pylist([row])), content_type)
    assert rows.values.tolist() == [list(row.values())]


@pytest.mark.parametrize("cell", ["NaN", '"NaN"', "1e999", "true", "[0.5]", "{}", '"high"'])
def test_non_probability_is_rejected_in_single_row_and_list(cell):
    decode_body('[{"prob": 0.5}]')
    for body, row in ((f'{{"prob": {cell}}}', 0), (f'[{{"prob": 0.5}}, {{"prob": {cell}}}]', 1)):
        error = capture_error(body)
        assert (error.row, error.column) == (row, "prob")


@pytest.mark.parametrize(
    ("row", "layout", "values"),
    [
        ({"logit": -2}, BINARY, [-2]),
        ({"probs": [0.9, 0.1]}, BINARY, [0.1]),
        ({"logits": [1000, 998]}, BINARY, [-2]),
        ({"prob_1": 0.25, "prob_0": 0.75}, BINARY, [0.25]),
        ({"logit_2": 3, "logit_0": 1, "logit_1": 2}, Layout("multiclass", 3), [1, 2, 3]),
        ({"probs": [0.2, 0.2, 0.6]}, Layout("multiclass", 3), [0.2, 0.2, 0.6]),
        ({"probs": "[0.25 0.25 0.5]"}, Layout("multiclass", 3), [0.25, 0.25, 0.5]),
        ({"std": 2, "mean": -1}, Layout("gaussian", 2), [-1, 2]),
        ({"q_0.9": 3, "q_0.10": 1}, Layout("quantile", 2, (0.1, 0.9)), [1, 3]),
        ({"q_0.10000000149011612": 1, "q_1e-05": 0}, Layout("quantile", 2, (1e-5, 0.1)), [0, 1]),
        ({"lower": 1, "upper": 1}, Layout("interval", 2), [1, 1]),
        ({" Point ": "4.5"}, Layout("point", 1), [4.5]),
    ],
)
def test_column_names_determine_layout(row, layout, values):
    rows, _ = decode_body(row)
    assert (rows.layout, rows.values.tolist()) == (layout, [values])
    assert rows.is_logit[0] == next(iter(row)).startswith("logit")


def test_prediction_groups_of_one_layout_may_be_mixed():
    rows, request = decode_body([{"prob": 0.5}, {"logit": 3}, {"probs": [0.25, 0.75]}])
    assert rows.values.tolist() == [[0.5], [3], [0.75]]
    assert rows.is_logit.tolist() == [False, True, False]
    assert request.as_list


def test_two_predictions_in_a_row_require_columns_setting():
    row = {"prob": 0.9, "logit": 1.0}
    assert "`columns`" in capture_error(row).detail
    rows, request = decode_body(row, settings={"columns": {"logit": "logit"}})
    assert (rows.values.tolist(), request.ignored_columns) == ([[1.0]], ("prob",))


@pytest.mark.parametrize(
    ("row", "layout"),
    [
        ({"mean": 0, "std": 1}, BINARY),
        ({"probs": [0.2, 0.3, 0.5]}, BINARY),
        ({"prob": 0.5}, Layout("multiclass", 3)),
        ({"logit_0": 1, "logit_1": 1, "logit_2": 1}, Layout("multiclass", 4)),
        ({"q_0.1": 0, "q_0.8": 1}, Layout("quantile", 2, (0.1, 0.9))),
        ({"prob_cat": 0.5, "prob_dog": 0.5}, BINARY),
    ],
)
def test_layout_mismatch_is_rejected(row, layout):
    assert capture_error(row, layout=layout).row == 0
    rows, request = decode_body(row, layout=layout, skip_invalid=True)
    assert (len(rows), rows.layout, request.skipped) == (0, None, (0,))


def test_the_first_prediction_sets_the_layout_of_a_request():
    error = capture_error([{"point": 1}, {"prob": 0.5}])
    assert (error.row, error.column) == (1, "prob")


@pytest.mark.parametrize(
    ("row", "column"),
    [({"mean": 1}, "std"), ({"logit_0": 1, "logit_2": 1}, "logit_1"), ({"score": 0.5}, None)],
)
def test_missing_prediction_error_reports_missing_column(row, column):
    assert capture_error(row).column == column


def test_rounded_probabilities_are_normalized_and_scores_rejected():
    assert decode_body({"probs": [0.33, 0.33, 0.33]}).rows.values[0] == pytest.approx([1 / 3] * 3)
    for scores in ([0.5, 0.6], [2.5, -1.5], [0, 0, 0]):
        assert "`logits`" in capture_error({"probs": scores}).detail


@pytest.mark.parametrize(
    "invalid_cell", [[0.5], [0.2, 0.3, 0.5], [0.5, None], [0.5, "x"], [True, 0], 0.5, []]
)
def test_invalid_list_error_reports_row_and_column(invalid_cell):
    error = capture_error([{"probs": [0.5, 0.5]}, {"probs": invalid_cell}])
    assert (error.row, error.column) == (1, "probs")


def test_class_columns_follow_the_declared_order():
    rows, _ = decode_body({"PROB_FAULT": 0.2, "PROB_OK": 0.8, "outcome": "ok"}, settings=CLASSES)
    assert (rows.values.tolist(), rows.outcome.tolist(), rows.classes) == ([[0.2]], [0], None)


def test_new_monitor_infers_classes_from_column_names():
    rows, _ = decode_body({"prob_dog": 0.2, "prob_Cat": 0.7, "prob_ant": 0.1, "outcome": "Cat"})
    assert (rows.classes, rows.outcome.tolist()) == (("dog", "Cat", "ant"), [1])


@pytest.mark.parametrize(
    ("classes", "outcomes", "indexes"),
    [
        (None, [True, "FALSE", "1.0", 0.0, " 1 ", ""], [1, 0, 1, 0, 1, None]),
        (["ok", "fall"], ["fall", "OK", 1, True], [1, 0, 1, 1]),
        (["1", "0"], [1, "0", 1.0, "0.0"], [0, 1, 0, 1]),
        (["1", "0"], [1, 0], [0, 1]),
        (["1", "0"], [True, False], [0, 1]),
        (["10", "20"], [20, 0, 1], [1, 0, 1]),
        (["positive", "negative"], [True, 1], [0, 1]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["caf\u00e9", "tea"], ["cafe\u0301"], [0]),
    ],
)
def test_class_name_takes_precedence_over_index(classes, outcomes, indexes):
    body = [{"prob": 0.5, "outcome": outcome} for outcome in outcomes]
    assert rows_to_dict(decode_body(body, settings={"classes": classes}).rows)["outcome"] == indexes


def test_class_name_without_classes_suggests_setting():
    assert "`classes`" in capture_error({"prob": 0.5, "outcome": "fall"}).detail
    assert "`classes`" in capture_error({"id": 1, "outcome": "fall"}, kind="outcomes").detail


def test_boolean_outcome_is_rejected_for_numeric_task():
    assert capture_error({"point": 1, "outcome": True}).column == "outcome"


def test_string_and_integer_keys_are_normalized():
    ids = [7, "7", 7.0, "007", 2**70, " e\u0301 ", ""]
    rows, _ = decode_body([{"prob": 0.5, "id": item} for item in ids])
    assert rows_to_dict(rows)["id"] == ["7", "7", "7", "007", str(2**70), "\u00e9", None]


@pytest.mark.parametrize("first", ["a", 1, 1.0])
@pytest.mark.parametrize("invalid_cell", [1.5, True, [1], {"a": 1}, "\ud800", 1e20])
def test_other_key_types_are_rejected(first, invalid_cell):
    error = capture_error([{"prob": 0.5, "source": first}, {"prob": 0.5, "source": invalid_cell}])
    assert (error.row, error.column) == (1, "source")
    assert error.detail.encode()


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("kind", ["predictions", "outcomes"])
@pytest.mark.parametrize("layout", [BINARY, Layout("point", 1)])
def test_nan_is_a_missing_outcome_key_or_time(suffix, kind, layout):
    content_type, write = WRITERS[suffix]
    columns = {name: [math.nan, 1.0] for name in ("outcome", "source")} | {"ts": [math.nan, 1.7e9]}
    table = pa.table({"id": [1, 2], "prob" if layout is BINARY else "point": [1, 1], **columns})
    rows = rows_to_dict(decode_body(write(table), content_type, kind=kind, layout=layout).rows)
    assert [rows[name] for name in columns] == [[None, 1], [None, "1"], [None, 1.7e9]]


def test_log_line_type_in_event_is_refused_even_if_other_lines_are_skipped():
    lines = [{"event": "startup"}, {"event": "v2_prediction", "prob": 0.5}]
    assert "`columns: {event: null}`" in capture_error(lines, skip_invalid=True).detail
    assert "{event: null}" in capture_error({"event": "prediction_v1.2", "prob": 0.5}).detail
    for event in ("prediction-17", "unpredicted-fall"):
        assert len(decode_body({"event": event, "prob": 0.5}).rows) == 1


def test_float32_key_that_may_be_rounded_is_rejected():
    table = pa.table({"prob": [0.5], "id": pa.array([2.0**24], pa.float32())})
    assert capture_error(write_arrow(table), ARROW).column == "id"


def test_outcomes_are_parsed_without_a_layout():
    body = [{"id": 1, "outcome": True}, {"event": 2, "outcome": -2.5}, {"ts": 2e9, "outcome": "no"}]
    rows, _ = decode_body(body, kind="outcomes")
    assert (rows.layout, rows.values.shape, rows.outcome.tolist()) == (None, (3, 0), [1, -2.5, 0])


def test_an_outcome_needs_a_key_and_a_value():
    assert "`id`" in capture_error({"source": "s1", "outcome": 1}, kind="outcomes").detail
    assert capture_error({"id": "a"}, kind="outcomes").column == "outcome"
    assert decode_body({"event": "e", "end": True}, kind="outcomes").rows.end.all()


def test_mapped_columns_are_read_and_reported_by_input_name():
    settings = {"columns": {"outcome": "Label", "prob": "score"}}
    rows, request = decode_body({"score": 0.5, "label": 1, "outcome": "x"}, settings=settings)
    assert (rows.outcome.tolist(), request.ignored_columns) == ([1], ("outcome",))
    assert capture_error({"score": 2}, settings=settings).column == "score"
    assert len(decode_body({"prob": 0.5}, settings=settings).rows) == 1


def test_duplicate_column_is_rejected():
    assert "more than one" in capture_error("prob,outcome,Outcome\n0.5,1,0\n", CSV).detail


def test_first_invalid_row_is_reported():
    error = capture_error([{"prob": 0.5}, {"prob": 0.5, "ts": "soon"}, {"prob": 7}])
    assert (error.row, error.column) == (1, "ts")
    assert "'soon'" in error.detail
