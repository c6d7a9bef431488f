"""Measures a lossy model's outputs against the original's, and checks goals. Shared by `compare` and `quantize`."""
