"""Decides whether two models compute the same function. To catch bugs in folding, it imports no folding code.

Each tensor that the models compute differently is checked on its own, and then the outputs are compared end to end.
`steps.py` has the whole method in order. These terms are used throughout:
- The two models are the *original* and the *second* (in code, `other`) model. `side` is 0 or 1, in that order.
- A *change* is a tensor that both models have, but compute differently. Its *region* in each model is the subgraph that
  computes it from the nearest tensors that both have. Those are the region's inputs, or *leaves*.
  `bnfold.measuring.pairing` finds the changes, by *pairing* the tensors that should hold the same values.
- A *step* is a node with its position in topological order. A *layer* is a node with weights, such as a Conv.
- A tensor is *equalized* if the second model has each of its channels multiplied by a positive *factor*.
- *Real* values are those that the original computes from a model input. *Synthetic* values are made up, and are fed
  directly to a region's leaves. They are standard normal values times an *amplitude*.
- The *primary* inputs are the user's data, or else the first random inputs. Other inputs are tried after them.
- A *perturbed* run adds tiny random errors to a model's constants and inputs, to simulate rounding.
- A *draw* is one random trial: of synthetic values, or of the simulated rounding errors that give an error bound.
- A *verdict* on a change is a `Comparison`, which passed or failed, or `Unchecked` if there is no evidence.
- A *stage* is a run of consecutive nodes that gets its own onnxruntime session, which limits the memory in use.
"""
