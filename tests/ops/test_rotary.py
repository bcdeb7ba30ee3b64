import pytest

from tests.support import assert_accurate, randn
from tritonformer import reference
from tritonformer.ops.rotary import rotary


@pytest.mark.parametrize(
    ("n_heads", "size", "rotated", "table_rows"), [(3, 2, 2, 1), (15, 64, 64, 2), (40, 80, 80, 1), (3, 96, 20, 2)]
)
def test_rotates_queries_and_keys_and_copies_the_rest(dtype, n_heads, size, rotated, table_rows):
    """The tables are any numbers, since a model's need not be alike in both halves."""
    options = {name: randn(table_rows, 5, rotated) for name in ("cos", "sin")} | {"n_rotated": n_heads * 2 // 3}
    assert_accurate(rotary, reference.rotary, {"x": randn(5, 2, n_heads, size, dtype=dtype).transpose(0, 1)}, options)
