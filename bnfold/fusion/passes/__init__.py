"""The folding passes, and the searches that move an affine transform backward or forward through a graph."""
