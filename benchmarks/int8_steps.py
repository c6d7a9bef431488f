"""Shows what each step of `bnfold quantize` gains, by adding one after another.

python benchmarks/int8_steps.py FOLDER [--classifier MODEL.onnx] [NAME ...]
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
from networks import FURTHER_MODELS, MODELS, TEST, chosen_models, feeds_for
from scoring import GIVEN, decibels_and_latency

from bnfold.options import RunOptions
from bnfold.quantization import steps
from bnfold.quantization.method import table as method
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.writer import written

# In the order in which they are added. Without any, ranges are measured and weights rounded to nearest.
ADDED = {
    "+ fitting": method.fit_layers,
    "+ balancing": method.balance_channels,
    "+ factors": method.add_factors,
    "+ token scales": method.scale_tokens,
    "+ narrowing": method.narrow_ranges,
}


def plans_with_more_and_more_steps(plan, calibration):
    """A step runs once for each plan that it is given."""
    results = {}
    for count in range(len(ADDED) + 1):
        result = plan
        for _, step in method.METHOD:
            if step not in list(ADDED.values())[count:]:
                key = step, id(result)
                result = results[key] = results.get(key) or step(result, calibration)
        yield result


def levels_of(path, feeds):
    levels = []

    def score_each(plan, calibration):
        for result in plans_with_more_and_more_steps(plan, calibration):
            model = written(result)
            levels.append(decibels_and_latency(onnx.load(path), model.filled(model.proto), feeds[GIVEN:])[0])
        return result

    with tempfile.TemporaryDirectory() as folder, patch.object(steps, "METHOD", [("scoring", score_each)]):
        Path(folder, "inputs").mkdir()
        for number, feed in enumerate(feeds[:GIVEN]):
            np.savez(Path(folder, "inputs", f"{number}.npz"), **feed)
        options = QuantizeOptions(RunOptions(Path(folder, "inputs")))
        steps.quantize_file(lambda *_: None, path, Path(folder, "int8.onnx"), options)
    return levels


def main():
    models = chosen_models(__doc__, MODELS | FURTHER_MODELS)
    print(f"| Model | No step | {' | '.join(ADDED)} |\n|---|{'--:|' * (len(ADDED) + 1)}")
    for path, draw in models.items():
        levels = levels_of(path, feeds_for(path, draw, GIVEN + TEST))
        print(f"| {path.stem} | {' | '.join(f'{level:.1f}' for level in levels)} |", flush=True)


if __name__ == "__main__":
    main()
