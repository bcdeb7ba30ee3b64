"""The twin of kernels/dropout.py, with which the reference drops the very elements that a kernel does."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops.tensors import dropout_seed

_ROUNDS, _WORD = 7, 0xFFFFFFFF


def _philox(seed: int, *counter: np.ndarray) -> tuple[np.ndarray, ...]:
    """Philox-4x32 (Salmon et al., 2011), on words held in 64 bits."""
    (c0, c1, c2, c3), low, high = counter, seed & _WORD, seed >> 32
    for _ in range(_ROUNDS):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ low, second & _WORD, (first >> 32) ^ c3 ^ high, first & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return c0, c1, c2, c3


def _draws(seed: int, first: int, n_matrices: int, n_rows: int, n_cols: int) -> Tensor:
    """16 bits for each element."""
    matrix, row, col = np.indices((n_matrices, n_rows, n_cols), np.uint64)
    w0, w1, w2, w3 = _philox(seed, col // 32 * 4 + col % 8 // 2, row, matrix + first, np.zeros_like(col))
    words = np.choose((col % 32 // 8).astype(np.int64), (w0, w2, w1, w3))
    return torch.from_numpy(((words >> col % 2 * 16) & 0xFFFF).astype(np.int32))


class KernelDropout(TorchFunctionMode):
    """F.dropout draws a seed as an op does. Attention's weights are a matrix a head; any other tensor is one.

    Calls after the first are the next sequences of a ragged batch, which share its seed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seed: Tensor | None = None
        self.n_drawn = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.dropout:
            return function(*args, **kwargs or {})
        x, probability = args[0], kwargs["p"]
        if probability == 0:
            return x
        seed = self.seed = dropout_seed(probability, x) if self.seed is None else self.seed
        assert seed is not None
        n_matrices = math.prod(x.shape[:2]) if x.dim() == 4 else 1
        draws = _draws(int(seed), self.n_drawn, n_matrices, math.prod(x.shape[:-1]) // n_matrices, x.shape[-1])
        self.n_drawn += n_matrices
        return x * (draws >= round(probability * 2**16)).view(x.shape).to(x.device) / (1 - probability)
