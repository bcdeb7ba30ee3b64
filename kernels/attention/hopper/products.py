"""A warpgroup's asynchronous products, of 64 rows each.

A head is multiplied in one part or two, such as 96 as 64 + 32, so an accumulator is a tuple of parts. Each part of a
product counts as one for `finish`.
"""

from triton.runtime.jit import constexpr_function

from .gluon import gl, jit, warpgroup_mma, warpgroup_mma_wait

ROWS = gl.constexpr(64)


@constexpr_function
def mma_layout(cols: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cols, 16])


@jit
def row_indices(COLS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, ROWS, gl.SliceLayout(1, mma_layout(COLS)))


@jit
def col_indices(COLS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COLS, gl.SliceLayout(0, mma_layout(COLS)))


@jit
def zeros(COLS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLS], gl.float32, mma_layout(COLS))


@jit
def start_acc(MAIN: gl.constexpr, REST: gl.constexpr) -> gl.tuple:
    if REST == 0:
        return (zeros(MAIN),)
    else:
        return zeros(MAIN), zeros(REST)


@jit
def columns(tile: gl.shared_memory_descriptor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    if tile.shape[1] == COUNT:
        return tile
    else:
        return tile.slice(FIRST, COUNT, 1)


@jit
def start_scores(
    a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor, MAIN: gl.constexpr, REST: gl.constexpr
) -> gl.tensor:
    """a·bᵀ, over their first MAIN + REST columns."""
    product = warpgroup_mma(
        columns(a, 0, MAIN), columns(b, 0, MAIN).permute((1, 0)), zeros(b.shape[0]), use_acc=False, is_async=True
    )
    if REST != 0:
        product = warpgroup_mma(columns(a, MAIN, REST), columns(b, MAIN, REST).permute((1, 0)), product, is_async=True)
    return product


@jit
def start_adding(acc: gl.tuple, a: gl.tensor, b: gl.shared_memory_descriptor) -> gl.tuple:
    """acc + a·b, with `a` in registers. They must stay as they are until the product ends, so they travel with it."""
    pending = ()  # type: gl.tuple
    for PART in gl.static_range(len(acc)):
        operand = gl.convert_layout(a, gl.DotOperandLayout(0, acc[PART].type.layout, 2))
        part = columns(b, PART * acc[0].shape[1], acc[PART].shape[1])
        pending += ((warpgroup_mma(operand, part, acc[PART], is_async=True), operand),)
    return pending


@jit
def finish(product: gl.tensor, LATER: gl.constexpr) -> gl.tensor:
    """Wait for a product, but not for the LATER ones that were started after it."""
    return warpgroup_mma_wait(LATER, [product])


@jit
def finish_adding(pending: gl.tuple, LATER: gl.constexpr) -> gl.tuple:
    acc = ()  # type: gl.tuple
    for PART in gl.static_range(len(pending)):
        part, _ = warpgroup_mma_wait(LATER, pending[PART])
        acc += (part,)
    return acc


@jit
def scale_rows(acc: gl.tuple, factors: gl.tensor) -> gl.tuple:
    scaled = ()  # type: gl.tuple
    for PART in gl.static_range(len(acc)):
        scaled += (acc[PART] * gl.convert_layout(factors, gl.SliceLayout(1, acc[PART].type.layout))[:, None],)
    return scaled


@jit
def for_storing(part: gl.tensor, DTYPE: gl.constexpr, COALESCE: gl.constexpr) -> gl.tuple:
    """The values, with their rows and columns. Coalescing gives a thread 16 bytes of a row, through shared memory."""
    COLS: gl.constexpr = part.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]) if COALESCE else part.type.layout
    rows, cols = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLS, gl.SliceLayout(0, LAYOUT))
    return gl.convert_layout(part.to(DTYPE), LAYOUT), rows[:, None], cols[None, :]
