"""Which tensor of one model is which tensor of another, and how far apart their values are."""
