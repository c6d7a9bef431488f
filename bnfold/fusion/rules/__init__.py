"""The rules that say how each operator passes on, or absorbs, an affine transform."""
