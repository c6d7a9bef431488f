"""What a user asks for, checked. One of these objects goes from a command or a public function to the work itself."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, activity: str, share_done: float = 0, /) -> None: ...
