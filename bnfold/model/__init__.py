"""A model in memory: its tensors, and an editable index of its graphs."""
