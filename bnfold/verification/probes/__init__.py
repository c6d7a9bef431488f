"""Makes the extra test inputs that expose faults which a model's ordinary inputs would miss.

`bnfold.verification` defines a *change*, its *regions* and their *leaves*. This package adds these terms:
- A *setting* is a node's attribute, or a small constant that it reads.
- A *difference* is a setting, or a row of a lookup table such as an embedding, that only one of the two regions has
  and that matters only for some inputs. An input *reaches* the difference if it makes it matter, as in test coverage.
- A change's *boundary* is the set of tensors at which synthetic values are fed in.
- A *patch* is a small synthetic image that replaces a full-size one, to save time.
- `ours` and `theirs` are the nodes of one model's region and of the other's.
"""
