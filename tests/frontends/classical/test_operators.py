"""Single nodes of `ai.onnx.ml`, in the forms that skl2onnx seldom writes, against onnxruntime."""

import re

import numpy as np
import pytest
from onnx import numpy_helper, shape_inference

import qonnx_tools
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from qonnx_tools.frontends.classical import rewriting, thresholds
from qonnx_tools.program.ops import TreeEnsemble
from tests.builder import Builder
from tests.classical import converted, in_onnxruntime, predicted
from tests.floats import EDGES

ML = {"domain": "ai.onnx.ml"}
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
RANDOM = np.random.default_rng(0)
SHARES = RANDOM.uniform(0.05, 0.95, (60, 3)).astype(np.float32)
AWKWARD = RANDOM.choice(np.concatenate([EDGES, -EDGES]), (400, 3))


def model_of(build, dtype=np.float32, ml_opset=3):
    b = Builder()
    outputs = build(b, b.input("N", 3, dtype=dtype))
    model = b.model(*([outputs] if isinstance(outputs, str) else outputs))
    model.opset_import[1].version = ml_opset
    for value in model.graph.output:
        value.ClearField("type")
    return shape_inference.infer_shapes(model)


def trees(prefix, modes=("BRANCH_LEQ",), values=(0.3, 0.5, 0.7), ids=(0, 1, 2), low=0.01, count=8):
    """Trees of three splits and four leaves, each of which has a weight for one of the `ids`."""
    random = np.random.default_rng(1)
    is_split = np.tile(np.arange(7) < 3, count)
    return {
        "nodes_treeids": np.repeat(np.arange(count), 7).tolist(),
        "nodes_nodeids": list(range(7)) * count,
        "nodes_modes": np.where(is_split, random.choice(modes, 7 * count), "LEAF").tolist(),
        "nodes_featureids": random.integers(0, 3, 7 * count).tolist(),
        "nodes_values": random.choice(values, 7 * count).tolist(),
        "nodes_truenodeids": [1, 3, 5, 0, 0, 0, 0] * count,
        "nodes_falsenodeids": [2, 4, 6, 0, 0, 0, 0] * count,
        "nodes_missing_value_tracks_true": random.integers(0, 2, 7 * count).tolist(),
        f"{prefix}_treeids": np.repeat(np.arange(count), 4).tolist(),
        f"{prefix}_nodeids": [3, 4, 5, 6] * count,
        f"{prefix}_ids": random.choice(ids, 4 * count).tolist(),
        f"{prefix}_weights": (random.uniform(low, 0.1, 4 * count) * 8 / count).tolist(),
    }


def regressor(b, x, **attributes):
    return b.TreeEnsembleRegressor(x, **{**trees("target"), "n_targets": 3, **attributes}, **ML)


