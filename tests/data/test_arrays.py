import tracemalloc

import numpy as np
import pytest
from pydantic import ValidationError

from qonnx_tools.data import ArraySamples, DataSource, open_samples, scale_mismatches
from qonnx_tools.errors import QonnxError

X = np.random.default_rng(0).normal(size=(6, 4, 5)).astype(np.float32)


@pytest.fixture
def npz(tmp_path):
    def save(name="data.npz", **arrays):
        np.savez_compressed(tmp_path / name, **arrays)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("stored", "declared", "fed"),
    [
        (X, (1, 4, 5), (1, 4, 5)),
        (X, ("N", "T", 5), (1, 4, 5)),
        (X[:, None], (1, 4, 5), (1, 4, 5)),
        (X[0], ("N", 4, 5), (1, 4, 5)),
        (X, (1, 4, 5, 1), (1, 4, 5, 1)),
        (X[..., None], (1, 1, 4, 5), (1, 1, 4, 5)),
        (X, (2, 4, 5), (2, 4, 5)),
        (X, (4, 1, 5), (4, 1, 5)),
        (X[:, :, None], ("T", 1, 5), (4, 1, 5)),
        (X.astype(">f8"), (1, 4, 5), (1, 4, 5)),
        (np.asfortranarray(X), (1, 4, 5), (1, 4, 5)),
        ((X * 100).astype(np.int16), (1, 4, 5), (1, 4, 5)),
    ],
)
def test_arrays_are_fed_in_the_shape_and_type_of_the_input(npz, read, stored, declared, fed):
    samples, values = read(npz(anything=stored), declared)
    assert samples.shapes == {"x": fed}
    assert len(samples) == stored.size // np.prod(fed)
    assert values.dtype == np.float32
    np.testing.assert_array_equal(values.ravel(), stored.ravel())


@pytest.mark.parametrize("labels", [[2, 0, 1, 1, 0, 2], np.eye(3)[[2, 0, 1, 1, 0, 2]], list("cabbac")])
@pytest.mark.parametrize("key", ["labels", "y"])
def test_labels_become_indices(npz, read, labels, key):
    assert read(npz(data=X, **{key: labels}), (1, 4, 5))[0].labels.tolist() == [2, 0, 1, 1, 0, 2]


def test_limit_keeps_the_numbering_of_classes(npz, read):
    samples, values = read(npz(x=X, labels=list("cbaaaa")), (1, 4, 5), limit=2)
    assert (samples.labels.tolist(), len(values)) == ([2, 1], 2)


def test_non_finite_samples_are_named_or_skipped_with_their_labels(npz, read):
    x = X.copy()
    x[1, 0, 0], x[4, 2, 2] = np.nan, -np.inf
    path = npz(x=x, labels=range(6))
    with pytest.raises(QonnxError, match=r'input "x", sample 1 contains NaN.*calibration\.skip_non_finite'):
        read(path, (1, 4, 5))
    samples, values = read(path, (1, 4, 5), skip_non_finite=True)
    np.testing.assert_array_equal(values, X[[0, 2, 3, 5]])
    assert samples.labels.tolist() == [0, 2, 3, 5]
    assert samples.warnings[0].endswith("1, 4.")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X.transpose(0, 2, 1)}, r"looks transposed: save array\.transpose\(0, 2, 1\)"),
        ({"x": X[:, :3]}, r"takes \[1, 4, 5\], but the data has the shape \[6, 3, 5\]"),
        ({"x": X[:0]}, "no samples"),
        ({"x": np.array([X, None], object)}, "Python objects"),
        ({"x": X.astype(complex)}, "not real numbers"),
        ({"x": X.astype(float) * 1e60}, "too large to compute with"),
        ({"a": X, "b": X}, 'no data for the input "x"; it holds "a", "b"'),
        ({"x": X, "labels": [1, 2]}, "each of the 6 samples"),
        ({"x": X, "recordings": [1, 2]}, "2 values for 6 samples"),
        ({}, "holds no arrays"),
    ],
)
def test_unusable_arrays_are_refused(npz, read, arrays, message):
    with pytest.raises(QonnxError, match=message):
        read(npz(**arrays), (1, 4, 5))


