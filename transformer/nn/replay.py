"""Replay a step as a CUDA graph, without disturbing other threads or other graphs.

torch.cuda.graph would wait for the whole device and empty the allocator's cache at every capture.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Step = Callable[[], object]

# torch allows one capture at a time. In 2.11, no thread may draw random numbers on that GPU meanwhile.
CAPTURING = threading.RLock()
_STREAMS_IN_TORCHS_POOL = 32


class _Lane:
    """A stream and a memory pool, for one live graph at a time.

    Freeing a graph frees the cuBLAS workspace of its stream, whichever other graph uses it (pytorch#193402).
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream, self.pool = stream, torch.cuda.graph_pool_handle()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.replayed_on = torch.cuda.current_stream()
        # A pool lives as long as some graph uses it. Were each graph to have its own, dead ones would pile up.
        self.pool_keeper = self._record(lambda: torch.zeros(1, device=stream.device))

    def _record(self, step: Step) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            with torch.inference_mode(False):  # torch keeps tensors from here, and writes to them in later captures
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        return graph

    def capture(self, step: Step) -> None:
        # The last graph is freed here, since its owner may be collected at any time, even in another's capture.
        self.graph = None
        previous, self.replayed_on = self.replayed_on, torch.cuda.current_stream()
        self.replayed_on.wait_stream(previous)  # its replays may still be using the pool
        self.graph = self._record(step)

    def replay(self) -> None:
        assert self.graph is not None
        self.graph.replay()


_streams: list[torch.cuda.Stream] = []
_idle: dict[torch.device, deque[_Lane]] = defaultdict(deque)


def _take_lane(device: torch.device) -> _Lane | None:
    if _idle[device]:
        return _idle[device].pop()
    for _ in range(_STREAMS_IN_TORCHS_POOL):  # which it hands out in turn, again and again
        if (stream := torch.cuda.Stream(device)) not in _streams:
            _streams.append(stream)
            return _Lane(stream)
    return None


@contextmanager
def replaying(step: Step, device: torch.device) -> Iterator[Step]:
    """Runs `step` once, and yields what runs it again: a graph's replay or, if no stream is free, `step` itself.

    That run compiles what the capture needs, so nothing that torch.compile guards on may change between the two.
    """
    with torch.cuda.device(device):
        step()
        with CAPTURING:
            try:
                if lane := _take_lane(device):
                    lane.capture(step)
            except RuntimeError as error:
                raise RuntimeError(f"a step failed in a CUDA graph, which cuda_graph=False avoids: {error}") from error
    try:
        yield step if lane is None else lane.replay
    finally:
        if lane is not None:
            _idle[device].append(lane)