def assert_same(model, x, tolerance=1e-4):
    got = predicted(converted(model, passes="float"), x)
    for wanted, each in zip(in_onnxruntime(model, x), got, strict=True):
        np.testing.assert_allclose(each, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_post_transform(transform):
    common = {"post_transform": transform, **ML}
    lines = {"coefficients": [0.5, 0, 0.2, 0, 0.9, 0, 0.1, 0.1, 0.6], "intercepts": [0.01, 0.02, 0.03], **common}
    one_line = {"coefficients": [0.5, 0.1, 0.2], "intercepts": [0.01], **common}
    forest = {"classlabels_int64s": [7, -2, 40], "base_values": [0.02, 0.01, 0.03], **trees("class", count=40)}

    def build(b, x):
        return [
            *b.LinearClassifier(x, outputs=2, classlabels_ints=[7, -2, 40], **lines),
            *b.TreeEnsembleClassifier(x, outputs=2, **forest, **common),
            b.LinearRegressor(x, targets=3, **lines),
            b.LinearRegressor(x, **one_line),
            regressor(b, x, **trees("target", count=40), post_transform=transform, base_values=[0.1, 0.2, 0.05]),
        ]

    assert_same(model_of(build), SHARES, tolerance=1e-3 if transform == "PROBIT" else 1e-5)


def test_softmax_zero_passes_over_zeros():
    model = model_of(lambda b, x: regressor(b, x, **trees("target", count=2), post_transform="SOFTMAX_ZERO"))
    assert (in_onnxruntime(model, SHARES)[0] == 0).any()
    assert_same(model, SHARES)


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize("low", [0.02, -0.1])
def test_one_score_for_two_classes(transform, low):
    common = {"outputs": 2, "post_transform": transform, **ML}

    def build(b, x):
        return [
            *b.TreeEnsembleClassifier(x, classlabels_int64s=[5, 3], **trees("class", ids=[0], low=low), **common),
            *b.LinearClassifier(x, classlabels_ints=[5, 3], coefficients=[1.0, -1, 0.5], intercepts=[low], **common),
        ]

    model = model_of(build)
    assert all(len(np.unique(labels)) == 2 for labels in in_onnxruntime(model, SHARES)[::2])
    assert_same(model, SHARES)


@pytest.mark.parametrize("function", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_every_comparison_on_zeros_infinities_and_nan(function):
    forest = trees("target", MODES, np.concatenate([EDGES, -EDGES]), low=-0.1, count=16)
    assert_same(model_of(lambda b, x: regressor(b, x, **forest, aggregate_function=function)), AWKWARD, tolerance=1e-6)


def test_scales_of_either_sign_and_imputers_move_into_the_thresholds():
    def build(b, x):
        filled = b.Imputer(x, imputed_value_floats=[100.5, 0.0, -3.0], replaced_value_float=np.nan, **ML)
        scaled = b.Scaler(filled, offset=[100.3, 0.0, -7.0], scale=[0.7, -3e4, 0.11], **ML)
        return regressor(b, scaled, **trees("target", MODES[:4], count=16))

    model = model_of(build)
    raw = (np.array([[0.3], [0.5], [0.7]]) / [0.7, -3e4, 0.11] + [100.3, 0, -7]).astype(np.float32)
    near = (raw.view(np.int32) + np.arange(-6, 7, dtype=np.int32)[:, None, None]).view(np.float32).reshape(-1, 3)
    x = np.concatenate([*(RANDOM.permuted(near, axis=0) for _ in range(10)), AWKWARD])
    assert_same(model, x, tolerance=0)
    assert isinstance(converted(model).program.steps[0], TreeEnsemble)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_tree_ensemble_of_opset_5_with_sets(dtype):
    def tensor(values, kind=dtype):
        return numpy_helper.from_array(np.array(values, kind))

    attributes = {
        "n_targets": 2,
        "tree_roots": [0, 3],
        "nodes_featureids": [0, 1, 2, 1],
        "nodes_modes": tensor([6, 1, 6, 3], np.uint8),
        "nodes_splits": tensor([0, 2.5, 0, 1]),
        "membership_values": tensor([1, 3, 4, np.nan, 0, 2, np.nan]),
        "nodes_truenodeids": [1, 0, 2, 4],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 0],
        "nodes_falseleafs": [0, 1, 1, 1],
        "leaf_targetids": [0, 1, 0, 1, 1],
        "leaf_weights": tensor([1, 20, 300, 4000, 50000]),
    }
    model = model_of(lambda b, x: b.TreeEnsemble(x, **attributes, **ML), dtype, ml_opset=5)
    x = np.indices((5, 5, 5)).reshape(3, -1).T.astype(dtype)
    assert len(np.unique(in_onnxruntime(model, x)[0], axis=0)) > 5
    assert_same(model, x, tolerance=0)


FEATURES = {
    **{f"normalizer {norm}": lambda b, x, n=norm: b.Normalizer(x, norm=n, **ML) for norm in ("L1", "L2", "MAX")},
    "binarizer": lambda b, x: b.Binarizer(x, threshold=1.0, **ML),
    "marker": lambda b, x: b.Imputer(x, imputed_value_floats=[0.5], replaced_value_float=-1.0, **ML),
    "vectorizer": lambda b, x: b.FeatureVectorizer(x, b.Neg(x), x, inputdimensions=[2, 3, 5], **ML),
    "extractor": lambda b, x: b.ArrayFeatureExtractor(x, [[2, 0]], **ML),
    "one-hot": lambda b, x: b.OneHotEncoder(b.Cast(x, to=7), cats_int64s=[2, -1, 9], **ML),
    "whole keys": lambda b, x: b.LabelEncoder(x, keys_floats=[2.0, -1.0], values_int64s=[4, 9], default_int64=7, **ML),
    "fractions": lambda b, x: b.LabelEncoder(x, keys_floats=[0.5, 1.0], values_floats=[0.25, 9.0], **ML),
}


@pytest.mark.parametrize("name", FEATURES)
def test_preparing_features(name):
    x = np.concatenate([np.zeros((1, 3)), RANDOM.integers(-4, 6, (60, 3)) / 2]).astype(np.float32)
    assert_same(model_of(FEATURES[name]), x)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"nodes_truenodeids": [1, 0, 5, 0, 0, 0, 0] * 8}, "never ends"),
        ({"nodes_falsenodeids": [2, 4, 9, 0, 0, 0, 0] * 8}, "its tree 0 has no node 9"),
        ({"nodes_featureids": [3] * 56}, "a feature that its input does not have"),
        ({"nodes_values": [0.5]}, "differ in length"),
        ({"target_weights": [np.nan] * 32}, "not finite"),
        ({"n_targets": 2}, "a target that it does not have"),
        ({"post_transform": "CUBE"}, 'unknown post_transform "CUBE"'),
    ],
)
def test_a_damaged_ensemble_is_refused_by_name(change, cause):
    with pytest.raises(QonnxError, match=f'TreeEnsembleRegressor "forest": .*{cause}'):
        load_model(model_of(lambda b, x: regressor(b, x, name="forest", **change)))


