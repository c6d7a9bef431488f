"""Times bnfold, its peers and cp as whole processes, in alternating rounds. Needs Linux or macOS, and 8 GB of disk.

python benchmarks/fusers.py [--rounds N] [--real MODEL.onnx] [NAME ...]
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

from peer import PEERS, SIMPLIFIERS

CAP_SECONDS = 20
VERIFIED = "bnfold, verified"
EVERY_TOOL = ["cp", VERIFIED, *PEERS]
SAMPLE = Path(__file__).parents[1] / "sample_models" / "mobilenet.onnx"
# The generated models, and the tools that run on each besides bnfold.
PLAN = {
    "tiny_1": [],
    "half_gb": EVERY_TOOL,
    "three_gb": ["cp", VERIFIED],
    "resnet50_seeded": EVERY_TOOL,
    "tiny_1000": [VERIFIED, *PEERS],
    **{name: [] for name in ("tiny_3000", "tiny_30000", "residual_500", "residual_5000", "dense_200", "dense_2000")},
}
GROWTH = {"tiny_30000": "tiny_3000", "residual_5000": "residual_500", "dense_2000": "dense_200"}


class Run(NamedTuple):
    seconds: float
    mebibytes: float
    left: int | str


def command(tool, source, target):
    if tool == "cp":
        return ["cp", *source.parent.glob(f"{source.name}*"), target.parent]
    if tool in PEERS:
        return [sys.executable, Path(__file__).with_name("peer.py"), tool, source, target]
    return [sys.executable, "-m", "bnfold", "fuse", source, "-o", target, *["--no-verify"] * (tool != VERIFIED)]


def generate(name, path):
    from models import MODELS

    MODELS[name](path)


def count_normalizations(path):
    import onnx

    return sum(node.op_type == "BatchNormalization" for node in onnx.load(path, load_external_data=False).graph.node)


def measure(tool, source, folder, helper):
    target = folder / "out" / source.name
    target.parent.mkdir()
    os.sync()  # so that no tool pays for writing out what the one before it left in the cache
    start = time.perf_counter()
    child = subprocess.Popen(command(tool, source, target), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    cap = threading.Timer(CAP_SECONDS if tool in PEERS else 600, os.kill, (child.pid, signal.SIGKILL))
    cap.start()
    _, child.returncode, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    cap.cancel()
    failure = "capped" if seconds >= CAP_SECONDS else "failed"
    left = failure if child.returncode else helper.submit(count_normalizations, target).result()
    shutil.rmtree(target.parent)
    return Run(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), left)


def compare(name, runs, start_up):
    ours = runs["bnfold"].seconds
    ran = {tool: run.seconds for tool, run in runs.items() if run.left != "failed"}
    for title, tools in (("the fastest peer", PEERS), ("the fastest simplifier", SIMPLIFIERS)):
        if times := [ran[tool] for tool in tools if tool in ran]:
            yield f"{name}: {ours / min(times):.2f} times {title}; verified, {ran[VERIFIED] / min(times):.2f} times"
    if "cp" in ran:
        yield f"{name}: past start-up, {(ours - start_up) / ran['cp']:.1f} times cp"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=PLAN, help=f"generated models: {', '.join(PLAN)}")
    parser.add_argument("--real", action="append", default=[SAMPLE], help="an exported model to add; repeatable")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(", ".join(f"{name} {version(name)}" for name in ("onnx", "ml_dtypes", "numpy", *PEERS)))
    print("\n| Model | Tool | Seconds | Peak MiB | Normalizations left |\n|---|---|--:|--:|--:|")
    results, ratios = {}, []
    # A child's peak memory starts from its parent's, so everything large happens in a helper process.
    with ProcessPoolExecutor(1, get_context("spawn")) as helper:
        for name in dict.fromkeys(["tiny_1", *arguments.real, *arguments.models]):
            with tempfile.TemporaryDirectory() as scratch:
                source = Path(scratch) / f"{name}.onnx" if name in PLAN else Path(name)
                if name in PLAN:
                    helper.submit(generate, name, source).result()
                tools, runs = ["bnfold", *PLAN.get(name, EVERY_TOOL)], defaultdict(list)
                for number in range(arguments.rounds):
                    for tool in tools[:: -1 if number % 2 else 1]:
                        if not any(isinstance(run.left, str) for run in runs[tool]):
                            runs[tool].append(measure(tool, source, Path(scratch), helper))
            results[name] = {
                tool: Run(median(run.seconds for run in each), max(run.mebibytes for run in each), each[-1].left)
                for tool, each in runs.items()
            }
            for tool, run in results[name].items():
                print(f"| {source.stem} | {tool} | {run.seconds:.2f} | {run.mebibytes:.0f} | {run.left} |", flush=True)
            start_up = results["tiny_1"]["bnfold"].seconds
            ratios += compare(source.stem, results[name], start_up)
            if GROWTH.get(name) in results:
                large, small = (results[each]["bnfold"].seconds - start_up for each in (name, GROWTH[name]))
                ratios.append(f"{name}: past start-up, {large / small:.1f} times {GROWTH[name]}")
    print("", *ratios, sep="\n")


if __name__ == "__main__":
    main()
