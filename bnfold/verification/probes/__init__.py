"""Makes the extra test inputs that expose faults which a model's ordinary inputs would miss.

`bnfold.verification` defines a *change*, its *regions* and their *leaves*. This package adds these terms:
- A *setting* is a node's attribute, or a small constant that it reads.
- A *difference* is a setting or table row that only one of the two regions has, and that affects the result only for
  some inputs. An input *reaches* the difference if it is one of those, in the sense of test coverage.
- A change's *boundary* is the set of tensors at which synthetic values are fed in.
- A *patch* is a small synthetic image that replaces a full-size one, to save time.
- `ours` and `theirs` are the nodes of one model's region and of the other's.
"""
