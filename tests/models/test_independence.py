"""The one judge of whether a row came out of a batch as it did alone."""

import numpy as np
import pytest

from graphmill_models.arrays import numpy_dtype
from graphmill_models.independence import changed_output, close, tolerance_for

BATCH = np.array([[-9, 2, 3], [4, 0, 6]])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "complex64"])
def test_a_value_near_zero_may_move_by_the_tolerance_times_the_median_size(dtype):
    def changed(error):
        together = {"y": BATCH.astype(numpy_dtype(dtype))}
        alone = {"y": np.array([[4, error, 6]]).astype(numpy_dtype(dtype))}
        return changed_output(together, 1, alone, tolerance)

    tolerance = tolerance_for(["int64", dtype])
    assert changed(2 * tolerance) is None
    assert changed(20 * tolerance) == "y"


def test_integers_must_be_equal_and_padded_rows_are_trimmed_first():
    together, alone = {"y": BATCH}, {"y": BATCH[1:, :2]}
    assert changed_output(together, 1, alone, 0.5, {"y": (1, 2)}) is None
    assert changed_output(together, 1, alone, 0.5) == "y"
    assert changed_output(together, 1, {"y": BATCH[1:] + 1}, 0.5) == "y"


def test_a_mask_widens_no_tolerance_and_all_that_is_not_finite_counts_as_one():
    masked = np.array([-1e30, -1e30, -1e30, 1.0])
    assert not close(masked + 0.1, masked, 1e-4)
    assert close(np.array([np.inf, 1.0]), np.array([np.nan, 1.0]), 1e-4)
    assert not close(np.array([np.inf, 1.0]), np.array([1.0, 1.0]), 1e-4)
