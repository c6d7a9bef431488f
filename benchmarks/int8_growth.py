"""Shows how the time of `bnfold quantize` grows with the layers, and its memory with the samples. It needs Linux.

python benchmarks/int8_growth.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from models import blocks, resnet50

# Prints the peak memory of the process that does the work, which bnfold waits for.
RUN = """
import resource, sys, bnfold
bnfold.quantize(sys.argv[1], inputs=sys.argv[2], min_snr="none", fallback="none", input_check=False)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""
CASES = [
    ("30 blocks", lambda path: blocks(path, 30, 64), (64, 64, 4, 4)),
    ("300 blocks", lambda path: blocks(path, 300, 64), (64, 64, 4, 4)),
    ("ResNet-50", resnet50, (64, 3, 224, 224)),
    ("ResNet-50", resnet50, (256, 3, 224, 224)),
]


def main():
    print("| Model | Samples | Seconds | Peak MiB |\n|---|--:|--:|--:|")
    for name, write, shape in CASES:
        with tempfile.TemporaryDirectory() as folder:
            write(model := Path(folder, "model.onnx"))
            np.save(data := Path(folder, "x.npy"), np.random.default_rng(0).standard_normal(shape, np.float32))
            start = time.perf_counter()
            peak = subprocess.check_output([sys.executable, "-c", RUN, model, data], text=True).strip()
        print(f"| {name} | {shape[0]} | {time.perf_counter() - start:.1f} | {peak} |", flush=True)


if __name__ == "__main__":
    main()
