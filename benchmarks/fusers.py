"""Times bnfold, its peers and cp as whole processes, in alternating rounds. Needs Linux or macOS, and 8 GB of disk.

python benchmarks/fusers.py [--rounds N] [--networks FOLDER] [--real MODEL.onnx] [--peer NAME] [GROUP ...]
"""

import argparse
import compileall
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

from peer import PEERS, PLAIN_RUN, SIMPLIFIERS

CAP_SECONDS = 20
VERIFIED, EQUALIZED = "bnfold, verified", "bnfold, equalized and verified"
EVERY_TOOL = ["bnfold", "cp", VERIFIED, *PEERS]
SAMPLE = str(Path(__file__).parents[1] / "sample_models" / "mobilenet.onnx")
START_UP = "tiny_1"
# Each group lists pairs of a model and a tool. Their runs alternate with each other and with START_UP, so that a change
# in the machine's speed affects them all alike.
GROUPS = {
    "sample": [(SAMPLE, tool) for tool in EVERY_TOOL if tool != "cp"],
    "half_gb": [("half_gb", tool) for tool in EVERY_TOOL],
    "three_gb": [("three_gb", tool) for tool in ("bnfold", "cp", VERIFIED)],
    "resnet50_seeded": [("resnet50_seeded", tool) for tool in EVERY_TOOL],
    "tiny_1000": [("tiny_1000", tool) for tool in EVERY_TOOL if tool != "cp"],
    "large_image": [("large_image", tool) for tool in (VERIFIED, PLAIN_RUN)],
    "equalize": [("resnet50_seeded", tool) for tool in (VERIFIED, EQUALIZED)],
    "equalize_growth": [("blocks_3", EQUALIZED), ("blocks_30", EQUALIZED)],
    "outputs_growth": [("outputs_300", VERIFIED), ("outputs_3000", VERIFIED)],
    "tiny_growth": [("tiny_3000", "bnfold"), ("tiny_30000", "bnfold")],
    "residual_growth": [("residual_500", "bnfold"), ("residual_5000", "bnfold")],
    "dense_growth": [("dense_200", "bnfold"), ("dense_2000", "bnfold")],
}


class Run(NamedTuple):
    """One measurement. `left` is the number of normalizations left in the result, or else "failed" or "capped"."""

    seconds: float
    mebibytes: float
    left: int | str


def command(tool, source, target):
    if tool == "cp":
        return ["cp", *source.parent.glob(f"{source.name}*"), target.parent]
    if tool in (*PEERS, PLAIN_RUN):
        return [sys.executable, Path(__file__).with_name("peer.py"), tool, source, target]
    flags = {VERIFIED: [], EQUALIZED: ["--equalize"]}.get(tool, ["--no-verify"])
    return [sys.executable, "-P", "-m", "bnfold", "fuse", source, "-o", target, *flags]


def generate(name, path):
    from models import MODELS

    MODELS[name](path)


def count_normalizations(path):
    import onnx

    return sum(node.op_type == "BatchNormalization" for node in onnx.load(path, load_external_data=False).graph.node)


def measure(tool, source, folder, helper):
    """Runs a tool on a model once, as a process of its own, and returns the Run."""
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
    written = source if tool == PLAIN_RUN else target
    left = failure if child.returncode else helper.submit(count_normalizations, written).result()
    shutil.rmtree(target.parent)
    return Run(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), left)


def run_group(entries, rounds, helper):
    """Measures each pair of a model and a tool in alternating rounds. Returns its median time and its peak memory."""
    runs = {entry: [] for entry in ((START_UP, entries[0][1]), *entries)}
    with tempfile.TemporaryDirectory() as scratch:
        paths = {name: Path(name) if name.endswith(".onnx") else Path(scratch, f"{name}.onnx") for name, _ in runs}
        for name, path in paths.items():
            if not name.endswith(".onnx"):
                helper.submit(generate, name, path).result()
        for number in range(rounds):
            for name, tool in list(runs)[:: -1 if number % 2 else 1]:
                if not any(isinstance(run.left, str) for run in runs[name, tool]):
                    runs[name, tool].append(measure(tool, paths[name], Path(scratch), helper))
    return {
        (paths[name].stem, tool): Run(
            median(run.seconds for run in repeats), max(run.mebibytes for run in repeats), repeats[-1].left
        )
        for (name, tool), repeats in runs.items()
    }


