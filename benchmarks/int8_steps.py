"""Shows what each step of `bnfold quantize` gains, by adding one after another.

python benchmarks/int8_steps.py FOLDER [--classifier MODEL.onnx] [NAME ...]
"""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
from networks import FURTHER_MODELS, MODELS, TEST, chosen_models, feeds_for
from scoring import GIVEN, decibels_and_latency

from bnfold.options import RunOptions
from bnfold.quantization import planner, steps
from bnfold.quantization.method import steps as method
from bnfold.quantization.options import QuantizeOptions


def unchanged(plan, *_):
    return plan


# The steps in the order in which they are added. Each has its module, its name, and a stub that disables it.
ADDED = {
    "+ fitting": (method, "fit_layers", unchanged),
    "+ balancing": (method, "balance_channels", unchanged),
    "+ token scales": (method, "scale_tokens", unchanged),
    "+ narrowing": (planner, "narrow_ranges", lambda plan, *_: (plan, {})),
    "+ factors": (planner, "places_for_factors", lambda *_: ()),
}


def levels_of(path, feeds):
    """Yields the signal-to-noise ratio with no step, and then with each further step."""
    with tempfile.TemporaryDirectory() as folder:
        inputs, output = Path(folder, "inputs"), Path(folder, "int8.onnx")
        inputs.mkdir()
        for number, feed in enumerate(feeds[:GIVEN]):
            np.savez(inputs / f"{number}.npz", **feed)
        for count in range(len(ADDED) + 1):
            with ExitStack() as stack:
                for stand_in in list(ADDED.values())[count:]:
                    stack.enter_context(patch.object(*stand_in))
                steps.quantize_file(lambda *_: None, path, output, QuantizeOptions(RunOptions(inputs)))
            yield decibels_and_latency(onnx.load(path), onnx.load(output), feeds[GIVEN:])[0]


def main():
    models = chosen_models(__doc__, MODELS | FURTHER_MODELS)
    print(f"| Model | No step | {' | '.join(ADDED)} |\n|---|{'--:|' * (len(ADDED) + 1)}")
    for path, draw in models.items():
        levels = levels_of(path, feeds_for(path, draw, GIVEN + TEST))
        print(f"| {path.stem} | {' | '.join(f'{level:.1f}' for level in levels)} |", flush=True)


if __name__ == "__main__":
    main()
