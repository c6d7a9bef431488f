"""One graph, ready to be run on batch after batch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bnfold.analysis.dataflow import Dataflow
from bnfold.model.dtypes import FLOATS, Array, elem_type_of, numpy_type
from bnfold.model.precision import Precision
from bnfold.model.signature import declared, fed_inputs
from bnfold.runtime.engine import DoesNotRunError, Engine, Missing, Values
from bnfold.runtime.stages import named_tensors


@dataclass(frozen=True)
class Runner:
    """Runs the graph as its file spells it. `title` is what messages call the model."""

    engine: Engine
    flow: Dataflow
    precision: Precision
    title: str = "the original"

    def tensors(self, feeds: Values, names: Mapping[str, str]) -> Iterator[Values]:
        """The wanted tensors, a stage at a time. `names` gives the graph's name for each."""
        outputs = set(self.flow.outputs)
        for found in named_tensors(self.engine, self.flow, self._widened(feeds), names, self.precision):
            for name, value in found.items():
                if isinstance(value, Missing) and name in outputs:
                    raise DoesNotRunError(f"{self.title} can't be run: {value.reason}")
            yield found

    def outputs(self, feeds: Values) -> Values:
        stages = self.tensors(feeds, {name: name for name in self.flow.outputs})
        return {name: value for found in stages for name, value in found.items()}

    def each_array(self, feeds: Values) -> Iterator[tuple[str, Array]]:
        """Every input and every computed tensor."""
        for found in self.tensors(feeds, {name: name for name in (*feeds, *self.flow.producers)}):
            yield from ((name, value) for name, value in found.items() if isinstance(value, np.ndarray))

    def in_declared_types(self, feeds: Values) -> Values:
        """A float16 version of a model is fed the original's data."""
        types = {value.name: declared(value)[0] for value in fed_inputs(self.flow.model.proto)}
        return feeds | {
            name: value.astype(numpy_type(types[name]), copy=False)
            for name, value in feeds.items()
            if isinstance(value, np.ndarray) and elem_type_of(value) in FLOATS and types.get(name) in FLOATS
        }

    def _widened(self, feeds: Values) -> Values:
        return {name: self.precision.value(value) for name, value in self.in_declared_types(feeds).items()}
