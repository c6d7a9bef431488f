- id: bnfold
  name: bnfold
  description: Fails if a committed ONNX model has a normalization that can't be folded, or can't be read.
  entry: bnfold inspect
  args: [--max-kept, "0"]
  language: python
  files: (?i)\.onnx$
  exclude: (?i)\.(fused|int8)\.onnx$
  require_serial: true
