"""What `compare` and `quantize` share: the figures of outputs, the goals that judge them, and the tensors to blame."""