def ratios(results, start_up):
    """Yields sentences that compare a group's first entry with its other tools and models."""
    name, subject = next(iter(results))
    (_, ours), *larger = [(model, run.seconds) for (model, tool), run in results.items() if tool == subject]
    ran = {tool: run.seconds for (_, tool), run in results.items() if run.left != "failed"}
    yield f"{name}: start-up takes {start_up:.2f} s"
    for title, tools in (("the fastest peer", PEERS), ("the fastest simplifier", SIMPLIFIERS)):
        if times := [ran[tool] for tool in tools if tool in ran]:
            yield f"{name}: {ours / min(times):.2f} times {title}; verified, {ran[VERIFIED] / min(times):.2f} times"
    if "cp" in ran:
        yield f"{name}: past start-up, {(ours - start_up) / ran['cp']:.1f} times cp"
    if PLAIN_RUN in ran:
        share = results[name, VERIFIED].mebibytes / results[name, PLAIN_RUN].mebibytes
        yield f"{name}: {share:.2f} times the memory of one plain run"
    for other, seconds in larger:
        memory = results[other, subject].mebibytes / results[name, subject].mebibytes
        growth = (seconds - start_up) / (ours - start_up)
        yield f"{other}: past start-up, {growth:.1f} times {name}, in {memory:.1f} times its memory"


def network_table(paths, rounds, helper):
    """Yields a table of each network's time as a multiple of onnxruntime's, with the median and the worst."""
    tools = ("bnfold", VERIFIED, EQUALIZED)
    rows = []
    yield "| Network | onnxruntime, seconds | `--no-verify` | Verified | `--equalize`, verified |"
    yield "|---|--:|--:|--:|--:|"
    for path in paths:
        runs = run_group([(str(path), tool) for tool in ("onnxruntime", *tools)], rounds, helper)
        if failed := [tool for (_, tool), run in runs.items() if isinstance(run.left, str)]:
            raise SystemExit(f"{failed[0]} failed on {path}")
        seconds = runs[path.stem, "onnxruntime"].seconds
        rows.append([runs[path.stem, tool].seconds / seconds for tool in tools])
        yield f"| {path.stem} | {seconds:.2f} | {' | '.join(f'{ratio:.1f}' for ratio in rows[-1])} |"
    for title, summary in (("Median", median), ("Worst", max)):
        yield f"| {title} | | {' | '.join(f'{summary(column):.1f}' for column in zip(*rows, strict=True))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", help=f"networks, {', '.join(GROUPS)}; by default all")
    parser.add_argument("--networks", type=Path, help="a folder of models for the group `networks`; see export.py")
    parser.add_argument("--real", action="append", default=[], help="an exported .onnx model to add; repeatable")
    parser.add_argument("--peer", action="append", choices=PEERS, help="leave out the other peers; repeatable")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    peers = arguments.peer or PEERS
    groups = [[(path, tool) for tool in EVERY_TOOL] for path in arguments.real]
    chosen = arguments.groups or ["networks", *GROUPS]
    groups += [GROUPS[name] for name in chosen if name != "networks"]
    networks = sorted(arguments.networks.glob("*.onnx")) if arguments.networks and "networks" in chosen else []
    groups = [[(name, tool) for name, tool in group if tool in peers or tool not in PEERS] for group in groups]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # pip compiled the peers when it installed them, but bnfold may be an editable install.
    compileall.compile_dir(Path(find_spec("bnfold").origin).parent, quiet=1)
    print(", ".join(f"{name} {version(name)}" for name in ("onnx", "ml_dtypes", "numpy", "typer", *peers)))
    lines = []
    # A child's peak memory starts from its parent's, so everything large happens in a helper process.
    with ProcessPoolExecutor(1, get_context("spawn")) as helper:
        if networks:
            print()
            for line in network_table(networks, arguments.rounds, helper):
                print(line, flush=True)
        if groups:
            print("\n| Model | Tool | Seconds | Peak MiB | Normalizations left |\n|---|---|--:|--:|--:|")
        for entries in groups:
            results = run_group(entries, arguments.rounds, helper)
            start_up = results.pop((START_UP, entries[0][1])).seconds
            for (name, tool), run in results.items():
                print(f"| {name} | {tool} | {run.seconds:.2f} | {run.mebibytes:.0f} | {run.left} |", flush=True)
            lines += ratios(results, start_up)
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
