import zipfile

import numpy as np
import pytest

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from tests.builder import random_data, run_onnx

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")
nn = torch.nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout(), nn.GELU())
        self.shift = torch.ones(4, 1)

    def forward(self, signal):
        return self.body(signal) + self.shift


def assert_same(module, proto):
    data = random_data(proto, count=3)
    wanted = module.eval()(torch.tensor(data["signal"])).detach()
    np.testing.assert_allclose(run_onnx(proto, data)[0][:, 0], wanted, atol=1e-5)


def save(module, path, **options):
    torch.export.save(torch.export.export(module, (torch.zeros(2, 2, 8),), **options), path)
    return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(Net().eval(), tmp_path_factory.mktemp("pt2") / "net.pt2", dynamic_shapes=[{0: torch.export.Dim.AUTO}])


def test_a_live_module_is_exported_for_inference_and_left_as_it_was(capfd):
    module = Net()
    proto = load_model(module, np.zeros((1, 2, 8)))
    assert capfd.readouterr() == ("", "")
    assert module.training
    assert b"test_torch" not in proto.SerializeToString()
    assert_same(module, proto)


def test_several_inputs_and_outputs_keep_their_order():
    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(3, 4, batch_first=True)

        def forward(self, frames, state):
            return self.gru(frames, state)

    proto = load_model(Step(), {"state": torch.zeros(1, 1, 4), "frames": torch.zeros(1, 2, 3)})
    names = [value.name for value in (*proto.graph.input, *proto.graph.output)]
    assert names == ["state", "frames", "output_0", "output_1"]


def test_a_module_needs_example_inputs():
    with pytest.raises(QonnxError, match="needs example_inputs"):
        load_model(Net())


def test_a_file_with_a_dynamic_batch_converts(saved):
    assert_same(Net(), load_model(saved))


def test_a_program_saved_in_training_mode_is_refused(tmp_path):
    with pytest.raises(QonnxError, match=r"training mode\. Call model\.eval"):
        load_model(save(Net(), tmp_path / "net.pt2"))


@pytest.mark.parametrize(
    ("old", "new"), [(b'"use_pickle": false', b'"use_pickle": true'), (b'"expr_str": "', b'"expr_str": "print(1) or ')]
)
def test_pickles_and_expressions_in_a_file_are_not_loaded(saved, tmp_path, old, new):
    with zipfile.ZipFile(saved) as original, zipfile.ZipFile(tmp_path / "net.pt2", "w") as changed:
        for name in original.namelist():
            changed.writestr(name, original.read(name).replace(old, new))
    with pytest.raises(QonnxError, match=r"could run code from the file.* qonnx_tools\.quantize\."):
        load_model(tmp_path / "net.pt2")


def test_a_truncated_file_is_named(saved, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(saved.read_bytes()[:900])
    with pytest.raises(QonnxError, match="truncated"):
        load_model(tmp_path / "cut.pt2")
