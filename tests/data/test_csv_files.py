import numpy as np
import pytest
from pydantic import ValidationError

from qonnx_tools.data import DataSource, open_samples
from qonnx_tools.data.paths import native_path
from qonnx_tools.errors import QonnxError

ROWS = "0.5,-1,1013.25\n1e-3,2,7\n"
VALUES = np.float32([[0.5, -1, 1013.25], [1e-3, 2, 7]])


@pytest.fixture
def csv(tmp_path):
    def write(text, name="données 1.CSV"):
        (path := tmp_path / native_path(name)).write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        "\ufeff" + ROWS.replace("\n", "\r\n"),
        "x,y,z\n" + ROWS,
        "# x,y,z\n" + ROWS + "# end\n",
        "Logger export,,\nRate,50\n\nx,y,z\n,,\n" + ROWS + "\n\n",
        ROWS.replace(",", ";"),
        ROWS.replace(",", ";").replace(".", ","),
        ROWS.replace(",", "\t"),
        ROWS.replace(",", "  "),
        ROWS.replace(",", " , ").replace("\n", ",\n"),
        '"0,5","-1","1013,25"\n"0,001","2","7"\n',
        "x,y,p\ng,-,hPa\n" + ROWS,
        '0.5,-1,"1,013.25"\n0.001,2,7\n',
        "0,5;-1;1.013,25\n0,001;2;7\n",
        "0,5;-1;1\N{NO-BREAK SPACE}013,25\n0,001;2;7\n",
        ",0,1,2\n0,0.5,-1,1013.25\n1,0.001,2,7\n",
    ],
)
def test_ordinary_spellings_give_the_same_rows(csv, read, text):
    np.testing.assert_array_equal(read(csv(text), (1, 3))[1], VALUES)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Label,a,b,c\nwalk,0.5,-1,1013.25\nrun,1e-3,2,7", {}),
        ("a,b,c,kind\n0.5,-1,1013.25,1\n1e-3,2,7,0", {"labels": "Kind"}),
        ("0.5,-1,1013.25,a\n1e-3,2,7,b", {"labels": -1, "classes": ["b", "a"]}),
        ("time,c,b,a,class\n9:00,1013.25,-1,0.5,1\n9:01,7,2,1e-3,0", {"columns": ["a", "b", "c"]}),
    ],
)
def test_labels_and_columns(csv, read, text, options):
    samples, values = read(csv(text), (1, 3), **options)
    np.testing.assert_array_equal(values, VALUES)
    assert samples.labels.tolist() == [1, 0]


def test_a_sample_is_a_row_or_the_whole_file(csv, read):
    assert read(csv(ROWS), (1, 2, 3))[1].shape == (1, 2, 3)
    np.testing.assert_array_equal(read(csv("1,2,3,4\n5,6,7,8"), (1, 2, 2))[1], np.arange(1, 9).reshape(2, 2, 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROWS + "1,2\n" + ROWS, ":3: has 2 values, but other rows have 3"),
        ("1,2\n" + ROWS, ":1: has 2 values"),
        ("O.5,1,2\n" + ROWS, ':1: "O.5" is not a number'),
        ("#DIV/0!,1,2\n" + ROWS, ':1: "#DIV/0!" is not a number'),
        (ROWS + "1,,2\n", ":3: a value is missing"),
        ("1,234;5;6\n", ':1: "1,234" is not a number with the decimal mark'),
        ("0,1,2\n" + ROWS, ":1: 0, 1, 2... may be column names or data"),
        ("x,y,z,label\nn/a,n/a,,run\n1,2,3,run", ":2: a value is missing"),
        ('"1,013.25",2,3\n"0,5",2,3\n', ':2: "0,5" is not a number with the decimal mark'),
        ("x,y,z\n", "no rows of numbers"),
        ("1,2,3,4\n", 'Name a column with "labels"'),
        ("a,b,c,label\n1,2,3,Run\n1,2,3,run", "look like one class"),
        (ROWS.encode("utf-16"), "not UTF-8"),
    ],
)
def test_doubtful_files_are_refused_with_line_and_cause(csv, read, text, message):
    with pytest.raises(QonnxError, match=message):
        read(csv(text), (1, 3))


def test_files_of_a_folder_are_matched_by_their_column_names(csv, read, tmp_path):
    csv("1,2,3", "0.csv")
    csv("a,b,c\n1,2,3", "1.csv")
    csv("C, b, a\n3,2,1", "2.txt")
    assert read(tmp_path, (1, 3))[1].tolist() == [[1, 2, 3]] * 3
    with pytest.raises(QonnxError, match=r'another order .* `columns: \["a", "b", "c"\]`'):
        read(tmp_path, (1, 3), columns=[0, 1, 2])


@pytest.fixture
def after(csv, model_of):
    """Opens evaluation data after calibration data whose columns x, y and z hold 1, 2 and 3."""

    def after(text, **options):
        model = model_of(data=(1, 3))
        source = DataSource(path=csv("z,time,x,y\n3,9:00,1,2", "first.csv"), columns=["x", "y", "z"])
        return open_samples(DataSource(path=csv(text), **options), model, like=open_samples(source, model))

    return after


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("y,label,Z,x\n2,0,3,1", {}),
        (",z,y,x\n0,3,2,1", {}),
        ("1,2,3", {}),
        ("0,1,2\n1,2,3", {"header": True}),
        ("w,v,u\n3,2,1", {"columns": ["u", "v", "w"]}),
    ],
)
def test_evaluation_columns_follow_those_of_the_calibration(after, text, options):
    samples = after(text, **options)
    assert [feed["data"].tolist() for feed in samples] == [[[1, 2, 3]]]
    assert not samples.warnings


