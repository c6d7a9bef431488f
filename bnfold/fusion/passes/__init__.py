"""The passes, and the walks that move an affine transform through a graph."""
