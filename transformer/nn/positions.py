"""The position schemes. Their tables are computed in float32 and never stored, so casting a model cannot blur them."""

import math

import torch
from torch import Tensor, nn

from .config import Config, RotaryScaling


def _frequencies(size: int, base: float, device: torch.device) -> Tensor:
    return 1.0 / base ** (torch.arange(0, size, 2, device=device, dtype=torch.float32) / size)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Sines in the even columns and cosines in the odd ones."""
    angles = positions[..., None] * _frequencies(width, 10000.0, positions.device)
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(-2)[..., :width]


def _kept_shares(scaling: RotaryScaling, frequencies: Tensor, base: float) -> Tensor:
    """How much of its own speed each pair keeps, by the cycles that it makes in the original context."""
    _, context, fewest, most, is_yarn, _ = scaling
    if context is None:
        return torch.zeros_like(frequencies)
    if not is_yarn:
        return ((context * frequencies / (2 * math.pi) - fewest) / (most - fewest)).clamp(0, 1)
    n_pairs = len(frequencies)
    fast, slow = (n_pairs * math.log(context / (2 * math.pi * cycles), base) for cycles in (most, fewest))
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * n_pairs - 1)
    pairs = torch.arange(n_pairs, device=frequencies.device, dtype=torch.float32)
    return 1 - ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)


def rotary_cos_sin(positions: Tensor, config: Config) -> Tensor:
    """[..., 2, head size]: the cosines and sines of each position's angles, the same in both halves of a head."""
    frequencies = _frequencies(config.size_of_head, config.rotary_base, positions.device)
    scaling = config.rotary_scaling
    if scaling is not None:
        kept = _kept_shares(scaling, frequencies, config.rotary_base)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept)
    angles = positions[..., None] * frequencies.repeat(2)
    cos_sin = torch.stack((angles.cos(), angles.sin()), -2)
    return cos_sin if scaling is None or scaling.magnitude == 1 else cos_sin * scaling.magnitude


def t5_buckets(offsets: Tensor, causal: bool, n_buckets: int, max_distance: int) -> Tensor:
    """Half of a direction's buckets hold one distance each; the others widen geometrically up to `max_distance`."""
    per_direction = n_buckets if causal else n_buckets // 2
    distance = (-offsets).clamp(min=0) if causal else offsets.abs()
    near = per_direction // 2
    growth = (distance.clamp(min=near).float() / near).log() / math.log(max_distance / near)
    far = (near + (growth * (per_direction - near)).long()).clamp(max=per_direction - 1)
    buckets = torch.where(distance < near, distance, far)
    return buckets if causal else buckets + per_direction * (offsets > 0)


def alibi_slopes(n_heads: int, device: torch.device) -> Tensor:
    """A geometric series over the largest power of two of heads; any others fall between its terms."""
    whole = 2 ** (n_heads.bit_length() - 1)
    heads = torch.arange(n_heads, device=device, dtype=torch.float32)
    return torch.exp2(-8 / whole * torch.where(heads < whole, heads + 1, heads - whole + 0.5))


class Positions(nn.Module):
    """Each method returns None under the schemes that do not use it."""

    def __init__(self, config: Config, causal: bool) -> None:
        super().__init__()
        self.config, self.causal, self.are_relative = config, causal, config.positions in ("t5", "alibi")
        if config.positions == "learned":
            self.table = nn.Embedding((config.context or 0) + config.position_offset, config.width)
        elif config.positions == "t5":
            self.table = nn.Embedding(config.relative_buckets, config.n_heads)

    def absolute(self, positions: Tensor) -> Tensor | None:
        if self.config.positions == "learned":
            return self.table(positions + self.config.position_offset if self.config.position_offset else positions)
        return sinusoids(positions, self.config.width) if self.config.positions == "sinusoidal" else None

    def cos_sin(self, positions: Tensor) -> Tensor | None:
        return rotary_cos_sin(positions, self.config) if self.config.positions == "rotary" else None

    def relative_bias(self, n_queries: int, n_keys: int, device: torch.device) -> Tensor | None:
        config = self.config
        if not self.are_relative:
            return None
        offsets = torch.arange(max(n_queries + n_keys - 1, 0), device=device) - (n_keys - 1)
        if config.positions == "alibi":
            return alibi_slopes(config.n_heads, device)[:, None] * -offsets.abs()
        buckets = t5_buckets(offsets, self.causal, config.relative_buckets, config.relative_max_distance)
        return self.table(buckets).T.contiguous()
