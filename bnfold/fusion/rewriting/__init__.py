"""What rules and passes share: the affine transform, a plan of edits, and a reason to skip a fold."""
