"""Runs models, or parts of them.

A *step* is a node with its position in topological order. `flow` is a `Dataflow`, which holds a graph's steps. A
`Precision` says how to change a model's float types and constants for a run, such as float32 in place of float16.
"""
