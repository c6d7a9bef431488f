"""An ONNX model in memory: its editable index, its tensors, and reading and writing it."""
