"""The steps of `fuse`, and the passes that it runs."""
