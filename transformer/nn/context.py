"""What a pass through a stack tells its blocks."""

from torch import Tensor

from .cache import KVCache


class Context:
    """What all the blocks share in one pass.

    Not a dataclass or tuple, because FSDP would then cast the float32 position tables in it to half precision.
    """

    cu_seqlens: Tensor | None = None
    segment_ids: Tensor | None = None
    cos_sin: Tensor | None = None  # of each token; in a step, of each slot
    relative_bias: Tensor | None = None

    memory: Tensor | None = None  # the encoder's output
    # Under padding, one of these tells which keys of the memory belong to which queries.
    memory_cu_seqlens: tuple[Tensor, Tensor] | None = None
    memory_ids: tuple[Tensor, Tensor] | None = None

    # A prompt's keys go to these rows and slots of the cache. A step appends its own, and then reads them all.
    cache: KVCache | None = None
    memory_cache: KVCache | None = None
    rows: Tensor
    slots: Tensor
    is_step = False
    n_slots: int  # how many of the cache's slots a step reads

    may_drop = True  # generation turns dropout off here, and leaves the modules' modes alone

    attentions: list[Tensor] | None = None  # collects each attention's weights, in order
