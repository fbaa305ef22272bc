"""What a module keeps between calls, and the mode that it is traced in."""

import copy

import numpy as np
import pytest

from qonnx_tools import compile, quantize
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from qonnx_tools.graph.state import recorded_state
from tests.builder import run_onnx, sqnr

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")
nn = torch.nn

FRAMES = (np.random.default_rng(0).normal(size=(200, 4)) + 2).astype(np.float32)


class Custom(nn.Module):
    """Tensors become buffers, unless their names start with "plain"."""

    def __init__(self, compute, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(4, 4)
        self.compute = compute
        for name, value in attributes.items():
            if torch.is_tensor(value) and not name.startswith("plain"):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, frame):
        return self.compute(self, frame)


def slow_mean(self, x):
    y = self.head(x - self.mean)
    self.mean.mul_(0.9999).add_(x * 0.0001)
    return y


def cell(self, x):
    self.hidden = torch.tanh(self.head(x) + 0.5 * self.hidden).detach()
    return self.hidden


def ring(self, x):
    self.past[:, :-1] = self.past[:, 1:].clone()
    self.past[:, -1] = x
    self.calls += 1
    return self.head(self.past.mean(1))


def peak(self, x):
    self.top.copy_(torch.maximum(self.top, x))
    return self.head(x - self.top)


def through_data(self, x):
    with torch.no_grad():
        self.mean.data = 0.9 * self.mean.data + 0.1 * x
    self.plain_last.data.add_(0.01 * x)
    return self.head(x - self.mean) + self.plain_last


def difference(self, x):
    y = self.head(x - self.plain_last)
    self.plain_last = x
    return y


def counted(self, x):
    self.count += 1
    self.total += x
    return self.head(self.total / self.count)


def saved(module, path):
    torch.export.save(torch.export.export(module, (torch.zeros(1, 4),)), path / "net.pt2")
    return path / "net.pt2"


def followed(module):
    module = copy.deepcopy(module).eval()
    with torch.no_grad():
        return np.concatenate([module(torch.tensor(row[None])).numpy().copy() for row in FRAMES])


@pytest.mark.parametrize(
    ("compute", "attributes", "state", "is_file"),
    [
        (slow_mean, {"mean": torch.full((1, 4), 3.0)}, ["mean"], True),
        (slow_mean, {"mean": torch.zeros(1, 4)}, ["mean"], False),
        (cell, {"hidden": torch.ones(1, 4)}, ["hidden"], True),
        (cell, {"hidden": torch.ones(1, 4)}, ["hidden"], False),
        (ring, {"past": torch.ones(1, 3, 4), "calls": torch.tensor(0)}, ["past"], True),
        (peak, {"top": torch.full((1, 4), -np.inf)}, ["top", "started"], True),
        (through_data, {"mean": torch.ones(1, 4), "plain_last": torch.zeros(1, 4)}, ["mean", "plain_last"], False),
        (difference, {"plain_last": torch.ones(1, 4)}, ["plain_last"], False),
        (counted, {"count": torch.tensor(0), "total": torch.zeros(1, 4)}, ["count", "total"], True),
    ],
)
def test_a_tensor_that_forward_updates_is_state_in_the_c(tmp_path, compute, attributes, state, is_file):
    module = Custom(compute, **attributes).eval()
    wanted = followed(module)
    source = saved(module, tmp_path) if is_file else module
    model = quantize(source, FRAMES, passes="float", example_inputs=FRAMES[:1])
    assert list(recorded_state(model)) == [f"{name}_in" for name in state]
    got = compile(model).predict({"frame": FRAMES})["output"]
    assert sqnr(wanted, got.reshape(wanted.shape)) > 80
    np.testing.assert_array_equal(followed(module), wanted)


@pytest.mark.parametrize(("compute", "name", "start"), [(slow_mean, "mean", 1.0), (peak, "top", -np.inf)])
def test_state_that_does_not_start_at_zero_can_be_quantized(compute, name, start):
    module = Custom(compute, **{name: torch.full((1, 4), start)})
    wanted = followed(module)
    got = compile(quantize(module, FRAMES, example_inputs=FRAMES[:1])).predict({"frame": FRAMES})["output"]
    assert sqnr(wanted, got.reshape(wanted.shape)) > 25


def test_what_is_written_and_never_read_leaves_the_export_as_it_is():
    def watched(self, x):
        self.calls += 1
        self.plain_calls += 1
        self.plain_seen = x
        return self.head(x)

    module = Custom(watched, calls=torch.zeros(()), plain_calls=0, plain_seen=None)
    assert load_model(module, FRAMES[:1]) == load_model(Custom(lambda self, x: self.head(x)), FRAMES[:1])
    assert (module.calls, module.plain_calls, module.plain_seen) == (0, 0, None)


def remembered(self, x):
    self.memory = x if self.memory is None else 0.9999 * self.memory + 0.0001 * x
    return self.head(self.memory)


def warming_up(self, x):
    self.memory += 1
    return self.head(x) * (self.memory > 500)


def listed(self, x):
    self.memory[0] = self.memory[0] + 0.0001 * x
    return self.head(x + self.memory[0])


def tared(self, x):
    if self.memory is None:
        self.memory = x.clone()
    return x - self.memory


def tared_now_and_then(self, x):
    self.memory += 1
    if self.memory % 50 == 0:
        self.base.copy_(x)
    return x - self.base


