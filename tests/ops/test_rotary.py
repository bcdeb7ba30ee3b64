import pytest
import torch

from tests.support import assert_accurate, randn
from tritonformer import reference
from tritonformer.ops.rotary import rotary


@pytest.mark.parametrize(("n_heads", "size", "angle_rows"), [(3, 2, 1), (15, 64, 2), (40, 80, 1)])
def test_rotates_queries_and_keys_and_copies_values(dtype, n_heads, size, angle_rows):
    angles = randn(angle_rows, 5, size // 2, scale=3)
    options = {"cos_sin": torch.stack((angles.cos(), angles.sin()), 2), "n_rotated": n_heads * 2 // 3}
    assert_accurate(rotary, reference.rotary, {"x": randn(5, 2, n_heads, size, dtype=dtype).transpose(0, 1)}, options)
