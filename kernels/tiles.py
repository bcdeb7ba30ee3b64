"""Loading, storing and multiplying tiles: the one place that knows of TMA and of the interpreter's gaps."""

import math
import threading
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from . import configs

INTERPRETING = tl.constexpr(configs.INTERPRETING)
LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
INF = tl.constexpr(float("inf"))
FLAGS = (tl.constexpr(False), tl.constexpr(True))  # a bare bool in a tuple would be a run-time value

_thread = threading.local()


class Matrix(NamedTuple):
    """A 2-D tensor, or one head of a 4-D tensor. Without strides, `source` is a TMA descriptor."""

    source: tl.tensor
    strides: tl.tuple
    batch: tl.tensor
    head: tl.tensor
    n_rows: tl.tensor
    n_cols: tl.tensor


def extent_of(tensor: torch.Tensor) -> int:
    """The bytes from the start of a tensor's first element to the end of its last."""
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (steps + 1) * tensor.element_size()


def suits_tma(tensor: torch.Tensor, ragged: bool) -> bool:
    gpu, strides = configs.gpu_of(tensor.device), tensor.stride()
    if not gpu.has_tma or tensor.element_size() != 2 or strides[-1] != 1 or tensor.numel() == 0:
        return False
    if gpu.least_strided_tma and (ragged or not tensor.is_contiguous()) and extent_of(tensor) <= gpu.least_strided_tma:
        return False
    return tensor.data_ptr() % 16 == 0 and 0 not in strides and math.gcd(*strides[:-1]) % 8 == 0


@lru_cache(maxsize=1024)
def _known_fields(*signature: Any) -> dict[str, Any]:
    return {}


def make_descriptor(kind: Any, tensor: torch.Tensor, block: tuple[int, ...], ragged: bool, *layout: Any) -> Any:
    """Triton's or Gluon's descriptor of a tensor that suits TMA. Their slow checks run once for each shape."""
    if tensor.is_cuda and not hasattr(_thread, "has_context"):
        # Triton encodes descriptors before it gives a new thread its CUDA context. A device guard gives none.
        torch.cuda.set_device(tensor.device)
        _thread.has_context = True
    shape, strides = tensor.shape, tensor.stride()
    fields = _known_fields(kind, shape, strides, tensor.dtype, block, ragged, layout)
    if not fields:
        if ragged:
            made = create_ragged_descriptor(tensor[0], [1, *block], ragged_dim=1)
            checked = kind(tensor, made.shape, made.strides, made.block_shape, *layout)
        else:
            checked = kind(tensor, list(shape), list(strides), [1] * (len(shape) - len(block)) + list(block), *layout)
        fields.update(vars(checked) | {"base": None})
    descriptor = object.__new__(kind)
    vars(descriptor).update(fields, base=tensor)
    return descriptor


def tile_source(tensor: torch.Tensor, rows: int, cols: int, use_tma: bool, ragged: bool = False) -> tuple[Any, Any]:
    """The `source` and `strides` of a Matrix that is read in tiles of rows × cols.

    They travel as two kernel arguments because Triton 3.6 cannot launch with a descriptor inside a tuple.
    The descriptor of a `ragged` tensor, [1, H, tokens, D], is for `load_ragged_tile`.
    """
    if use_tma and suits_tma(tensor, ragged):
        return make_descriptor(TensorDescriptor, tensor, (rows, cols), ragged), None
    return tensor, tensor.stride()


@triton.jit
def wide(index: tl.tensor) -> tl.tensor:
    """Widen before multiplying by a stride: a tensor may span more than 2^31 elements on any axis."""
    return tl.cast(index, tl.int64)


@triton.jit
def addresses(matrix: Matrix, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """Pointers to the elements at `rows` and `cols`, which broadcast against each other."""
    if matrix.batch is None:
        return matrix.source + wide(rows) * matrix.strides[0] + wide(cols) * matrix.strides[1]
    else:
        base = matrix.source + wide(matrix.batch) * matrix.strides[0] + wide(matrix.head) * matrix.strides[1]
        return base + wide(rows) * matrix.strides[2] + wide(cols) * matrix.strides[3]


@triton.jit
def load_tile(
    matrix: Matrix, row: tl.tensor, col: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
    MAY_OVERHANG: tl.constexpr = True,
) -> tl.tensor:
    """The tile at (row, col), zero outside the matrix. Rows are checked only if they MAY_OVERHANG."""
    if matrix.strides is not None:
        rows = row + tl.arange(0, ROWS)[:, None]
        cols = col + tl.arange(0, COLS)[None, :]
        inside = cols < matrix.n_cols
        if MAY_OVERHANG:
            inside = inside & (rows < matrix.n_rows)
        return tl.load(addresses(matrix, rows, cols), mask=inside, other=0.0)
    elif matrix.batch is None:
        return matrix.source.load([row, col])
    else:
        return matrix.source.load([matrix.batch, matrix.head, row, col]).reshape(ROWS, COLS)


@triton.jit
def load_ragged_tile(
    descriptor: tl.tensor, head: tl.tensor, start: tl.tensor, n_rows: tl.tensor, row: tl.tensor, ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """A tile of the `n_rows` rows from `start`. TMA itself reads zeros past them."""
    outer, inner, shifted_row = to_ragged_indices(start, n_rows, row)
    return descriptor.load([outer, inner, head, shifted_row, 0]).reshape(ROWS, COLS)


@triton.jit
def store_tile(matrix: Matrix, row: tl.tensor, col: tl.tensor, values: tl.tensor) -> None:
    rows = row + tl.arange(0, values.shape[0])[:, None]
    cols = col + tl.arange(0, values.shape[1])[None, :]
    inside = (rows < matrix.n_rows) & (cols < matrix.n_cols)
    tl.store(addresses(matrix, rows, cols), narrow(values, matrix.source.dtype.element_ty), mask=inside)


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest DTYPE. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETING and DTYPE.is_bf16():
        bits = values.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(values == values, rounded, 0x7FC0).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        return values.to(DTYPE)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """acc + a @ b in float32; `acc` may be None."""
    if INTERPRETING:
        # On a GPU, q·kᵀ and k·qᵀ agree to the bit, which the passes rely on. In NumPy's float32 they do not.
        left, right = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        product = tl.dot(left, right, out_dtype=tl.float64).to(tl.float32)
        return product if acc is None else acc + product
    else:
        return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def wgmma_wait(product: tl.tensor) -> tl.tensor:
    """Wait for `product` here, by a move that compiles to nothing, which frees its operands' registers.

    With two accumulators in flight across a loop's back edge, ptxas may also serialise every wgmma in the kernel.
    """
    if not INTERPRETING and tl.target_info.is_cuda():
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [product], tl.float32, True, 1)
    else:
        return product


@triton.jit
def opaque(flags: tl.tensor) -> tl.tensor:
    """Hides where `flags` came from.

    Triton 3.6 lays out a product's operand by its sources. After a join and a load of bytes, it gives each thread so
    long a run that a product of depth 16 comes out wrong.
    """
    if not INTERPRETING and tl.target_info.is_cuda():
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [flags.to(tl.int32)], tl.int32, False, 1) != 0
    else:
        return flags
