"""The `quantize` command: builds a plan for an int8 model, improves it until the goals hold, and writes it."""
