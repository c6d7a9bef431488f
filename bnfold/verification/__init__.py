"""Decides whether two models compute the same function. It imports no folding code, so that it can catch its bugs.

Each tensor that the models compute differently is checked on its own, and then the outputs are compared end to end.
`steps` has the whole method in order. These terms are used throughout:
- The two models are the *original* and the *second* (in code, `other`) model. `side` is 0 or 1, in that order.
- A *change* is a tensor that both models have, but compute differently. Its *region* in each model is the subgraph that
  computes it from the nearest tensors that both have. Those are the region's inputs, or *leaves*.
  `bnfold.measuring.pairing` finds the changes, and defines *pair*, *step*, *layer* and *equalized*.
- *Real* values are those that the original computes from a model input. *Synthetic* values are made up, and are fed
  directly to a region's leaves. Their *amplitude* is the factor on standard normal values.
- The *primary* inputs are the user's data, or else the first random inputs. Other sizes and values follow them.
- A *draw* is one random trial: of synthetic values, or of the simulated rounding errors that give an error bound.
- A *verdict* on a change is a `Comparison`, which passed or failed, or `Unchecked` if there is no evidence.
- A *stage* is a run of consecutive nodes that gets its own onnxruntime session, which limits the memory in use.
"""
