"""Tries two models on one input after another, and keeps the strongest verdict on each change and output."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from bnfold.data.batch import Batch
from bnfold.data.input_shapes import Aspect, Shapes
from bnfold.data.inputs import Inputs
from bnfold.data.model_inputs import NoInputsError
from bnfold.graph.index import Index
from bnfold.graph.io.read import load
from bnfold.graph.proto import GraphProto
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.pairs import pair_by_name
from bnfold.runtime.limits import memory_limit
from bnfold.runtime.sessions import DoesNotRunError
from bnfold.verification.change_batch import TestInput, name_and_shape
from bnfold.verification.change_checker import ChangeChecker
from bnfold.verification.context import Context
from bnfold.verification.end_to_end import OutputChecker
from bnfold.verification.probes.lengths import LengthSearch, OutOfReachError
from bnfold.verification.result import Comparison
from bnfold.verification.verdicts import Verdict, Verdicts, has_failed, merged, worse
from bnfold.verification.whole_file import WholeFile
from bnfold.wording import listed


class InputLoop:
    """Checks the changes and the outputs on a series of model inputs, and accumulates the verdicts."""

    def __init__(self, context: Context, diff: Diff, inputs: Inputs, files: list[WholeFile]) -> None:
        self._context = context
        self._inputs = inputs
        self._diff = diff
        has_functions = any(flow.model.proto.functions for flow in diff.flows)
        self._inlined_diff = _inlined(diff) if diff.changes and has_functions else None
        self._output_checker = OutputChecker(context, diff, files)
        self._forget_evidence()
        self._first_size: Shapes = {}
        self.input_shapes: Shapes = {}

    def _forget_evidence(self) -> None:
        """Start again with no verdicts. A run that fails midway loses its verdicts, so its tests must be repeated."""
        self._changes = ChangeChecker(self._context, self._diff)
        self._inlined = ChangeChecker(self._context, self._inlined_diff) if self._inlined_diff else None
        self._verdicts: Verdicts = {}
        self._outputs: dict[str, Comparison] = {}
        self.samples = 0

    @property
    def verdicts(self) -> list[Verdict]:
        """The verdict on each change so far, with those inside inlined functions first."""
        calls = list(self._changes.listed(self._verdicts))
        inner = list(self._inlined.listed(self._verdicts)) if self._inlined else []
        # A call that can't be run as a whole is covered by the verdicts on its parts.
        return inner + [verdict for verdict in calls if not inner or isinstance(verdict, Comparison)]

    @property
    def outputs(self) -> list[Comparison]:
        return list(self._outputs.values())

    @property
    def moved_names(self) -> list[str]:
        return sorted(self._changes.moved_names())

    @property
    def assumed(self) -> tuple[str, ...]:
        return self._inputs.assumed

    def run_first_inputs(self) -> None:
        """Check the user's data, or else random inputs at the first size on which the original runs.

        Raises DoesNotRunError if the original doesn't run on the data or shapes that the user gave.
        """
        options = self._context.options
        candidates = self._inputs.candidates()
        chosen_by_user = bool(options.run.inputs or options.run.shape)
        if chosen_by_user or candidates[1:]:
            for tried, shapes in enumerate(self._likeliest_first(candidates), 1):
                self._first_size = shapes
                try:
                    return self._run(self._inputs.samples(self._first_size), is_primary=True, must_run=True)
                except DoesNotRunError:
                    if chosen_by_user and tried == len(candidates):
                        raise
                    self._forget_evidence()
        # Even if the original runs at no size, the changes can still be checked on synthetic values.
        self._first_size = candidates[0]
        return self._run(self._inputs.samples(self._first_size), is_primary=True, must_run=False)

    def _likeliest_first(self, candidates: list[Shapes]) -> Iterator[Shapes]:
        """Yield the first candidate input size, then the others on which the original runs, and then the rest.

        One plain run of the original shows whether it accepts a size much faster than a full check does.
        """
        yield candidates[0]
        failing = []
        for shapes in candidates[1:]:
            sample = self._inputs.random_sample(shapes)
            with memory_limit(self._diff.weight_bytes, sample.nbytes):
                fails = self._output_checker.original_refuses(sample.feeds)
            if fails:
                failing.append(shapes)
            else:
                yield shapes
        yield from failing

    def run_other_inputs(self) -> None:
        """Check inputs of other sizes, and other values for boolean and integer inputs, if that could add evidence.

        Any input on which the original fails is skipped.
        """
        diff = self._changes.diff
        if not self._changes.depends_on_inputs and not _declares_new_shapes(diff.original.graph, diff.other.graph):
            return
        covered = Aspect(0)
        for size in self._inputs.other_sizes(self._first_size):
            if size.differs_in not in covered and self._try(self._inputs.random_sample(size.shapes)):
                covered |= size.differs_in
        for sample in self._inputs.other_values(self._first_size):
            self._try(sample)
        checkers = filter(None, (self._changes, self._inlined))
        reaches = [reach for checker in checkers for reach in checker.reaches() if reach.of_sizes]
        if reaches and (usual := self._inputs.shapes.length_of(self._first_size or self.input_shapes)):
            LengthSearch(reaches, self._try_length, usual).reach_all()

    def _try_length(self, length: int) -> bool:
        """Check an input whose dynamic sizes have this length, and return whether the original ran on it."""
        shapes = self._inputs.shapes.of_length(self._first_size, length)
        if shapes is None:
            raise OutOfReachError
        try:
            return self._try(self._inputs.random_sample(shapes))
        except NoInputsError:
            raise OutOfReachError from None

    def _try(self, sample: Batch) -> bool:
        """Check one more input, and return whether the original ran on it. After any failure, it is skipped."""
        if not any(map(has_failed, (*self.verdicts, *self.outputs))):
            with suppress(DoesNotRunError):
                self._run([sample], is_primary=False, must_run=True)
                return True
        return False

    def _run(self, samples: Iterable[Batch], is_primary: bool, must_run: bool) -> None:
        """Check the changes and then the outputs on each sample, and merge the verdicts with the earlier ones."""
        context = self._context
        for sample in samples:
            context.sample = sample
            values = {name: context.precision.value(value) for name, value in sample.feeds.items()}
            where = listed(name_and_shape(name, value) for name, value in values.items())
            real = TestInput(values, f"{sample.kind} in {where}" if where else "no input", is_primary=is_primary)
            with (
                memory_limit(self._changes.diff.weight_bytes, sample.nbytes),
                self._output_checker.running_in_background(sample.feeds),
            ):
                verdicts, expected = self._changes.check(real, must_run)
                if self._inlined:
                    verdicts |= self._inlined.check(real, must_run=False).verdicts
                self._verdicts = merged(self._verdicts, verdicts, keep_larger_error=is_primary)
                passed = not any(map(has_failed, self.verdicts))
                outputs = self._output_checker.compare(real, sample.feeds, expected, passed)
            for output in outputs:
                known = self._outputs.setdefault(output.tensor, output)
                if is_primary or not output.passed:
                    self._outputs[output.tensor] = worse(known, output)
            if is_primary:
                self.input_shapes = sample.shapes
                self.samples += sample.count


def _inlined(diff: Diff) -> Diff:
    """Compare the two models with their functions inlined, so that a change inside a function can be located.

    Folding uses the same inliner, so this comparison would miss a bug in it. The models are therefore also compared
    without inlining.
    """
    copies = [load(flow.model.path or flow.model.proto) for flow in diff.flows]
    for copy in copies:
        Index(copy).inline_every_call()
    return Diff.of(copies[0], copies[1], pair_by_name(copies[0].proto, copies[1].proto))


def _declares_new_shapes(original: GraphProto, other: GraphProto) -> bool:
    """Whether the second model declares a shape that the original does not. It may be right at one size only."""
    before = {value.name: value.type for value in (*original.value_info, *original.output)}
    made = {name for node in other.node for name in node.output}
    return any(
        value.name in made and value.type.tensor_type.shape.dim and before.get(value.name) != value.type
        for value in (*other.value_info, *other.output)
    )
