"""An ONNX model in memory: its editable index, its tensors, and reading and writing it.

The package onnx-ir is not used for this, because it imports all of onnx. Its version 1.2 takes about eight times as
long to import as NumPy and protobuf together.
"""
