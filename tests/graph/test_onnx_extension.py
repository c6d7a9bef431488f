"""Shape inference runs without `import onnx`, and a later import still works."""

import subprocess
import sys

import onnx

from tests.helpers.nets import ROOT, build

PROGRAM = """
import sys, bnfold
for _ in range(2):
    assert not bnfold.fuse(sys.argv[1], verify=False).kept
assert "onnx.onnx_cpp2py_export.shape_inference" in sys.modules, "the model needs no shape inference"
assert not {"onnx", "ml_dtypes"} & sys.modules.keys()
import onnx
assert onnx.onnx_cpp2py_export.checker.ValidationError is onnx.checker.ValidationError
onnx.checker.check_model(onnx.load(sys.argv[1]), full_check=True)
assert not bnfold.fuse(sys.argv[1], verify=False).kept
"""


def test_onnx_can_be_imported_after_shape_inference(tmp_path):
    model = build(lambda n: n.Gemm(n.Flatten(n.bn(n.MaxPool(n.opaque(), kernel_shape=[2, 2]))), n.normal(36, 3)))
    onnx.save(model, tmp_path / "model.onnx")
    command = [sys.executable, "-W", "error", "-c", PROGRAM, tmp_path / "model.onnx"]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (finished.returncode, finished.stderr) == (0, "")
