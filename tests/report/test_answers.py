"""Labels and targets, from the data to the figures."""

import json

import numpy as np
import pytest

from qonnx_tools import QonnxError
from qonnx_tools.config import make_settings
from qonnx_tools.data import DataSource
from qonnx_tools.pipeline.convert import prepare
from qonnx_tools.report.classes import Classifier
from qonnx_tools.report.regression import Errors, Regressor
from tests.builder import Builder, run_onnx
from tests.projects import command, write_project

X = np.arange(8, dtype=np.float32).reshape(4, 2)


def dense(width, last="Identity", **attributes):
    b = Builder()
    return b.model(getattr(b, last)(b.Gemm(b.input(1, 2, name="x"), b.weights(2, width)), **attributes))


def prepared(model, evaluation, calibration=None):
    return prepare(model, make_settings({})[0], calibration, evaluation)


@pytest.fixture
def table(tmp_path):
    """A CSV file with two features, and these cells after them."""

    def write(header, cells, name="test.csv", **options):
        rows = [f"a,b,{header}", *(f"0.5,{index},{cell}" for index, cell in enumerate(cells))]
        (tmp_path / name).write_text("\n".join(rows), "utf-8")
        return DataSource(path=tmp_path / name, **options)

    return write


CLASSIFIERS = [dense(3), dense(3, "Softmax"), dense(3, "ArgMax", axis=1)]


@pytest.mark.parametrize("model", CLASSIFIERS)
def test_a_class_that_the_evaluation_lacks_shifts_no_numbers(table, model):
    lacking = table("label", ["walk", "idle"])
    with pytest.raises(QonnxError, match=r'2 classes, "idle", "walk", but .* chooses between 3.*`classes:`'):
        prepared(model, lacking)
    complete = table("label", ["jump", "walk", "idle"], "all.csv")
    assert prepared(model, lacking, complete).evaluation.labels.tolist() == [2, 0]
    ordered = table("label", ["jump"], "one.csv", classes=["walk", "jump", "idle"])
    assert prepared(model, lacking, ordered).evaluation.labels.tolist() == [0, 2]


@pytest.mark.parametrize(("model", "names"), [(dense(1, "Sigmoid"), ["fall"]), (dense(3), list("abcd"))])
def test_other_counts_of_names_are_refused_too(table, model, names):
    with pytest.raises(QonnxError, match="numbers are not known"):
        prepared(model, table("class", names))
    assert prepared(model, table("class", names, labels=False)).evaluation.labels is None


def test_labels_from_one_are_noticed_when_the_evaluation_lacks_the_last_class(table):
    lacking = table("label", [2, 1])
    with pytest.raises(QonnxError, match=r"all\.csv: the labels reach 3"):
        prepared(dense(3), lacking, table("label", [1, 2, 3], "all.csv"))
    listed = table("label", [1, 2, 3], "all.csv", classes=[1, 2, 3])
    assert prepared(dense(3), lacking, listed).evaluation.labels.tolist() == [1, 0]


def test_folders_of_the_first_digits_keep_their_numbers(tmp_path):
    for digit in "012":
        (tmp_path / digit).mkdir()
        np.save(tmp_path / digit / "x.npy", X[:1])
    assert prepared(dense(10), tmp_path).evaluation.labels.tolist() == [0, 1, 2]
    assert prepared(dense(10), (X, np.array(list("3210"))), tmp_path).evaluation.labels.tolist() == [3, 2, 1, 0]
    with pytest.raises(QonnxError, match="numbers are not known"):
        prepared(dense(11), tmp_path)


def test_one_hot_rows_need_a_column_for_every_class():
    with pytest.raises(QonnxError, match="one-hot labels have 2 classes"):
        prepared(dense(3), (X, np.eye(2)[[0, 1, 1, 0]]))


@pytest.mark.parametrize(
    ("width", "cells", "classes", "labels"), [(3, [3, 1], [1, 2, 3], [2, 0]), (1, [1, -1], [-1, 1], [1, 0])]
)
def test_labels_that_are_other_numbers_are_listed_as_classes(table, width, cells, classes, labels):
    with pytest.raises(QonnxError, match="the labels reach"):
        prepared(dense(width), table("label", cells))
    assert prepared(dense(width), table("label", cells, classes=classes)).evaluation.labels.tolist() == labels


@pytest.mark.parametrize("slip", ["1.5", "N/A"])
def test_a_slip_among_a_classifiers_labels_is_named(table, slip):
    with pytest.raises(QonnxError, match="sample 1 has the label"):
        prepared(dense(3, "Softmax"), table("label", [0, slip, 2]))


def test_labels_of_the_calibration_that_suit_no_output_give_no_accuracy(table):
    conversion = prepared(dense(3, "Softmax"), None, table("label", ["monday", "tuesday"]))
    names = [value.name for value in conversion.model.outputs]
    classifier = Classifier.of(conversion.model, names, conversion.context.samples, 5)
    classifier.add(np.eye(3)[:2], np.eye(3)[:2])
    assert (classifier.scores().agreement, classifier.scores().original) == (1, None)


