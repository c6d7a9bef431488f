"""Pairs each tensor of one model with its counterpart in another, and measures how far apart their values are.

The two models are the *original* and the *second* (in code, `other`) model. `side` is 0 for the original and 1 for the
second model, and `old` and `new` are a name or a node in each. These terms are used throughout:
- A *pair* is a tensor of the original and the tensor of the second model that should hold the same values, its
  *partner*. `Diff.shared` holds the names of the paired tensors.
- A *step* is a node with its position in topological order. A *layer* is a node with weights, such as a Conv or Gemm.
- A tensor's *region* is the subgraph that computes it from the nearest paired tensors or model inputs. Those are the
  region's inputs, or *leaves*.
- A *change* is a paired tensor whose two regions differ in their nodes, attributes or constants.
- A tensor is *equalized*, or *rescaled*, if its partner has each channel multiplied by a positive *factor*.
- A *fault* is a difference between the models that rounding does not explain.
"""
