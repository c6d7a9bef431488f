"""The `quantize` command: converts a float model to int8.

It builds a plan (all the decisions about the int8 model), improves the plan until the user's accuracy goals hold, such
as --min-snr, and writes the model.
"""
