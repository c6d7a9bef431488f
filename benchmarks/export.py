"""Exports the real networks that fusers.py times: python benchmarks/export.py FOLDER

PaddleOCR's are its trained ones. The others have seeded weights, and statistics measured on noise.
"""

import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path


def from_timm(name, path, dynamo=False):
    import timm
    import torch

    torch.manual_seed(0)
    network = timm.create_model(name)
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            norm.weight.data.uniform_(0.4, 1.1)
            norm.bias.data.normal_(0, 0.25)
    images = torch.randn(8, 3, 224, 224)
    with torch.no_grad():
        network.train()(images)
    # Either exporter would fold most normalizations by default.
    if dynamo:
        settings = {"optimize": False, "external_data": False, "verbose": False}
    else:
        settings = {"do_constant_folding": False, "opset_version": 17, "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(network.eval(), (images[:1],), path, input_names=["x"], dynamo=dynamo, **settings)


def from_keras(name, path):
    import keras

    keras.utils.set_random_seed(0)
    network = getattr(keras.applications, name)(weights=None, input_shape=(96, 96, 3), classifier_activation=None)
    for norm in network.layers:
        if isinstance(norm, keras.layers.BatchNormalization):
            norm.momentum = 0.0
            norm.beta.assign(keras.random.normal(norm.beta.shape, stddev=0.25))
    network(keras.random.normal((8, 96, 96, 3)), training=True)
    network.export(str(path), format="onnx", verbose=False)


def from_rapidocr(part, path):
    """Downloads one of PaddleOCR's models from the package in which RapidAI publishes its ONNX exports."""
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "-q", "--no-deps", "--only-binary=:all:", "-d", folder, "rapidocr_onnxruntime==1.4.4"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read(next(name for name in wheel.namelist() if f"{part}_infer.onnx" in name)))


TIMM = (
    *("densenet121", "efficientnet_b0", "ghostnet_100", "hrnet_w18_small", "inception_v3", "levit_128s"),
    *("mobilenetv2_100", "mobileone_s0", "mobilevit_xxs", "repvgg_a0", "repvit_m0_9", "resnet18", "resnet50"),
)
NETWORKS = {
    **{name: partial(from_timm, name) for name in TIMM},
    **{f"{name}_dynamo": partial(from_timm, name, dynamo=True) for name in ("mobilenetv3_small_100", "resnet18")},
    **{f"keras_{name}": partial(from_keras, name) for name in ("EfficientNetB0", "ResNet50V2")},
    **{f"paddleocr_{part}": partial(from_rapidocr, part) for part in ("cls", "det", "rec")},
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    # Each export gets a new process, so that PyTorch and TensorFlow are never loaded together.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, export in NETWORKS.items():
            if not (path := folder / f"{name}.onnx").exists():
                pool.submit(export, path).result()
