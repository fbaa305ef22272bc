import json
from html.parser import HTMLParser

import numpy as np
import pytest

from qonnx_tools import convert, evaluate, quantize
from qonnx_tools.report.charts import arena_blocks
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.projects import classifier, compiled, labelled_data, write_project
from tests.sequence.cells import sequence_model


def test_evaluation_agrees_with_plain_numpy():
    model = classifier()
    data = labelled_data(model)
    quantized = quantize(
        model, random_data(model), passes=["calibrate", {"insert_qdq": {"activation_bits": 4}}], min_sqnr=0
    )
    wanted, got = (run_onnx(each, {"x": data["x"]})[0][:, 0] for each in (model, quantized))
    result = evaluate(model, quantized, data, top_k=2)
    assert result.outputs[0].pooled_db == pytest.approx(sqnr(wanted - 1 / 7, got - 1 / 7), abs=0.01)
    by_sample = [sqnr(*pair) for pair in zip(wanted, got, strict=True)]
    assert result.outputs[0].median_sample_db == pytest.approx(np.median(by_sample), abs=0.05)
    classes = result.classes
    labels = data["labels"]
    assert classes.agreement == np.mean(wanted.argmax(1) == got.argmax(1)) < 1
    assert classes.quantized.top_1 == np.mean(got.argmax(1) == labels)
    assert classes.original.top_k == np.mean((wanted > wanted[np.arange(40), labels, None]).sum(1) < 2)
    confusion = np.zeros((7, 7), int)
    np.add.at(confusion, (labels, got.argmax(1)), 1)
    assert classes.confusion == confusion.tolist()


@pytest.mark.parametrize("ending", ["Sigmoid", "Identity", "ArgMax"])
def test_a_single_value_can_be_a_class(ending):
    b = Builder()
    x = b.input(1, 2, name="x")
    if ending == "ArgMax":
        model = b.model(b.ArgMax(b.Gemm(x, np.array([[0, 1], [0, 0]], "f")), axis=1))
    else:
        model = b.model(b.node(ending, b.Gemm(x, np.array([[1], [0]], "f"))))
    data = {"x": np.array([[-1, 0], [0.3, 0], [2, 0], [-0.2, 0]], "f"), "labels": np.array([0, 1, 1, 1])}
    assert evaluate(model, model, data).classes.confusion == [[1, 0], [1, 2]]


@pytest.mark.parametrize("coarse", ["conv", "dense"])
def test_the_noise_is_attributed_to_the_layer_that_causes_it(tmp_path, coarse):
    passes = ["calibrate", {"insert_qdq": {"overrides": [{"name": coarse, "weight_bits": 3}]}}]
    layers = convert(write_project(tmp_path, passes=passes, min_sqnr=0)).report.noise.layers
    assert {layer.name: layer.share for layer in layers}[coarse] > 0.9
    assert sum(layer.share for layer in layers) == pytest.approx(1, abs=0.001)


def test_clipping_is_counted_on_the_evaluation_data(tmp_path):
    config = write_project(tmp_path, evaluation="loud.npz", min_sqnr=0)
    loud = 2 * random_data(classifier(), 40, seed=3)["x"]
    quiet = np.load(tmp_path / "calibration.npz")["x"]
    np.savez(tmp_path / "loud.npz", x=loud)
    entry = convert(config).report.noise.layers[0]
    assert entry.clipped == pytest.approx(np.mean((loud > quiet.max()) | (loud < quiet.min())), rel=0.1)


def test_the_arena_picture_fills_the_arena_and_ends_with_the_output():
    build = compiled().build
    blocks = arena_blocks(build)
    assert 0 <= build.arena.size - max(block.offset + block.size for block in blocks) < 16
    last = max(block.last for block in blocks)
    assert ("port", 7) in {(block.kind, block.size) for block in blocks if block.last == last}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.attributes = set()
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    name = '<script src="x">é & */'
    with pytest.warns(UserWarning, match='no layer matches "other"'):
        convert(write_project(tmp_path, classifier(name), evaluation="test.npz", plots=["<script*", "dense", "other"]))
    page = Page((tmp_path / "build/report.html").read_text("utf-8"))
    assert "script" not in page.tags and not {"src", "href"} & page.attributes
    assert name in page.text and "Confusion matrix" in page.text
    assert page.tags.count("svg") == 1 + 2 * 2
    report = json.loads((tmp_path / "build/report.json").read_bytes())
    assert sum(layer.get("cycles", 0) for layer in report["layers"]) == report["resources"]["cycles"]
    assert {"sqnr_db", "share", "clipped", "flash", "encoding"} <= report["layers"][1].keys()


def test_layers_inside_a_loop_have_their_own_noise(tmp_path):
    layers = convert(write_project(tmp_path, sequence_model("GRU"), plots="*")).report.noise.layers
    inner = layers[[layer.operator for layer in layers].index("Scan") + 1 :]
    assert sum(layer.share for layer in inner) > 0.01
    assert {"Gemm", "Sigmoid", "Tanh"} <= {op for layer in inner for op in layer.operator.split("+")}
    assert all(20 < layer.sqnr_db < 100 for layer in inner)
    assert sum(layer.share or 0 for layer in layers) == pytest.approx(1, abs=0.001)