def test_a_file_that_is_one_sample_may_repeat_its_label_in_each_row(table):
    b = Builder()
    model = b.model(b.Gemm(b.Flatten(b.input(1, 4, 2)), b.weights(8, 3)))
    assert prepared(model, table("label", [2] * 4)).evaluation.labels.tolist() == [2]


@pytest.mark.parametrize("header", ["target", "label"])
@pytest.mark.parametrize("values", [[0.5, -1.25, 3], [112, 98, 0], [-2, 0, 1]])
def test_the_values_of_a_regression_are_targets_even_if_they_are_whole(table, header, values):
    samples = prepared(dense(1), table(header, values)).evaluation
    assert (samples.labels, samples.targets.ravel().tolist(), samples.target_names) == (None, values, (header,))


def test_zeros_and_ones_are_labels_unless_they_are_named_as_targets(table):
    samples = prepared(dense(1), table("target", [0, 1, 1])).evaluation
    assert (samples.labels.tolist(), samples.targets) == ([0, 1, 1], None)
    assert prepared(dense(1), table("target", [0, 1, 1], targets="target")).evaluation.labels is None


def test_one_file_of_whole_numbers_does_not_make_labels_of_a_folders_targets(table, tmp_path):
    table("target", [0, 1], "1.csv")
    table("target", [0.5], "2.csv")
    assert prepared(dense(1), tmp_path).evaluation.targets.ravel().tolist() == [0, 1, 0.5]


SHARES = np.float32([[0.2, 0.8], [0.6, 0.4], [0.5, 0.5], [0.9, 0.1]])


@pytest.mark.parametrize(
    "make", [lambda: {"x": X, "y": SHARES}, lambda: ({"x": x, "targets": y} for x, y in zip(X, SHARES, strict=True))]
)
def test_rows_that_sum_to_one_are_targets_under_a_name_for_targets(make):
    np.testing.assert_array_equal(prepared(dense(2), make()).evaluation.targets, SHARES)


def test_targets_that_suit_no_output_are_named():
    (warning,) = prepared(dense(3), {"x": X, "y": SHARES}).warnings
    assert "2 target(s)" in warning


def test_errors_are_given_for_each_column_over_the_targets_that_are_known(table):
    conversion = prepared(dense(2), table("rh,kelvin", ["0.5,300", "N/A,280", "0.25,290"], targets=["kelvin", "rh"]))
    regressor = Regressor.of(conversion.model, [conversion.model.outputs[0].name], conversion.evaluation)
    exact = np.array([[300, 0.5], [280, 0], [290, 0.25]])
    off = exact + np.array([[1, 0.25], [-1, 9], [5, -0.25]])
    regressor.add(exact[:2], off[:2])
    regressor.add(exact[2:], off[2:])
    kelvin, humidity = regressor.scores().columns
    assert (kelvin.name, kelvin.original, kelvin.quantized) == ("kelvin", Errors(0, 0), Errors(rmse=3, mae=7 / 3))
    assert (humidity.name, humidity.quantized) == ("rh", Errors(rmse=0.25, mae=0.25))


def test_the_errors_of_a_long_signal_are_pooled():
    conversion = prepared(dense(40), (X, np.full((4, 40), 0.5)))
    regressor = Regressor.of(conversion.model, [conversion.model.outputs[0].name], conversion.evaluation)
    regressor.add(np.zeros((4, 40)), np.full((4, 40), 2.5))
    (column,) = regressor.scores().columns
    assert (column.original.rmse, column.quantized.mae) == (0.5, 2)


def test_a_run_reports_the_errors_of_a_regression(tmp_path, capsys):
    model = dense(2)
    x = np.random.default_rng(1).normal(size=(300, 2)).clip(-1.5, 1.5).astype(np.float32)
    targets = run_onnx(model, {"x": x})[0].reshape(-1, 2) + np.array([0.5, -2])
    np.savetxt(tmp_path / "test.csv", np.hstack([x, targets]), delimiter=",", header="a,b,<rh>,kelvin", comments="")
    config = write_project(tmp_path, model, evaluation={"path": "test.csv", "targets": ["<rh>", "kelvin"]})
    status, out, _ = command(capsys, "run", config)
    assert status == 0
    assert '(original: 2) for "kelvin", on 300 samples' in out
    assert "&lt;rh&gt;" in (tmp_path / "build/report.html").read_text("utf-8")
    columns = json.loads((tmp_path / "build/report.json").read_bytes())["evaluation"]["regression"]["columns"]
    assert [column["original"]["rmse"] for column in columns] == pytest.approx([0.5, 2])
    assert [column["quantized"]["mae"] for column in columns] == pytest.approx([0.5, 2], abs=0.02)
