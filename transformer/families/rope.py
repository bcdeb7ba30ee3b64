"""Rotary settings. Older configs have `rope_theta` and `rope_scaling`; newer ones hold both in `rope_parameters`."""

import math

from ..storage import CheckpointError
from .family import Derived
from .fields import Fields, Known

_KNOWN = Known(
    honoured=(
        *("rope_theta", "rope_type", "type", "factor", "original_max_position_embeddings"),
        *("low_freq_factor", "high_freq_factor", "beta_slow", "beta_fast", "attention_factor"),
    ),
    fixed={"partial_rotary_factor": 1, "truncate": True},
)


def _read(theirs: Fields) -> Fields:
    """`rotary_scaling` has the fields of a RotaryScaling."""
    rope = {"rope_theta": theirs["rope_theta"]} | (theirs["rope_scaling"] or theirs["rope_parameters"] or {})
    kind, context = rope.get("rope_type", rope.get("type", "default")), theirs["max_position_embeddings"]
    original = rope.get("original_max_position_embeddings", context)
    ours = {"positions": "rotary", "rotary_base": rope["rope_theta"]}
    if kind == "linear":
        ours["rotary_scaling"] = (rope["factor"],)
    elif kind == "llama3":
        ours["rotary_scaling"] = (rope["factor"], original, rope["low_freq_factor"], rope["high_freq_factor"])
    elif kind == "yarn":
        factor, cycles = rope["factor"] or context / original, (rope.get("beta_slow") or 1, rope.get("beta_fast") or 32)
        magnitude = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
        # Qwen's instructions add the scaling, and leave max_position_embeddings as it was.
        ours |= {
            "rotary_scaling": (factor, original, *cycles, True, magnitude),
            "context": max(context, int(factor * original)),
        }
    elif kind != "default":
        raise CheckpointError(f"rope_scaling of rope_type {kind!r} is not implemented; linear, llama3 and yarn are")
    _KNOWN.check("rope_parameters", rope)
    return ours


def _write(ours: Fields) -> Fields:
    """In the older form, which every release reads."""
    if ours["rotary_scaling"] is None:
        return {"rope_theta": ours["rotary_base"]}
    factor, original, low, high, is_yarn, magnitude = ours["rotary_scaling"]
    rope: Fields = {"rope_type": "linear", "factor": float(factor)}
    if is_yarn:
        rope |= {
            "rope_type": "yarn",
            "beta_slow": float(low),
            "beta_fast": float(high),
            "attention_factor": float(magnitude),
        }
    elif original is not None:
        rope |= {"rope_type": "llama3", "low_freq_factor": float(low), "high_freq_factor": float(high)}
    if original is not None:
        rope["original_max_position_embeddings"] = original
    return {"rope_theta": ours["rotary_base"], "rope_scaling": rope}


ROPE = Derived({"rope_theta": 10000.0, "rope_scaling": None, "rope_parameters": None}, _read, _write)
