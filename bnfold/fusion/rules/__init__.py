"""What each operator does to an affine transform."""
