"""Loads a model's file as a whole, with all that it declares, as a user's program would."""

from collections.abc import Sequence
from pathlib import Path

from bnfold.model.functions import Functions
from bnfold.model.io.read import load
from bnfold.model.proto import ModelProto, TensorProto, stored_tensors
from bnfold.model.stored import Model
from bnfold.model.tensors import FileSpan
from bnfold.runtime.extract import seed_random_nodes
from bnfold.runtime.sessions import Cause, RunError, Session, session_options


def read_to_run(path: Path) -> Model:
    model = load(path)
    Functions(model.proto).check_limits()
    return model


def load_whole(model: Model, custom_ops: Sequence[Path], *, optimize: bool = False) -> Session:
    """Raises RunError if onnxruntime refuses the file."""
    assert model.path
    options = session_options(custom_ops, timed=optimize, optimize=optimize)
    try:
        folder = str(model.path.absolute().parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        return Session(_with_weights_in_place(model, model.path.name), options)
    except (TypeError, ValueError):  # a path that is not UTF-8
        return Session(model.filled(model.proto), session_options(custom_ops, timed=optimize, optimize=optimize))
    except RunError as error:
        if error.cause != Cause.INVALID:
            raise
    # Load the file itself, to rule out a fault in the way it was read above.
    return Session(model.proto, session_options(custom_ops, timed=optimize, optimize=optimize), str(model.path))


def _with_weights_in_place(model: Model, file_name: str) -> ModelProto:
    """The model, with its own file as the external data of its large tensors. onnxruntime maps those unread."""
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    for tensor in stored_tensors(proto):
        if isinstance(span := model.payload(tensor.raw_data), FileSpan):
            tensor.ClearField("raw_data")
            if tensor.data_location != TensorProto.EXTERNAL:
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in (("location", file_name), ("offset", span.offset), ("length", span.nbytes)):
                    tensor.external_data.add(key=key, value=str(value))
    seed_random_nodes(proto)
    return proto
