"""What the folding rules and passes share: the affine transform, a plan of edits, and the reasons not to fold."""
