"""The `compare` and `bench` commands: how close one model's outputs are to another's, and how fast each runs."""