@pytest.mark.parametrize("suffix", [".npz", ".npy"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_broken_files_are_refused(tmp_path, read, suffix, damage, message):
    path = tmp_path / f"data{suffix}"
    (np.savez if suffix == ".npz" else np.save)(path, X)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(QonnxError, match=message):
        read(path, (1, 4, 5))


def test_integer_inputs_take_only_what_they_can_hold(model_of):
    model = model_of(np.int8, x=(1, 2))
    assert next(iter(open_samples(np.array([[-128.0, 127.0]]), model)))["x"].tolist() == [[-128, 127]]
    for value in (200, 0.5):
        with pytest.raises(QonnxError, match=f"int8, which cannot hold the value {value}"):
            open_samples(np.array([[0, value]]), model)


def test_inputs_are_matched_by_name_or_keys(npz, model_of):
    model = model_of(a=(1, 4, 5), b=(1, 4, 5))
    source = DataSource(path=npz(other=-X, A=X), keys={"b": "other"})
    feed = next(iter(open_samples(source, model)))
    np.testing.assert_array_equal([feed["a"], feed["b"]], [X[:1], -X[:1]])
    with pytest.raises(QonnxError, match='6 of "a", 2 of "b"'):
        open_samples({"a": X, "b": X[:2]}, model)


def test_state_may_be_absent_and_recordings_mark_resets(npz, model_of, tmp_path):
    model = model_of(x=(1, 4, 5), h=("N", 8))
    npz("take10.npz", frames=X[2:], recordings=[7, 7, 3, 3])
    npz("take2.npz", frames=X[:2])
    samples = open_samples(tmp_path, model, state=["h"])
    assert samples.recordings.tolist() == [0, 0, 1, 1, 2, 2]
    assert samples.shapes == {"x": (1, 4, 5), "h": (1, 8)}
    np.testing.assert_array_equal([array[0] for feed in samples for array in feed.values()], X)


def test_a_shape_override_decides_what_a_sample_is(model_of):
    samples = open_samples(X[:, :1], model_of(x=("T", 1, 5)), inputs={"x": (3, 1, 5)})
    assert (len(samples), samples.shapes) == (2, {"x": (3, 1, 5)})


def test_scaling_takes_fractions_and_follows_channels(npz, read):
    _, values = read(npz(x=X), (1, 4, 5), scale="1/4", offset=1, mean=[0, 1, 2, 3], std=2)
    np.testing.assert_allclose(values, (X / 4 + 1 - np.arange(4)[:, None]) / 2, atol=1e-6)


@pytest.mark.parametrize("config", [{}, {"path": "a", "limt": 1}, {"path": "a", "scale": "1/0"}, {"generator": "f"}])
def test_bad_options_are_refused(config):
    with pytest.raises(ValidationError):
        DataSource.model_validate(config)


def test_memory_does_not_grow_with_a_compressed_archive(npz, model_of):
    path, model = npz(x=np.zeros((4000, 64, 64), np.float32)), model_of(x=(1, 64, 64))
    tracemalloc.start()
    count = sum(1 for _ in open_samples(path, model))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000
    assert peak < 10e6


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x: x[::-1] * 1.5, False),
        (lambda x: np.concatenate([x, x[:1] * 400]), False),
        (lambda x: x * 255, True),
        (lambda x: x / 255, True),
        (lambda x: 2 * x - 1, True),
    ],
)
def test_another_scale_is_named(change, named):
    pixels = np.random.default_rng(0).uniform(size=(8, 50))
    assert bool(scale_mismatches(ArraySamples({"x": pixels}), ArraySamples({"x": change(pixels)}))) == named


def test_a_mark_for_missing_data_counts_as_not_finite(npz, read):
    x = X.copy()
    x[2, 0, 0] = np.finfo(np.float32).min
    with pytest.raises(QonnxError, match=r"sample 2 contains a value too large .*3\.4e\+38"):
        read(npz(x=x), (1, 4, 5))


def test_each_input_has_its_own_preprocessing(npz, model_of):
    model = model_of(image=(1, 4, 5), sensors=(1, 4, 5), h=(1, 4, 5))
    path = npz(image=X, sensors=X, h=X)
    options = {"scale": {"image": "1/4"}, "mean": {"sensors": [0, 1, 2, 3, 4]}, "layout": {"sensors": "Channels_Last"}}
    feed = next(iter(open_samples(DataSource(path=path, **options), model, state=["h"])))
    np.testing.assert_allclose(
        [feed[name][0] for name in ("image", "sensors", "h")], [X[0] / 4, X[0] - range(5), X[0]], atol=1e-6
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0.5}, r'calibration.scale: .* inputs "a", "b".* `scale: {"a": 0.5}`'),
        ({"std": [1, 2, 3, 4]}, "calibration.std: .* Say which"),
        ({"offset": {"c": 1}}, 'calibration.offset: the model has no input "c"'),
    ],
)
def test_preprocessing_must_say_which_of_several_inputs_it_is_for(npz, model_of, options, message):
    with pytest.raises(QonnxError, match=message):
        open_samples(DataSource(path=npz(a=X, b=X), **options), model_of(a=(1, 4, 5), b=(1, 4, 5)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channel_order": "bgr"}, '"channel_order" is for image files'),
        ({"resize": [2, 2]}, '"resize" is for image files'),
        ({"columns": [1, 0]}, '"columns" is for CSV files'),
        ({"labels": -1}, "only a CSV file has columns"),
    ],
)
def test_options_that_would_do_nothing_to_an_array_are_refused(npz, read, options, message):
    with pytest.raises(QonnxError, match=message):
        read(npz(x=X), (1, 4, 5), **options)
