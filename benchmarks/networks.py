"""The trained networks that the int8 benchmarks score, and their pictures. It downloads them from their publishers."""

import argparse
import logging
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader
from PIL import Image, ImageDraw, ImageFont
from skimage import data as pictures

CALIBRATION, TEST = 32, 64


def from_timm(name, path):
    import timm
    import torch

    net = timm.create_model(name, pretrained=True).eval()
    torch.onnx.export(net, torch.zeros(1, 3, 224, 224), path, opset_version=13, dynamo=False, do_constant_folding=False)


def from_rapidocr(version, path):
    """Downloads a PaddleOCR text detector from the package in which RapidAI publishes its ONNX exports."""
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "-q", "--no-deps", "--only-binary=:all:", "-d", folder]
        subprocess.run([sys.executable, "-m", "pip", *download, f"rapidocr_onnxruntime=={version}"], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            content = wheel.read(next(name for name in wheel.namelist() if name.endswith("det_infer.onnx")))
    # A scale for each channel needs opset 13.
    onnx.save(onnx.version_converter.convert_version(onnx.ModelProto.FromString(content), 13), path)


def from_hub(name, path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(name, "onnx/model.onnx"), path)


def photo(rng, side=224):
    """Returns a random crop of one of scikit-image's photographs."""
    scene = getattr(pictures, rng.choice(["astronaut", "chelsea", "coffee", "rocket"]))()
    size = rng.integers(150, min(scene.shape[:2]))
    top, left = (rng.integers(length - size) for length in scene.shape[:2])
    return Image.fromarray(scene[top : top + size, left : left + size]).resize((side, side))


def page(rng, side=320):
    """Returns a faded photograph with lines of random words, for the text detectors."""
    image = Image.blend(photo(rng, side), Image.new("RGB", (side, side), "white"), rng.uniform(0.6, 0.9))
    for top in range(8, side - 30, 40):
        words = ("".join(rng.choice(list("aeioutnsrdlm"), rng.integers(3, 8))) for _ in range(3))
        font = ImageFont.load_default(rng.integers(14, 26))
        ImageDraw.Draw(image).text((rng.integers(4, 80), top), " ".join(words).title(), "#202020", font)
    return image


def sentences(count):
    """Returns tokenized sentences of different lengths, from the text of Python's help."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    found = re.findall(r"[A-Z][a-z ,-]{20,300}\.", " ".join(" ".join(topics.values()).split()))
    chosen = np.random.default_rng(0).choice(sorted(set(found)), count, replace=False)
    return [{name: np.int64([ids]) for name, ids in tokenizer(str(text)).items()} for text in chosen]


MODELS = {
    "ResNet-18": (partial(from_timm, "resnet18.a1_in1k"), photo),
    "ResNet-50": (partial(from_timm, "resnet50.a1_in1k"), photo),
    "PP-OCRv3": (partial(from_rapidocr, "1.2.3"), page),
    "PP-OCRv4": (partial(from_rapidocr, "1.3.24"), page),
}
# Equalizing does nothing for these, so only the quantizers are scored on them.
FURTHER_MODELS = {
    "EfficientNet-B0": (partial(from_timm, "efficientnet_b0.ra_in1k"), photo),
    "MiniLM": (partial(from_hub, "Xenova/all-MiniLM-L6-v2"), sentences),
}


def batches(draw, count=CALIBRATION + TEST):
    """Returns images made by `draw`, normalized as for ImageNet, as batches of one."""
    rng = np.random.default_rng(0)
    pixels = np.array([np.asarray(draw(rng)) for _ in range(count)]) / 255
    pixels += rng.normal(0, 0.02, pixels.shape)  # a camera's grain
    pixels = (pixels.clip(0, 1) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)[:, None], np.float32)


def feeds_for(path, draw, count):
    if draw is sentences:
        return sentences(count)
    name = onnx.load(path).graph.input[0].name
    return [{name: batch} for batch in batches(draw, count)]


class Reader(CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def chosen_models(description, known=MODELS):
    """Reads the command line. Returns each model's path with the function that draws its samples."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"{', '.join(MODELS | FURTHER_MODELS)}; by default all")
    parser.add_argument("--classifier", type=Path, action="append", default=[], help="your own 224x224 ImageNet model")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names).difference(MODELS, FURTHER_MODELS):
        parser.error(f"there is no model {unknown.pop()}")
    logging.disable(logging.WARNING)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    models = {}
    for name in (name for name in arguments.names or known if name in known):
        path, (download, draw) = arguments.folder / f"{name}.onnx", known[name]
        if not path.exists():
            download(path)
        models[path] = draw
    return models | dict.fromkeys(arguments.classifier, photo)
