"""The speed targets, and the figure by which each is judged."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .records import OURS, Record

Peers = dict[str, Record]  # those that ran one case, by name


def speedup(peers: Peers, prefix: str = "") -> float | None:
    """Over the fastest of the peers whose names start with `prefix`."""
    times = [record["median"] for name, record in peers.items() if name != OURS and name.startswith(prefix)]
    return min(times) / peers[OURS]["median"] if times else None


def over(prefix: str) -> Callable[[Peers], float | None]:
    return lambda peers: speedup(peers, prefix)


def share_of_ceiling(record: Record) -> float | None:
    unit = "flops" if record["flops"] else "bytes"
    return record[unit] / record["median"] / record["ceilings"][unit] if record[unit] else None


def _bandwidth(peers: Peers) -> float | None:
    return share_of_ceiling(peers[OURS])


def _over_naive_at_4k(peers: Peers) -> float | None:
    return speedup(peers, "naive") if peers[OURS]["length"] == 4096 else None


def _memory(peer: str, peers: Peers) -> float | None:
    theirs = peers.get(peer, {}).get("peak_bytes")
    return peers[OURS]["peak_bytes"] / theirs if theirs else None


def _extra_host_time(peers: Peers) -> float | None:
    return (peers[OURS]["host"] - peers["eager"]["host"]) * 1e6 if "eager" in peers else None


class Target(NamedTuple):
    key: str
    work: str
    measure: str
    figure: Callable[[Peers], float | None]
    first_step: str
    goal: str
    style: str = "{:.2f}×"


TARGETS = (
    Target("dense", "Dense and causal attention, 1k–16k", "over SDPA flash", over("SDPA flash"), "1.6×", ""),
    Target("dense", "", "over naive, at 4k", _over_naive_at_4k, "5×", ""),
    Target("dense", "", "over the best peer", speedup, "0.9×", "1.05×"),
    Target("mask", "Bool mask, 1/4 visible, 4k", "over the best SDPA", over("SDPA"), "2×", "3×"),
    Target("mask", "", "over FlexAttention with its mask build", over("FlexAttention with"), "", "1.3×"),
    Target("mask", "", "over FlexAttention with a mask built once", over("FlexAttention"), "", ""),
    Target("relative bias", "Learned relative bias, 2k–8k", "over the best peer", speedup, "1.5×", "2.5×"),
    Target("norm", "Residual + norm", "share of copy bandwidth", _bandwidth, "80%", "92%", "{:.0%}"),
    Target("norm", "", "over eager", over("eager"), "", "2×"),
    Target("feed-forward 768", "Feed-forward, width 768", "over eager", over("eager"), "1.1×", "1.3×"),
    Target("feed-forward 768", "", "over torch.compile", over("torch.compile"), "", "1.1×"),
    Target("feed-forward", "Feed-forward, wider", "over eager", over("eager"), "0.97×", ""),
    Target("decode", "Decode attention, 32k keys", "share of copy bandwidth", _bandwidth, "75%", "92%", "{:.0%}"),
    Target(
        "ragged", "Ragged batches and paged decoding", "over FlashAttention-2", over("FlashAttention-2"), "1.1×", ""
    ),
    Target("ragged", "", "over torch's varlen", over("torch's varlen"), "1.1×", ""),
    Target("ragged", "", "over the best peer", speedup, "", "1.05×"),
    Target("generation", "Generation, batch 1", "over transformers eager", over("transformers eager"), "4×", ""),
    Target("generation", "", "over transformers compiled", over("transformers compiled"), "", "2×"),
    Target(
        "bandwidth", "Generation at Llama 8B's shape", "share of copy bandwidth", _bandwidth, "70%", "85%", "{:.0%}"
    ),
    Target("bandwidth", "", "over transformers compiled", over("transformers compiled"), "", ""),
    Target("swap", "Swapped Qwen3 1.7B, 16k packed", "over transformers SDPA", over("transformers SDPA"), "1.3×", "2×"),
    Target("swap", "", "share of its peak memory", partial(_memory, "transformers SDPA"), "50%", "", "{:.0%}"),
    Target("swap", "", "over transformers compiled", over("transformers compiled"), "", ""),
    Target("swap", "", "over Liger with SDPA", over("Liger"), "", "1.3×"),
    Target("padding", "BERT, 60% padding", "over transformers eager", over("transformers eager"), "1.5×", "2.5×"),
    Target("padding", "", "over transformers compiled", over("transformers compiled"), "", "2×"),
    Target(
        "training", "GPT-2 124M training step", "over compiled PyTorch", over("transformers compiled"), "1.0×", "1.3×"
    ),
    Target(
        "training", "", "share of its peak memory", partial(_memory, "transformers compiled"), "75%", "50%", "{:.0%}"
    ),
    Target("host", "A small call", "host time over torch's op", _extra_host_time, "30 µs", "10 µs", "{:.0f} µs"),
)
