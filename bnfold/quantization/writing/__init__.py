"""The parts of writer.py: each writes some nodes of the int8 model, in the form that the target runs best."""
