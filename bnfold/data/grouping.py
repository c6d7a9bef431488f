"""Joins consecutive small batches: images for speed, and any samples to fill a fixed batch size."""

from collections.abc import Iterable, Iterator

from bnfold.data.batch import Batch, joined
from bnfold.data.splitting import Splitter


def in_fixed_size(splitter: Splitter, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Regroups short batches into the model's fixed batch size, and pads what is left with repeated samples."""
    waiting: list[Batch] = []
    for batch in batches:
        size = splitter.fixed_size(batch) or 0
        if waiting and not waiting[0].can_join(batch):
            yield _filled(splitter, joined(waiting))
            waiting = []
        if batch.count >= size and not waiting:
            yield batch
            continue
        waiting += (batch.take([row]) for row in range(batch.count))
        if len(waiting) >= size:
            yield joined(waiting[:size])
            del waiting[:size]
    if waiting:
        yield _filled(splitter, joined(waiting))


def _filled(splitter: Splitter, batch: Batch) -> Batch:
    size = splitter.fixed_size(batch) or batch.count
    splitter.note(f"the model takes {size} samples at a time, so a shorter batch is filled with repeats")
    return batch.filled_to(size)


def images_together(splitter: Splitter, pictures: Iterable[Batch]) -> Iterator[Batch]:
    """Joins consecutive images of one size into batches, if the model's samples are independent."""
    group: list[Batch] = []
    for picture in pictures:
        if group and not _has_room(splitter, group, picture):
            yield joined(group)
            group = []
        group.append(picture)
    if group:
        yield joined(group)


def _has_room(splitter: Splitter, group: list[Batch], picture: Batch) -> bool:
    """Whether one more image can join a batch."""
    if not (splitter.sizer and splitter.inputs[0].shape and picture.can_join(group[0])) or splitter.fixed_size(picture):
        return False
    most = splitter.sizer.samples_at_once(picture.feeds, joined([group[0], picture]).feeds)
    return splitter.sizer.is_independent and len(group) < (most or 0)
