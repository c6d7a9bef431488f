"""Random graphs of every operator that takes part in a fold, judged by onnxruntime."""

import numpy as np
import pytest

import bnfold
from bnfold.rewriting.chains import SCALER
from bnfold.rules.pass_through import CARRIERS
from bnfold.rules.targets import INPUT_SIDE, OUTPUT_SIDE
from tests.helpers.nets import fold, operators
from tests.helpers.random_graphs import SIZE, random_case


def test_every_operator_of_every_table_is_in_the_random_graphs():
    found = {op_type for seed in range(8 * 60) for op_type in operators(random_case(seed)[0])}
    assert {name.rpartition("::")[2] for name in (*CARRIERS, *INPUT_SIDE, *OUTPUT_SIDE, SCALER)} - found == set()


@pytest.mark.parametrize("batch", range(8))
def test_random_graphs_keep_their_values(batch):
    kinds = set()
    for seed in range(60 * batch, 60 * batch + 60):
        model, options = random_case(seed)
        try:
            # Errors add up along the graph, and older runtimes compute a layer's variance less accurately.
            kinds |= {each.kind for each in fold(model, tolerance=1e-4, **options).folded}
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert kinds >= {"backward", "forward", "leftover", "branches"}


@pytest.mark.parametrize("seed", range(1148, 1156))
def test_verification_agrees(seed):
    model, options = random_case(seed)
    result = bnfold.fuse(model, shape={"N": SIZE} if seed % 3 == 0 else None, **options)
    assert not result.folded or np.max([each.error for each in result.verification.changes]) < 1e-5
