"""What to feed a model: generated values, or the data of a user."""