def test_a_column_that_the_calibration_lacks_is_left_out_and_named(after):
    samples = after("z,temperature,y,x\n3,20,2,1")
    assert next(iter(samples))["data"].tolist() == [[1, 2, 3]]
    assert '"temperature"' in samples.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [("x,y,temperature\n1,2,20", r'lacks columns that .*first\.csv has: "z"'), ("x,z,y,z\n1,3,2,4", 'called "z"')],
)
def test_columns_that_cannot_be_matched_are_refused(after, text, message):
    with pytest.raises(QonnxError, match=message):
        after(text)


def test_a_column_of_labels_that_is_empty_is_named(csv, read):
    samples, _ = read(csv("a,b,c,label\n" + ROWS.replace("\n", ",\n")), (1, 3))
    assert samples.labels is None
    assert '"label"' in samples.warnings[0]


def test_an_accent_may_be_stored_apart_from_its_letter(csv, read):
    path = csv("a,label\n1,caf\u00e9\n2,cafe\u0301\n3,tea")
    assert read(path, (1, 1))[0].labels.tolist() == [0, 0, 1]
    assert read(path, (1, 1), classes=["tea", "caf\u00e9"])[0].labels.tolist() == [1, 1, 0]


def table_text(rows):
    return "".join(",".join(f"{value:g}" for value in row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "names",
    [[0, 1], [1, 2, 3], range(1, 40), range(400, 700, 50), [450, 500, 570], np.geomspace(0.1, 0.9, 12).round(3)],
)
def test_numbers_that_may_name_the_columns_are_asked_about(csv, read, names):
    values = np.random.default_rng(0).uniform(size=(20, len(names))).round(3)
    path = csv(table_text([names, *values]))
    with pytest.raises(QonnxError, match=r':1: .* may be column names or data\. Set "header"'):
        read(path, (1, len(names)))
    np.testing.assert_allclose(read(path, (1, len(names)), header=True)[1], values, rtol=1e-6)
    assert len(read(path, (1, len(names)), header=False)[0]) == 21


@pytest.mark.parametrize("width", [2, 3, 6, 12])
def test_the_first_rows_of_sensor_logs_are_not_doubted(csv, read, tmp_path, width):
    logs = np.random.default_rng(0).integers(-30, 30, (100, 10, width))
    for number, log in enumerate(logs):
        csv(table_text(log), f"{number}.csv")
    np.testing.assert_array_equal(read(tmp_path, (1, 10, width))[1], logs)


@pytest.mark.parametrize("delimiter", [":", "\t", " ", "\N{BROKEN BAR}"])
def test_a_stated_delimiter_parts_the_cells(csv, read, delimiter):
    path = csv(("x,y,z\n" + ROWS).replace(",", delimiter))
    np.testing.assert_array_equal(read(path, (1, 3), delimiter=delimiter)[1], VALUES)


def test_a_stated_delimiter_overrules_what_most_rows_hold(csv, read):
    assert read(csv("0,5\n1,25\n"), (1, 1), delimiter=";")[1].tolist() == [[0.5], [1.25]]
    samples, values = read(csv("1,2,up;left\n3,4,down;left\n"), (1, 2), delimiter=",", labels=-1)
    assert values.tolist() == [[1, 2], [3, 4]]
    assert samples.class_names == ("down;left", "up;left")


def test_an_unusual_delimiter_is_not_guessed(csv, read):
    with pytest.raises(QonnxError, match='with "delimiter"'):
        read(csv(ROWS.replace(",", ":")), (1, 3))


@pytest.mark.parametrize("delimiter", ["", "::", "\\t", '"', "\n"])
def test_a_delimiter_is_one_character(delimiter):
    with pytest.raises(ValidationError, match="give one character"):
        DataSource(path="data.csv", delimiter=delimiter)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("label,note,2nd axis,y\n0,a,1,2\n1,b,3,4\n", {}),
        ("first,second\n1,2\n3,4\n", {"keys": {"y": "second", "_2nd_axis": "first"}}),
        ("1.5,1,2\n1.5,3,4\n", {"columns": [2, 1]}),
    ],
)
def test_each_column_may_feed_an_input_of_its_own(csv, model_of, text, options):
    samples = open_samples(DataSource(path=csv(text), **options), model_of(y=("N", 1), _2nd_axis=("N", 1)))
    assert [(feed["y"].item(), feed["_2nd_axis"].item()) for feed in samples] == [(2, 1), (4, 3)]


@pytest.mark.parametrize(("options", "message"), [({}, 'no column for the input "b"'), ({"columns": [0]}, "each of")])
def test_an_input_without_a_column_is_named(csv, model_of, options, message):
    with pytest.raises(QonnxError, match=message):
        open_samples(DataSource(path=csv("a,c\n1,2\n"), **options), model_of(a=("N", 1), b=("N", 1)))


@pytest.mark.parametrize("text", ["dropped,kept\n,1\n7,2\n", "1\n2\n"])
def test_the_only_column_that_a_model_uses_is_found(csv, model_of, text):
    samples = open_samples(csv(text), model_of(dropped=("N", 1), kept=("N", 1)), unused=["dropped"])
    assert [feed["kept"].item() for feed in samples] == [1, 2]
