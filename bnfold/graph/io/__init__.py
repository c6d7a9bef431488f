"""Reads and writes model files without loading their weights."""
