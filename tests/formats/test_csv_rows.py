"""CSV dialects decode to the same rows as clean CSV, or raise an error that states the cause."""

import pytest

from calibrant.errors import Invalid
from tests.support.tables import CSV, decode_body, rows_to_dict

CLEAN_CSV = "id,prob,outcome\n007,0.25,1\n008,0.5,0\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ", "),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace("\n", ",\n"),
        CLEAN_CSV.replace("\n", "\n\n  \n,,\n"),
        CLEAN_CSV + ",,\n,,\n",
        CLEAN_CSV.rstrip(),
        "\ufeff" + CLEAN_CSV,
        "sep=,\n" + CLEAN_CSV,
        "Line 4; night shift\nSource,plant A\n\n" + CLEAN_CSV,
        " ID , Prob ,OUTCOME\n007,0.25,TRUE\n008,0.5,FALSE\n",
        ",id,prob,outcome\n0,007,2.5e-1,1.0\n1,008,.5,0.0\n",
        '"id", "prob", "outcome"\n"007", "0,25", "1"\n"008", "0,5", "0"\n',
        'id,prob,outcome,note\n007,0.25,1,"two\nlines, ""quoted"""\n008,0.5,0,a 5" pipe\n',
    ],
)
def test_dialect_variants_decode_to_the_same_rows(text):
    assert rows_to_dict(decode_body(text, CSV).rows) == rows_to_dict(
        decode_body(CLEAN_CSV, CSV).rows
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("Title\n\nprob,outcome\n0.5,1\n\n0.5,maybe\n", r"row 1, column 'outcome'.*\(line 6\)"),
        ('prob,note\n0.5,"a\nb"\n#DIV/0!,c\n', r"row 1, column 'prob': '#DIV/0!'.*\(line 4\)"),
        ("prob,outcome\n0.5,1\n0,5,1\n", r"row 1: .*2 cells.*\(line 3\)"),
        ("prob,outcome\n0.5,1\n0.5", r"row 1: .*2 cells"),
        ('prob,note\n0.5,"open\n0.6,b\n', r"quotes.*\(line 2\)"),
        ('point,outcome\n"1,234",1\n', "thousands or a decimal"),
        ("point;outcome\n1.234;0,5\n", "thousands or a decimal"),
        ("point;outcome\n950;1\n1.250;1\n", "row 1.*thousands or a decimal"),
        ("point\toutcome\n950\t1\n1.250\t1\n", "row 1.*thousands or a decimal"),
        ("prob,source\n0.5,café\n".encode() + b"0.5,caf\xe9\n", "mixes UTF-8"),
        ("prob,outcome\n0.5,1\noutcome,prob\n1,0.5\n", "another order"),
        ("\n", "empty"),
        (CLEAN_CSV.replace("\n", ""), "--data-binary"),
        ("prob0.250.5", "--data-binary"),
    ],
)
def test_error_reports_cause_and_location(text, expected_message):
    with pytest.raises(Invalid, match=expected_message):
        decode_body(text, CSV)


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("point;outcome\n1,234;0,5\n", [1.234, 0.5]),
        ("point;outcome\n1.234,5;-7\n", [1234.5, -7]),
        ("point;outcome\n1.234;5.678\n", [1.234, 5.678]),
        ("point\toutcome\n20.125\t21\n", [20.125, 21]),
        ("point;outcome\n1\u00a0234,5;\u22127\n", [1234.5, -7]),
        ('point,outcome\n"1,234.5","1,234,567"\n', [1234.5, 1234567]),
    ],
)
def test_decimal_and_grouping_separators_are_parsed(text, numbers):
    rows, _ = decode_body(text, CSV)
    assert [rows.values[0, 0], rows.outcome[0]] == numbers


def test_pandas_and_spreadsheet_keys_are_normalized():
    rows, _ = decode_body("id,prob\n7.0,1\n007.0,1\n7.10,1\nline\u00a04,1\n", CSV)
    assert rows_to_dict(rows)["id"] == ["7", "007.0", "7.10", "line 4"]


@pytest.mark.parametrize("label", ["123456789012", "1234567890128", "2024-01-01_run3"])
def test_index_of_labels_that_resemble_times_is_ignored(label):
    assert rows_to_dict(decode_body(f",prob\n{label},0.5\n", CSV).rows)["ts"] == [None]


def test_a_ragged_row_can_be_skipped():
    rows, request = decode_body("prob,outcome\n0.1,1\n0.2,1,9\n0.3,0\n", CSV, skip_invalid=True)
    assert (rows.values.tolist(), request.skipped) == ([[0.1], [0.3]], (1,))


@pytest.mark.parametrize("text", ["prob,outcome,note\n", "prob,outcome"])
def test_header_only_input_has_no_rows(text):
    assert len(decode_body(text, CSV).rows) == 0


def test_control_characters_do_not_make_text_binary():
    assert decode_body("id,prob\n10A\x1d21B,1\n", CSV).rows.id[0] == "10A\x1d21B"


@pytest.mark.parametrize("label", ["average", "Total", "sum"])
@pytest.mark.parametrize("column", ["source", "id", "model"])
def test_last_row_with_an_aggregate_name_is_an_ordinary_row(column, label):
    rows, _ = decode_body(f"{column},point,outcome\na,80,81\nb,80,79\n{label},160,160\n", CSV)
    assert rows.outcome.tolist() == [81, 79, 160]


def test_empty_outcome_cell_is_accepted():
    rows = decode_body("id;outcome\na;81,5\nb;\n", CSV, kind="outcomes").rows
    assert rows_to_dict(rows)["outcome"] == [81.5, None]


def test_missing_outcome_column_suggests_columns_setting():
    with pytest.raises(Invalid, match=r"Reading.*`columns`"):
        decode_body("id,Reading\na,81\n", CSV, kind="outcomes")
