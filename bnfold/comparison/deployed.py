"""Runs the second model as a user's program would: whole, in a default onnxruntime session."""

from collections.abc import Sequence
from math import inf
from pathlib import Path

from bnfold.analysis.operators import QUANTIZED_WORDS
from bnfold.model.dtypes import BFLOAT16
from bnfold.model.precision import float_types
from bnfold.model.stored import Model
from bnfold.results import OutputCloseness
from bnfold.runtime.engine import DoesNotRunError, Values
from bnfold.runtime.limits import loop_seconds
from bnfold.runtime.sessions import RunError, Session, operators
from bnfold.runtime.whole import load_whole

_WORTH_A_WARNING_DB = 3.0
# Above this, a difference between two sessions is only the order of their float operations.
_NEARLY_EXACT_DB = 60.0
SATURATION = (
    "on x86 without VNNI, onnxruntime's uint8 x int8 products saturate unless the session has the entry "
    "session.x64quantprecision=1"
)


class DefaultSession:
    """Raises DoesNotRunError if onnxruntime can't load the model. `is_judged` means that its outputs are the result."""

    def __init__(self, model: Model, custom_ops: Sequence[Path], is_judged: bool) -> None:
        self.is_judged, self._model = is_judged, model
        self._session: Session | None = None
        self._failure: RunError | None = None
        if BFLOAT16 in float_types(model.proto) and not is_judged:
            return  # onnxruntime has no kernels for it, so such a model is measured in float32
        try:
            self._session = load_whole(model, custom_ops, optimize=True)
        except RunError as error:
            self._fail(error)
            try:
                load_whole(model, custom_ops)
            except RunError as plain:
                raise DoesNotRunError(f"the second model can't be run: onnxruntime can't load it ({plain})") from None

    def run(self, feeds: Values) -> Values | None:
        if self._session is None or self._failure:
            return None
        outputs = list(dict.fromkeys(value.name for value in self._model.proto.graph.output))
        try:
            return self._session.run(outputs, feeds, loop_seconds(self._model.file_bytes))
        except RunError as error:
            self._fail(error)
            return None

    def forget_failed_runs(self) -> None:
        """Call this before trying inputs of another size."""
        if self._session:
            self._failure = None

    def warnings(self, spelled: Sequence[OutputCloseness], deployed: Sequence[OutputCloseness]) -> list[str]:
        if self._failure:
            return [f"the second model runs only with onnxruntime's optimizations off ({self._failure})"]
        levels = {each.tensor: each.worst_snr_db for each in spelled}
        losses = [
            (levels[each.tensor] - each.worst_snr_db, each)
            for each in deployed
            if each.worst_snr_db < min(levels.get(each.tensor, -inf) - _WORTH_A_WARNING_DB, _NEARLY_EXACT_DB)
        ]
        if not losses:
            return []
        worst = max(losses, key=lambda each: each[0])[1]
        is_quantized = any(word in op for op in operators(self._model.proto) for word in QUANTIZED_WORDS)
        cause = f"{SATURATION}; " if is_quantized else ""
        return [
            f"in a default onnxruntime session on this machine, `{worst.tensor}` has only {worst.worst_snr_db:.1f} dB; "
            f"{cause}`bnfold compare` with --optimized judges that session"
        ]

    def _fail(self, error: RunError) -> None:
        if self.is_judged:
            raise DoesNotRunError(f"the second model can't be run in a default session: {error}") from None
        self._failure = error
