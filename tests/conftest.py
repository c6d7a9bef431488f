import json
import shutil
from typing import NamedTuple

import onnx
import pytest

from bnfold.cli import app, progress

pytest.register_assert_rewrite("tests.helpers")

from tests.helpers.nets import ROOT  # noqa: E402


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BNFOLD_TRACEBACK", "1")
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 3600)  # on a busy machine, a short run may take long
    return lambda *words: Ran(app.run([str(word) for word in words]), *capsys.readouterr())


@pytest.fixture
def save(tmp_path):
    def saved(model, name="model.onnx", external=False):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        model = onnx.ModelProto.FromString(model.SerializeToString())
        onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data", size_threshold=64)
        return path

    return saved


@pytest.fixture
def sample(tmp_path):
    return lambda name="resnet": shutil.copy(ROOT / "sample_models" / f"{name}.onnx", tmp_path / f"{name}.onnx")
