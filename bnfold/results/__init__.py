"""What the public functions return. The JSON output has the same fields.

`layer` is the key that joins them: the name of a node's result in the second model, which every node has.
"""

from typing import Literal

Status = Literal["ok", "mismatch", "unverified", "gate-failed"]
