import json
from pathlib import Path

import jsonschema
import pytest

from qonnx_tools import QonnxError
from qonnx_tools.config import load_job, make_job
from qonnx_tools.config.json_schema import json_schema
from qonnx_tools.config.values import c_name
from qonnx_tools.config.yaml_files import read_yaml
from qonnx_tools.data.paths import native_path
from qonnx_tools.passes.registry import recipes

ROOT = Path(__file__).parents[2]
TEXT = """\
model: mes modèles/réseau 1.onnx
calibration: {path: 2024-01-31, scale: 1/255, offset: 1e-3}
target: Cortex-M0+
flash: 1.5 MB
ram: 64kb
name: no
firmware: CMake
passes:
  - simplify
  - calibrate: {method: percentile, percentile: 9.99e1}
"""


def load(tmp_path, text, **overrides):
    (tmp_path / "passes.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_job(tmp_path / "passes.yaml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    job = load(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    config = job.config
    assert job.path(config.model) == tmp_path / native_path("mes modèles/réseau 1.onnx")
    assert (config.calibration.path, *config.calibration.scale.values()) == (Path("2024-01-31"), (1 / 255,))
    assert tuple(*config.calibration.offset.values()) == (0.001,)
    assert (config.target, config.flash, config.ram) == ("cortex-m0plus", 1536 * 1024, 65536)
    assert (config.prefix, config.firmware, job.passes[1].percentile) == ("no", ("cmake",), 99.9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: a.onnx", r':1: unknown key "modle"\. Did you mean "model"\?'),
        ("target: rv32", r'yaml: "model" is missing'),
        ("model: a\n\nmodel: b", r':3: the key "model" is given twice'),
        ("model: a\nTARGET: rv32", r':2: unknown key "TARGET"\. Did you mean "target"'),
        ("model: a\ntarget: cortex-m44", r':2: target: unknown value "cortex-m44"\. Did you mean "cortex-m4"'),
        ("model: a\nram: lots", r':2: ram: "lots" is not a size'),
        ("model: a\nram: 1,024", r':2: ram: "1,024" is not a size'),
        ("model: a\nram: true", r":2: ram: expected"),
        ("model: a\nname: my net", r':2: name: .* as in "my_net"'),
        ("model: a\nname: stdint", r":2: name: .* would hide a header"),
        ("model: a\ncalibration:\n  path: b\n  limt: 3", r':4: unknown key "limt"\. Did you mean "limit"'),
        ("model: a\ninputs:\n  x: [1, -2]", r":3: inputs\.x: expected greater than or equal to 0, not -2"),
        ("model: a\npasses:\n- simplify\n- fuse_batchnrom", r':4: unknown pass .* Did you mean "fuse_batchnorm"'),
        ("model: a\npasses:\n- calibrate:\n    metod: kld", r':4: the pass "calibrate" has no option "metod"'),
        ("model: a\npasses: {simplify: 1}", r":2: passes: write a recipe's name, or a list"),
        ("model: a\npasses: int9", r':2: unknown recipe "int9"'),
        ("model: a\nplugins: gone.py", r':2: cannot import the plugin "gone.py"'),
        ("model: a\ntarget: onnx\nram: 5", r'"ram" is about C'),
        ("model: a\npasses:\n\t- simplify", r":3: not valid YAML: .* Indent with spaces"),
        ('model: "C:\\models\\a.onnx"', r":1: not valid YAML: .* Windows path"),
        ("model: !!python/object/apply:os.getcwd []", r":1: not valid YAML"),
        ("# Pasted.\nmodel:\xa0a\ntarget: rv32", r":2: a no-break space"),
        ("```yaml\nmodel: a\n```", r":1: not valid YAML: .* Remove the lines of ```"),
        ("model: a\ncalibration:\n  path: b\n  ignore: *.json", r":4: not valid YAML: .* Put quotes round a pattern"),
        ("model: a\ncalibration: {path: b, labels: true}", r":2: calibration\.labels: give the name or the position"),
        ("model: a\ncalibration: {path: b, scale: half}", r":2: calibration\.scale: expected a valid number"),
        ("model: a\ncalibration:\n  path: b\n  scale:\n    x: 1/0", r":5: calibration\.scale\.x: .1/0. is not a"),
        ("model: &a [*a]", r"holds itself"),
        ("a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)), r"the limit"),
        ("- simplify", r"expected lines such as"),
        ("# Nothing yet.", r"expected lines such as"),
        ("", r"the file is empty"),
        ("model: é.onnx".encode("cp1252"), r"not a YAML file in UTF-8"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(QonnxError, match=message):
        load(tmp_path, text)


def test_an_override_keeps_the_other_keys_of_a_source_and_is_not_blamed_on_the_file(tmp_path):
    job = load(tmp_path, "model: a\ncalibration: b.npz", **{"calibration.limit": 3})
    assert (job.config.calibration.path, job.config.calibration.limit) == (Path("b.npz"), 3)
    with pytest.raises(QonnxError, match=r"^target: unknown value"):
        load(tmp_path, "model: a\ntarget: rv32", target="z80")


def test_a_size_may_have_a_no_break_space(tmp_path):
    assert load(tmp_path, "model: a\nram: 16\xa0KB").config.ram == 16384


@pytest.mark.parametrize(
    ("text", "name"), [("Réseau v2.1", "reseau_v2_1"), ("3d", "net_3d"), ("模型", "net"), ("math", "net_math")]
)
def test_any_file_name_gives_a_name_in_c(text, name):
    assert c_name(text) == name


def test_the_schema_takes_our_examples_and_refuses_misspellings():
    schema = json.loads(json.dumps(json_schema()))
    jsonschema.Draft202012Validator.check_schema(schema)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert all(is_valid(read_yaml(path).content) for path in ROOT.glob("models/*/passes.yaml"))
    assert all(
        is_valid({"model": "a", "passes": passes}) for passes in (*recipes(), [{"calibrate": {"method": "kld"}}])
    )
    assert is_valid({"model": "a", "ram": "64 KB", "firmware": "cmake", "calibration": {"path": "b", "scale": "1/255"}})
    for wrong in ({"taget": "rv32"}, {"target": "z80"}, {"passes": [{"calibrate": {"metod": "kld"}}]}):
        assert not is_valid({"model": "a"} | wrong)


def test_paths_may_have_backslashes_and_start_with_a_tilde(tmp_path):
    job = make_job({"model": r"models\net.onnx", "calibration": "~old.npz", "output": "~/build"})
    assert job.path(job.config.model) == Path("models", "net.onnx")
    assert job.config.calibration.resolved(tmp_path).path == tmp_path / "~old.npz"
    assert job.path(job.config.output) == Path.home() / "build"


@pytest.mark.parametrize("key", ["model", "calibration", "output"])
@pytest.mark.parametrize("text", ["data\0.npz", "\ud800"])
def test_text_that_cannot_be_a_path_is_refused(key, text):
    with pytest.raises(QonnxError, match=key):
        make_job({"model": "net.onnx", key: text})
