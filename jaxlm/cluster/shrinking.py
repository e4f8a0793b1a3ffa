"""Going on with fewer workers, and the same global batch."""

from typing import NamedTuple


class Layout(NamedTuple):
    workers: int
    data: int
    fsdp: int
    tensor: int


def shrunk(layout: Layout, workers_left: int, batch_size: int) -> Layout | None:
    """The largest layout of at most `workers_left`, if there is one.

    Replicas go first. Only when one is left does it shard over fewer devices, which then need more memory each.
    """
    devices_each = layout.data * layout.fsdp * layout.tensor // layout.workers
    for workers in range(min(workers_left, layout.workers), 0, -1):
        row_shards, spare = divmod(workers * devices_each, layout.tensor)
        fsdp = min(layout.fsdp, row_shards)
        if not (spare or batch_size % row_shards or row_shards % fsdp or layout.fsdp % fsdp):
            return Layout(workers, row_shards // fsdp, fsdp, layout.tensor)
    return None
