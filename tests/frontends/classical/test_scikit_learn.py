"""Estimators on scikit-learn's own data sets, as skl2onnx exports them by default."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qonnx_tools
from qonnx_tools.errors import QonnxError
from tests.builder import sqnr
from tests.classical import converted, in_onnxruntime, predicted
from tests.projects import command

pytestmark = pytest.mark.frameworks
skl2onnx = pytest.importorskip("skl2onnx")

from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType  # noqa: E402
from sklearn import datasets, ensemble, linear_model, preprocessing, svm, tree  # noqa: E402
from sklearn.compose import make_column_transformer  # noqa: E402
from sklearn.decomposition import PCA  # noqa: E402
from sklearn.impute import KNNImputer, SimpleImputer  # noqa: E402
from sklearn.neural_network import MLPClassifier, MLPRegressor  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import StandardScaler  # noqa: E402

WINE = datasets.load_wine(return_X_y=True)
CANCER = datasets.load_breast_cancer(return_X_y=True)
DIABETES = datasets.load_diabetes(return_X_y=True, scaled=False)
NAMED_WINE = WINE[0], np.array(["<b>barolo", "grignolino", "barbera"])[WINE[1]]
NUMBERED_WINE = WINE[0], np.array([30, -1, 2])[WINE[1]]
GAPPY_WINE = np.where(np.random.default_rng(0).random(WINE[0].shape) < 0.1, np.nan, WINE[0]), WINE[1]


def exported(steps, data, dtype=np.float32, **options):
    """The fitted estimator, and its ONNX model."""
    estimator = steps[0] if len(steps) == 1 else make_pipeline(*steps)
    seeds = {key: 0 for key in estimator.get_params() if key.endswith("random_state")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        estimator.set_params(**seeds).fit(data[0].astype(dtype), data[1])
        return estimator, skl2onnx.to_onnx(estimator, data[0][:1].astype(dtype), options=options or None)


def positions(labels, estimator):
    """What the C gives for labels that are strings."""
    return np.searchsorted(estimator.classes_, labels) if labels.dtype.kind in "OU" else labels


def round_thresholds(data):
    """A split lies half way between two values of a column, or on one. These are within two floats of such points."""
    random = np.random.default_rng(0)
    ordered = np.sort(data[0].astype(np.float32), axis=0)
    points = np.concatenate([ordered, ordered[1:] / 2 + ordered[:-1] / 2])
    points = np.concatenate([random.permuted(points, axis=0) for _ in range(4)])
    moved = (points.view(np.int32) + random.integers(-2, 3, points.shape, np.int32)).view(np.float32)
    return np.where(np.isnan(points) | (points == 0), points, moved)


def write_csv(path, rows):
    """A missing value is an empty cell, as pandas writes it."""
    path.write_text("\n".join(",".join("" if str(cell) == "nan" else str(cell) for cell in row) for row in rows))


def by_column(encoder):
    return make_column_transformer((StandardScaler(), [0, 2, 3]), (encoder, [1]), remainder="passthrough")


TREES = {
    "tree": ([tree.DecisionTreeClassifier()], NUMBERED_WINE),
    "forest": ([StandardScaler(), ensemble.RandomForestClassifier(12)], NAMED_WINE),
    "forest of two classes": ([preprocessing.MinMaxScaler(), ensemble.RandomForestClassifier(10)], CANCER),
    "shallow extra trees": ([preprocessing.RobustScaler(), ensemble.ExtraTreesClassifier(6, max_depth=4)], WINE),
    "boosting": ([ensemble.GradientBoostingClassifier(n_estimators=8)], NUMBERED_WINE),
    "boosting of two classes": ([ensemble.GradientBoostingClassifier(n_estimators=8)], CANCER),
    "missing values": ([ensemble.HistGradientBoostingClassifier(max_iter=6)], GAPPY_WINE),
    "imputer": ([SimpleImputer(), StandardScaler(), ensemble.RandomForestClassifier(6)], GAPPY_WINE),
    "regression": ([preprocessing.MaxAbsScaler(), ensemble.GradientBoostingRegressor(n_estimators=8)], DIABETES),
    "categories": ([by_column(preprocessing.OrdinalEncoder()), ensemble.RandomForestRegressor(4)], DIABETES),
}


@pytest.mark.parametrize("name", TREES)
def test_trees_need_no_data_and_give_the_original_classes_at_thresholds(name):
    estimator, model = exported(*TREES[name])
    x = round_thresholds(TREES[name][1])
    first, *rest = in_onnxruntime(model, x)
    got = predicted(converted(model), x)
    np.testing.assert_array_equal(got[0], positions(first, estimator))
    for wanted, each in zip(rest, got[1:], strict=True):
        np.testing.assert_allclose(each, wanted, atol=1e-6)


def test_votes_that_tie_in_doubles():
    _, model = exported([StandardScaler(), ensemble.RandomForestClassifier(10)], CANCER, np.float64)
    x = round_thresholds(CANCER).astype(np.float64)
    labels, shares = in_onnxruntime(model, x)
    assert np.isclose(shares, 0.5).sum() > 100
    np.testing.assert_array_equal(predicted(converted(model), x)[0], labels)


@pytest.mark.parametrize("name", ["tree", "boosting", "imputer"])
def test_double_exports_that_onnxruntime_cannot_load_give_the_estimators_classes(name):
    steps, data = TREES[name]
    estimator, model = exported(steps, data, np.float64)
    np.testing.assert_array_equal(predicted(converted(model), data[0])[0].ravel(), estimator.predict(data[0]))


def scaled_by_column(encoder):
    return make_column_transformer((encoder, [1]), remainder=StandardScaler())


QUANTIZED = {
    "logistic": ([StandardScaler(), linear_model.LogisticRegression()], NUMBERED_WINE),
    "two classes": ([preprocessing.MinMaxScaler(), linear_model.LogisticRegression()], CANCER),
    "ridge": ([preprocessing.RobustScaler(), linear_model.RidgeClassifier()], NAMED_WINE),
    "perceptron": ([StandardScaler(), MLPClassifier(12, max_iter=150)], NAMED_WINE),
    "regression": ([StandardScaler(), MLPRegressor(hidden_layer_sizes=12, learning_rate_init=0.05)], DIABETES),
    "components": ([StandardScaler(), PCA(5, whiten=True), linear_model.LogisticRegression()], WINE),
    "imputer": ([SimpleImputer(), StandardScaler(), linear_model.LogisticRegression()], GAPPY_WINE),
    "one-hot": ([scaled_by_column(preprocessing.OneHotEncoder()), linear_model.Ridge()], DIABETES),
    "ordinal": ([scaled_by_column(preprocessing.OrdinalEncoder()), linear_model.Ridge()], DIABETES),
    "support vectors": ([StandardScaler(), svm.SVC()], NUMBERED_WINE),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_features_in_unlike_units_keep_their_accuracy_by_default(name):
    steps, data = QUANTIZED[name]
    estimator, model = exported(steps, data)
    x = data[0].astype(np.float32)
    *labels, scores = in_onnxruntime(model, x)
    *got_labels, got_scores = predicted(converted(model, x), x)
    assert sqnr(scores - scores.mean(axis=0), got_scores - scores.mean(axis=0)) > 30
    for wanted, got in zip(labels, got_labels, strict=True):
        assert np.mean(positions(wanted, estimator) == got) > 0.99


@pytest.mark.parametrize(
    "machine",
    [svm.SVC(kernel="poly"), svm.SVC(kernel="sigmoid"), svm.SVC(kernel="linear"), svm.SVR(), svm.OneClassSVM(nu=0.3)],
    ids=str,
)
def test_support_vector_machines_in_float(machine):
    _, model = exported([StandardScaler(), machine], (CANCER[0][:150], CANCER[1][:150]))
    x = CANCER[0][150:].astype(np.float32)
    for wanted, got in zip(in_onnxruntime(model, x), predicted(converted(model, passes="float"), x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        (TREES["forest"], {}),
        (TREES["missing values"], {"passes": "int8"}),
        (QUANTIZED["logistic"], {"passes": "int8", "calibration": "wine.csv"}),
        (QUANTIZED["perceptron"], {"target": "onnx", "calibration": "wine.csv"}),
    ],
)
def test_a_run_scores_the_labels_that_the_estimator_was_trained_on(tmp_path, capsys, case, keys):
    steps, (x, y) = case
    estimator, model = exported(steps, (x, y))
    onnx.save(model, tmp_path / "wine.onnx")
    header = [*datasets.load_wine().feature_names, "label"]
    rows = [header, *([*row, label] for row, label in zip(x.tolist(), y, strict=True))]
    write_csv(tmp_path / "wine.csv", rows)
    config = {"model": "wine.onnx", "evaluation": "wine.csv", "output": "out", **keys}
    (tmp_path / "passes.yaml").write_text(json.dumps(config))
    status, out, err = command(capsys, "run", tmp_path / "passes.yaml")
    assert status == 0, err
    assert f"(original: {estimator.score(x, y):.2%})" in out
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "<b>barolo" not in page
    assert ("&lt;b&gt;barolo" in page) == (y.dtype.kind == "U")


def test_a_table_with_an_input_for_each_column_is_read_from_csv_by_name(tmp_path, capsys):
    x = np.column_stack([GAPPY_WINE[0][:, 12], WINE[0][:, 6], WINE[0][:, 4] // 30, np.zeros(len(WINE[0]))])
    prepared = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), [0, 1]), (preprocessing.OneHotEncoder(), [2])
    )
    estimator = make_pipeline(prepared, ensemble.RandomForestClassifier(3, max_depth=2, random_state=0))
    estimator.fit(x, NAMED_WINE[1])
    kinds = {"proline_mg": FloatTensorType, "y": FloatTensorType, "grade": Int64TensorType, "cellar": StringTensorType}
    model = skl2onnx.to_onnx(estimator, initial_types=[(name, kind([None, 1])) for name, kind in kinds.items()])
    onnx.save(model, tmp_path / "wine.onnx")
    rows = [[label, "north", *row[2::-1]] for row, label in zip(x.tolist(), NAMED_WINE[1], strict=True)]
    write_csv(tmp_path / "wine.csv", [["label", "cellar", "grade", "y", "proline/mg"], *rows])
    (tmp_path / "passes.yaml").write_text(json.dumps({"model": "wine.onnx", "evaluation": "wine.csv"}))
    status, out, err = command(capsys, "run", tmp_path / "passes.yaml")
    assert status == 0, err
    assert f"(original: {estimator.score(x, NAMED_WINE[1]):.2%})" in out


def test_only_the_columns_that_are_imputed_may_be_missing():
    prepared = make_column_transformer((SimpleImputer(), [0]), remainder="passthrough")
    _, model = exported([prepared, linear_model.Ridge()], WINE)
    x = WINE[0].astype(np.float32)
    x[2, 0] = x[5, 1] = np.nan
    with pytest.raises(QonnxError, match="sample 5 contains NaN"):
        qonnx_tools.quantize(model, x)


def test_a_constant_fill_keeps_its_meaning_where_features_are_equalized():
    _, model = exported([SimpleImputer(strategy="constant", fill_value=2), linear_model.Ridge()], WINE)
    x = WINE[0].astype(np.float32)
    gappy = x.copy()
    gappy[:, 6] = np.nan
    (wanted,) = in_onnxruntime(model, gappy)
    assert sqnr(wanted, predicted(converted(model, x), gappy)[0]) > 25


@pytest.mark.parametrize(
    ("case", "option"), [(TREES["tree"], "decision_leaf"), (QUANTIZED["logistic"], "output_class_labels")]
)
def test_further_outputs(case, option):
    _, model = exported(*case, zipmap=False, **{option: True})
    x = WINE[0].astype(np.float32)
    session = ort.InferenceSession(model.SerializeToString())
    (wanted,) = session.run([model.graph.output[-1].name], {"X": x[:1]})
    np.testing.assert_array_equal(predicted(converted(model, x), x)[-1][0], wanted.ravel())


def test_trees_for_onnxruntime_keep_their_batch_and_their_bits():
    _, model = exported(*TREES["forest of two classes"])
    result = qonnx_tools.quantize(model, target="onnx")
    onnx.checker.check_model(result, full_check=True)
    x = round_thresholds(CANCER)
    for wanted, got in zip(in_onnxruntime(model, x), in_onnxruntime(result, x), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_what_cannot_be_converted_says_what_to_do():
    estimator, model = exported([svm.SVC(probability=True)], WINE)
    with pytest.raises(QonnxError, match=r'SVMClassifier "SVMc": .*probability=False'):
        qonnx_tools.quantize(model)
    with pytest.raises(QonnxError, match=r"a SVC is not read as it is.*skl2onnx\.to_onnx"):
        qonnx_tools.quantize(estimator)
    with pytest.raises(QonnxError, match=r'LabelEncoder "TreePath": .*without decision_path'):
        qonnx_tools.quantize(exported(*TREES["tree"], zipmap=False, decision_path=True)[1])
    with pytest.raises(QonnxError, match="train with a SimpleImputer"):
        qonnx_tools.quantize(exported([KNNImputer(), linear_model.Ridge()], GAPPY_WINE)[1])
