"""Shuffled chunks of training batches, prefetched by grain."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from nextitem_jax.data.packing import Batch, PackedRows
from nextitem_jax.shapes import ceil_divide

# A chunk is one call to the devices: large enough to hide Python's overhead, and small enough to stop soon after
# a signal.
_POSITIONS_PER_CHUNK = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Chunks:
    """An unbounded sequence of chunks over all epochs. Chunk i is a pure function of the seed and i.

    Attributes:
        rows: the packed training rows.
        batch_size: the mean number of targets per step, over all devices.
        seed: the seed of the shuffle.
        num_devices: the number of devices on all hosts.
        local_devices: the devices that this process feeds; by default all.
    """

    rows: PackedRows
    batch_size: int
    seed: int
    num_devices: int = 1
    local_devices: slice = slice(None)

    @functools.cached_property
    def rows_per_step(self) -> int:
        """The number of rows whose mean number of targets is nearest to `batch_size`."""
        row_count = round(self.batch_size * len(self.rows) / self.rows.num_targets)
        return max(min(row_count, len(self.rows)), 1)

    @property
    def chunks_per_epoch(self) -> int:
        """The number of chunks that cover every row once."""
        max_step_count = max(_POSITIONS_PER_CHUNK // (self.rows_per_step * self.rows.row_length), 1)
        return ceil_divide(len(self.rows), self.rows_per_step * max_step_count)

    @property
    def steps_per_chunk(self) -> int:
        """The number of steps in every chunk."""
        return ceil_divide(len(self.rows), self.rows_per_step * self.chunks_per_epoch)

    def __getitem__(self, index: int) -> Batch:
        """Returns chunk `index` as a batch `[local devices, steps, rows per device, length]`."""
        epoch, index_in_epoch = divmod(index, self.chunks_per_epoch)
        epoch_shape = (self.chunks_per_epoch, self.steps_per_chunk, self.rows_per_step)
        row_indices = _shuffle_row_indices(self.seed, epoch, epoch_shape)[index_in_epoch]
        # Padding rows go last, so that a row keeps its index in the batch, and its key, on any number of devices.
        padding_row_count = -self.rows_per_step % self.num_devices
        row_indices = np.pad(row_indices, ((0, 0), (0, padding_row_count)), constant_values=len(self.rows))
        indices_by_device = row_indices.reshape(self.steps_per_chunk, self.num_devices, -1).swapaxes(0, 1)
        return self.rows.batch(indices_by_device[self.local_devices])

    def iterate_range(self, start: int, stop: int) -> Iterator[Batch]:
        """Returns an iterator over chunks `start` to `stop - 1`, which builds them in a background thread."""
        import grain  # the import takes 0.3 s, and only training needs it

        read_options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
        return iter(grain.MapDataset.range(start, stop).map(self.__getitem__).to_iter_dataset(read_options))


@functools.lru_cache(maxsize=1)
def _shuffle_row_indices(seed: int, epoch: int, shape: tuple[int, ...]) -> np.ndarray:
    """Returns a permutation of the given shape. Its few indices past the last row pad all chunks to one shape."""
    return np.random.default_rng([seed, epoch]).permutation(np.prod(shape)).reshape(shape)
