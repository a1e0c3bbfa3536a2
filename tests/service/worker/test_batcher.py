"""Batch formation, and the batch size limit after out-of-memory errors."""

import math

from hypothesis import given
from hypothesis import strategies as st

from deformserve.export.runtime.batch import round_up_batch_size
from deformserve.service.worker.batcher import Batcher, BatchLimit


@given(st.lists(st.sampled_from("abc"), max_size=30), st.integers(1, 5))
def test_batcher_batches_one_shape_and_starts_with_the_oldest_item(shapes, max_batch_size):
    batcher, queued_items = Batcher(lambda shape: max_batch_size), list(range(len(shapes)))
    for item, shape in enumerate(shapes):
        batcher.add_item(shape, item)
    while batch := batcher.pop_batch(timeout=0):
        assert batch == [item for item in queued_items if shapes[item] == shapes[queued_items[0]]][:max_batch_size]
        queued_items = [item for item in queued_items if item not in batch]
    assert not queued_items


@given(st.lists(st.sampled_from([(2, 2), (2, 3), (5, 4)]), max_size=60), st.integers(1, 20), st.integers(20, 200))
def test_batcher_runs_each_item_once_and_in_order_despite_out_of_memory_errors(shapes, max_batch_size, max_pixels):
    batch_limit, completed_items, failure_count = BatchLimit(max_batch_size), [], 0
    batcher = Batcher(batch_limit.get_max_size)
    for item, shape in enumerate(shapes):
        batcher.add_item(shape, item)
    while batch := batcher.pop_batch(timeout=0):
        assert len(batch) <= max_batch_size
        shape = shapes[batch[0]]
        if round_up_batch_size(len(batch)) * math.prod(shape) <= max_pixels:
            completed_items += batch
        else:
            batch_limit.record_out_of_memory(shape, len(batch))
            batcher.requeue_items(shape, batch)
            assert (failure_count := failure_count + 1) <= 6
    assert sorted(completed_items, key=shapes.__getitem__) == sorted(range(len(shapes)), key=shapes.__getitem__)


def test_batch_limit_doubles_every_five_minutes_after_out_of_memory():
    now = 0
    batch_limit = BatchLimit(12, lambda: now)
    batch_limit.record_out_of_memory((10, 10), 3)
    max_sizes = []
    for now in (0, 299, 300, 600, 900, 1e9):  # noqa: B007
        max_sizes.append(batch_limit.get_max_size((10, 10)))
    assert max_sizes == [2, 2, 4, 8, 12, 12]
