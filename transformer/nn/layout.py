"""Where each token of a batch sits while it passes through a stack."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.launching import is_traced
from ..ops.tensors import may_read


def documents_of(position_ids: Tensor, inputs: Tensor | None) -> Tensor | None:
    """As in transformers, a document ends wherever the positions do not go up by one."""
    if inputs is None or inputs.dim() < 2:
        return None  # which the caller refuses
    positions = position_ids.expand(inputs.shape[:2])
    return (positions - positions.roll(1, 1) != 1).cumsum(1)


def offsets_of_runs(ids: Tensor) -> Tensor:
    """Where each run of equal ids in a row starts, among the flattened tokens, and then their number."""
    starts = F.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True)[:, : ids.shape[1]]
    return F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]


class Layout:
    """A batch with no padding stays [B, L]. One with padding is packed into a single row of its real tokens.

    Attention takes padded rows and documents as a ragged batch, which needs their numbers read from the device. Where
    that cannot be done, or with `keep_rows`, the batch keeps its rows, each row's real tokens move to its front, and
    attention goes by `segment_ids`.

    Attributes:
        index: each token's place in the flattened batch, or None if none has moved.
        real: which tokens are not padding, or None if all are real.
        segment_ids: a different id for each row and document that share a packed row, or None.
        cu_seqlens: where each of those starts among the flattened tokens, or None.
        positions: counted from the start of the token's row or document.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        device: torch.device,
        mask: Tensor | None = None,
        segment_ids: Tensor | None = None,
        keep_rows: bool = False,
    ) -> None:
        self.shape, self.device = shape, device
        self.mask = None if mask is None else mask != 0
        self.index: Tensor | None = None
        self.real: Tensor | None = None
        n_rows, length = shape
        if self.mask is not None and may_read(self.mask) and not keep_rows:
            index = self.mask.flatten().nonzero().T
            self.index = index if index.numel() < n_rows * length else None
        elif self.mask is not None and not (may_read(self.mask) and self.mask.all()):
            order = (~self.mask).to(torch.uint8).argsort(dim=1, stable=True)
            if may_read(self.mask):
                order = order[:, : max(int(self.mask.sum(1).max()), 1)]
            self.index = order + torch.arange(n_rows, device=device)[:, None] * length
            self.real = self.mask.gather(1, order)

        groups = [] if self.index is None else [self.rows()]
        if segment_ids is not None:
            groups.append(self.pack(segment_ids))
        self.segment_ids: Tensor | None = None
        self.positions = torch.arange(length if self.index is None else self.index.shape[1], device=device)[None]
        if groups:
            starts = torch.stack([group != group.roll(1, 1) for group in groups]).any(0)
            self.segment_ids = starts.cumsum(1, dtype=torch.int32)
            self.positions = self.positions - (self.positions * starts).cummax(1).values
        self.cu_seqlens: Tensor | None = None
        may_count = segment_ids is not None and not keep_rows and may_read(segment_ids) and not is_traced()
        if segment_ids is None and self.index is not None and self.real is None:
            self.cu_seqlens = self.row_offsets()
        elif self.segment_ids is not None and self.real is None and may_count:
            self.cu_seqlens = offsets_of_runs(self.segment_ids)
        if self.real is not None:
            self.positions = self.positions * self.real

    def rows(self, padding: int = -1) -> Tensor:
        """The row of the batch that each token came from."""
        rows = torch.arange(self.shape[0], device=self.device, dtype=torch.int32)
        return self.pack(rows[:, None].expand(self.shape), padding)

    def row_offsets(self) -> Tensor:
        """Where each row starts among the flattened tokens, if none of them is padding."""
        if self.mask is None:
            return torch.arange(self.shape[0] + 1, device=self.device) * self.shape[1]
        return F.pad(self.mask.sum(1).cumsum(0), (1, 0))

    def longest(self) -> int:
        """At least the length of every row or document."""
        if self.cu_seqlens is None:
            return self.positions.shape[1]
        return self.shape[1] if len(self.cu_seqlens) <= self.shape[0] + 1 else int(self.cu_seqlens.diff().max())

    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's row and slot in a KV cache. Padding goes past its row's length, where nothing reads it."""
        if self.real is None:
            return self.rows(), self.positions
        n_rows, length = self.real.shape
        return torch.arange(n_rows, device=self.device)[:, None], torch.arange(length, device=self.device)[None]

    def last_tokens(self, tensor: Tensor, lengths: Tensor) -> Tensor:
        """Of each row, given how many real tokens it has."""
        if self.real is None:
            return tensor.flatten(0, 1)[lengths.cumsum(0) - 1]
        return tensor[torch.arange(len(lengths), device=self.device), lengths - 1]

    def pack(self, tensor: Tensor, padding: int = 0) -> Tensor:
        """[B, L, ...] into this layout."""
        if self.index is None:
            return tensor
        packed = tensor.flatten(0, 1).index_select(0, self.index.flatten()).unflatten(0, self.index.shape)
        return self._fill_padding(packed, padding)

    def unpack(self, tensor: Tensor) -> Tensor:
        """Back to [B, L, ...], with zeros at the padding."""
        if self.index is None:
            return tensor
        batch = tensor.new_zeros(self.shape[0] * self.shape[1], *tensor.shape[2:])
        return batch.index_copy_(0, self.index.flatten(), self._fill_padding(tensor, 0).flatten(0, 1)).unflatten(
            0, self.shape
        )

    def next_tokens(self, labels: Tensor, ignored: int) -> Tensor:
        """The label that follows each token within its row and document."""
        following = F.pad(self.pack(labels, ignored)[:, 1:], (0, 1), value=ignored)
        if self.segment_ids is None:
            return following
        return following.masked_fill(self.segment_ids != self.segment_ids.roll(-1, 1), ignored)

    def _fill_padding(self, tensor: Tensor, value: int) -> Tensor:
        return (
            tensor if self.real is None else tensor.masked_fill(~self.real[(..., *[None] * (tensor.dim() - 2))], value)
        )


def unpack_weights(weights: Tensor, queries: Layout, keys: Layout) -> Tensor:
    """Attention weights [B, H, L, S] between two layouts that kept their rows."""
    by_query = queries.unpack(weights.transpose(1, 2))
    return keys.unpack(by_query.transpose(1, 3)).permute(0, 2, 3, 1)
