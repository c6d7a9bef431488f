"""Models on disk and in memory: storage, an editable index, constants and shapes."""