@pytest.mark.parametrize(
    ("compute", "memory"),
    [(remembered, None), (warming_up, 0), (listed, [torch.zeros(1, 4)]), (tared, None), (tared_now_and_then, 0)],
)
def test_state_in_python_objects_is_refused(compute, memory):
    with pytest.raises(QonnxError, match=r'earlier calls through "memory".*register_buffer'):
        load_model(Custom(compute, memory=memory, base=torch.zeros(1, 4)), FRAMES[:1])


def test_what_the_first_call_caches_is_no_state():
    def cached(self, x):
        if self.ramp is None:
            self.ramp = torch.arange(4.0)
        return x * self.ramp

    (got,) = run_onnx(load_model(Custom(cached, ramp=None), FRAMES[:1]), {"frame": FRAMES})
    np.testing.assert_allclose(got[:, 0], FRAMES * np.arange(4), rtol=1e-6)


def as_onnx(module):
    return torch.onnx.export(module, (torch.zeros(1, 4),), verbose=False).model_proto


def test_an_onnx_file_in_which_pytorch_froze_a_buffer_is_refused():
    with pytest.raises(QonnxError, match=r'forward updates "mean", .* made constant.*\.pt2'):
        load_model(as_onnx(Custom(slow_mean, mean=torch.ones(1, 4)).eval()))


def test_an_onnx_file_in_which_pytorch_dropped_a_write_gives_a_warning():
    def counting(self, x):
        self.calls += 1
        return self.head(x)

    with pytest.warns(UserWarning, match='forward updates "calls"'):
        quantize(as_onnx(Custom(counting, calls=torch.zeros(1)).eval()), passes="float")


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
@pytest.mark.parametrize("norm", [nn.BatchNorm1d(1), nn.InstanceNorm1d(1, track_running_stats=True)])
def test_an_onnx_file_that_hides_its_training_mode_is_refused(norm):
    with pytest.raises(QonnxError, match='the layer "2" was exported in training mode'):
        load_model(as_onnx(nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 1, 1), norm)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused_with_a_way_out_that_works(tmp_path):
    module = nn.Linear(4, 4)
    traced = torch.jit.trace(module, torch.zeros(1, 4))
    with pytest.raises(QonnxError, match=r"is TorchScript.*dynamo=False"):
        load_model(traced, FRAMES[:1])
    torch.onnx.export(traced, (torch.zeros(1, 4),), tmp_path / "net.onnx", dynamo=False)
    proto = load_model(tmp_path / "net.onnx")
    (got,) = run_onnx(proto, {proto.graph.input[0].name: FRAMES})
    np.testing.assert_allclose(got[:, 0], followed(module), atol=1e-5)


def test_a_buffer_that_grows_is_refused():
    def growing(self, x):
        self.past = torch.cat([self.past, x])
        return self.past.sum(0)

    with pytest.raises(QonnxError, match=r'"past" starts as .* \[1, 4\], and is .* \[2, 4\]'):
        load_model(Custom(growing, past=torch.zeros(1, 4)), FRAMES[:1])


def test_evaluation_mode_is_what_eval_makes_and_the_module_is_left_as_it_was():
    class Merging(nn.Linear):
        is_merged = False

        def train(self, mode=True):
            if not mode and not self.is_merged:
                self.weight.data += 1
                self.is_merged = True
            return super().train(mode)

    module = nn.Sequential(Merging(4, 4), nn.Dropout(), nn.BatchNorm1d(4).eval())
    before = copy.deepcopy(module.state_dict())
    (got,) = run_onnx(load_model(module, FRAMES[:1]), {"input": FRAMES})
    assert [part.training for part in module.modules()] == [True, True, True, False]
    assert not module[0].is_merged
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    np.testing.assert_allclose(got[:, 0], followed(module), atol=1e-4)


def without_gradients(self, x):
    with torch.no_grad():
        return self.part(x)


def noisy(self, x):
    return x + 1e-5 * torch.randn_like(x) if self.training else x


@pytest.mark.parametrize(
    ("compute", "part"),
    [
        (without_gradients, nn.Dropout(1e-6)),
        (lambda self, x: self.part(x), nn.RReLU()),
        (lambda self, x: self.part(x[None]), nn.InstanceNorm1d(1, track_running_stats=True)),
        (lambda self, x: self.part(x, x, x, need_weights=False)[0], nn.MultiheadAttention(4, 2, dropout=0.1)),
        (lambda self, x: self.part(x), Custom(noisy)),
    ],
)
def test_every_sign_of_training_mode_is_refused_with_its_layer(compute, part):
    program = torch.export.export(Custom(compute, part=part), (torch.zeros(1, 4),))
    with pytest.raises(QonnxError, match=r'the layer "part" is .*in training mode\. Call model\.eval'):
        load_model(program)


def test_dropout_that_eval_leaves_on_is_refused():
    module = Custom(lambda self, x: self.part(x), part=Custom(lambda _, x: nn.functional.dropout(x)))
    with pytest.raises(QonnxError, match=r'"part" is in training mode\. It stays so after eval'):
        load_model(module, FRAMES[:1])


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda _, x: torch.digamma(x), r'digamma in the layer "1" has no ONNX form\. Replace'),
        (lambda _, x: x if x.sum() > 0 else -x, r'cannot be traced at the layer "1": .{,240}\. A trace cannot'),
        (lambda self, x: self.head(x[:, :2]), r'on its example inputs at the layer "1\.head"'),
        (lambda _, x: x.det()[None] * x, r'"1"'),
    ],
)
def test_a_refusal_names_the_layer(compute, message):
    with pytest.raises(QonnxError, match=message):
        quantize(
            nn.Sequential(nn.Linear(4, 4), Custom(compute), nn.Linear(4, 4)), passes="float", example_inputs=np.eye(4)
        )
