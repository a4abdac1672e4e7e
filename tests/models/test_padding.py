"""The one planner that cuts batches by length, for the scheduler and for the worker."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from graphmill_models import padding

SIZES = st.lists(st.tuples(st.integers(1, 8), st.integers(1, 200)), max_size=40)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(SIZES, st.booleans(), st.sampled_from([padding.WHEN_CHOOSING, padding.WHEN_RUNNING]))
def test_each_batch_is_as_full_as_its_rows_and_its_padding_allow(sizes, longest_first, allowance):
    def fits(batch):
        rows, real = sum(n for n, _ in batch), sum(n * length for n, length in batch)
        padded = rows * max(length for _, length in batch)
        return rows <= 16 and padded - real <= allowance.free + allowance.share * real

    sizes.sort(key=lambda size: size[1], reverse=longest_first)
    batches = list(padding.cut([(size, *size) for size in sizes], 16, allowance))
    assert [size for batch in batches for size in batch] == sizes
    assert all(map(fits, batches))
    assert not any(fits([*batch, after[0]]) for batch, after in pairwise(batches))