def test_a_column_may_be_fixed_to_a_number():
    def build(b, x):
        return regressor(b, b.Concat(b.input("N", 1, name="mode"), x, axis=1))

    model = model_of(build)
    x = np.column_stack([np.full(len(SHARES), 0.4, np.float32), SHARES[:, :2]])
    (got,) = predicted(converted(model, constants={"mode": 0.4}), SHARES)
    np.testing.assert_array_equal(got, in_onnxruntime(model_of(regressor), x)[0])


def test_text_as_a_feature_is_refused():
    model = model_of(lambda b, x: b.OneHotEncoder(x, cats_strings=["a", "b"], **ML), dtype=object)
    with pytest.raises(QonnxError, match=r'"input0" holds strings.* Encode that column as integers'):
        load_model(model)


def test_a_threshold_that_is_one_float_off_is_noticed(monkeypatch):
    right = thresholds._raw_tests

    def one_off(*arguments):
        modes, limits, nan_passes = right(*arguments)
        return modes, np.nextafter(limits, np.float32(np.inf)), nan_passes

    monkeypatch.setattr(thresholds, "_raw_tests", one_off)
    with pytest.raises(QonnxError, match="onnxruntime does not compute"):
        load_model(model_of(regressor))


def test_a_wrong_rule_is_noticed(monkeypatch):
    monkeypatch.setitem(rewriting.RULES, "Scaler", lambda graph: [graph.node.input[0]])
    with pytest.raises(QonnxError, match="onnxruntime does not compute"):
        load_model(model_of(lambda b, x: b.Scaler(x, offset=[0.0], scale=[1.01], **ML)))


def test_class_names_stay_text_in_the_header():
    names = ['*/ "a"', "b\\", "é??/"]
    line = {"coefficients": np.eye(3).ravel().tolist(), "intercepts": [0.0] * 3, "classlabels_strings": names}
    model = model_of(lambda b, x: b.LinearClassifier(x, outputs=2, **line, **ML))
    compiled = qonnx_tools.compile(qonnx_tools.quantize(model, passes="float"))
    literals = re.findall(r'^    "(.*)", \\$', compiled.header, re.MULTILINE)
    assert [each.encode().decode("unicode_escape").encode("latin-1").decode() for each in literals] == names
    np.testing.assert_array_equal(predicted(compiled, SHARES)[0].ravel(), SHARES.argmax(axis=1))


def test_a_pickle_is_not_opened(tmp_path):
    for suffix in (".pkl", ".joblib"):
        with pytest.raises(QonnxError, match=r"skl2onnx\.to_onnx"):
            load_model(tmp_path / f"never written{suffix}")
