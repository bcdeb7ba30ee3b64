"""CUDA graphs in generation. Without a GPU, torch's streams and graphs are stood in for, with their rules."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch

import tritonformer as tf
from tests.support import DEVICE, padded_batch, tiny
from tritonformer.nn import generation, replay
from tritonformer.nn.modes import Modes


class FakeCuda:
    """A capture only notes its step, and a replay runs it."""

    def __init__(self):
        self.streams = cycle([SimpleNamespace(id=n, device="cpu", wait_stream=lambda other: None) for n in range(32)])
        self.local, self.graphs, self.pools = threading.local(), weakref.WeakSet(), []
        self.capturing = threading.Lock()

    def Stream(self, device):
        return next(self.streams)

    @contextmanager
    def stream(self, stream):
        self.local.stream = stream
        yield

    def current_stream(self):
        return SimpleNamespace(wait_stream=lambda other: None)

    def device(self, device):
        return nullcontext()

    def graph_pool_handle(self):
        self.pools.append(object())
        return self.pools[-1]

    def CUDAGraph(self):
        return FakeGraph(self)


class FakeGraph:
    def __init__(self, cuda):
        self.cuda, self.step = cuda, None

    def capture_begin(self, pool, capture_error_mode):
        assert self.cuda.capturing.acquire(blocking=False), "two captures at once"
        self.stream, self.cuda.local.graph = self.cuda.local.stream, self
        assert not [graph for graph in self.cuda.graphs if graph.stream is self.stream and graph.step], "shared stream"
        self.cuda.graphs.add(self)

    def capture_end(self):
        self.cuda.local.graph = None
        self.cuda.capturing.release()

    def replay(self):
        self.cuda.replays.append(self.stream)
        self.step()


@pytest.fixture
def cuda(monkeypatch):
    """It has no `synchronize` or `empty_cache`, so that a call of either fails."""
    fake, run_step = FakeCuda(), generation.Generation.step
    fake.replays = []

    def step(state):
        if graph := getattr(fake.local, "graph", None):
            graph.step = lambda: run_step(state)
        else:
            run_step(state)

    monkeypatch.setattr(replay, "torch", SimpleNamespace(**vars(torch) | {"cuda": fake}))
    monkeypatch.setattr(replay, "_streams", [])
    monkeypatch.setattr(replay, "_idle", type(replay._idle)(replay._idle.default_factory))
    monkeypatch.setattr(generation, "_can_replay", lambda model: True)
    monkeypatch.setattr(generation.Generation, "step", step)
    with tf.backend("reference"):
        yield fake


@pytest.fixture
def model():
    return tiny(tf.Decoder, tie_embeddings=False)


@pytest.fixture
def ids():
    return padded_batch([4])[0]


def test_one_call_after_another_reuses_a_stream_and_its_pool(cuda, model, ids):
    expected = model.generate(ids, max_new_tokens=8, cuda_graph=False)
    assert not cuda.replays
    assert all(torch.equal(model.generate(ids, max_new_tokens=8), expected) for _ in range(3))
    assert len(cuda.replays) == 3 * 6 and len(cuda.pools) == 1


def test_each_live_graph_has_its_own_stream_until_none_is_left(cuda, model, ids):
    expected = model.generate(ids, max_new_tokens=6, cuda_graph=False)[0].tolist()
    streams = [model.stream(ids, max_new_tokens=6) for _ in range(34)]
    assert [set(map(int, column)) for column in zip(*streams, strict=True)] == [{token} for token in expected]
    assert len({stream.id for stream in cuda.replays}) == 32 and len(cuda.replays) == 32 * 4


def test_an_abandoned_stream_gives_its_lane_back(cuda, model, ids):
    for _ in range(3):
        tokens = model.stream(ids, max_new_tokens=8)
        next(tokens), next(tokens), next(tokens)
        del tokens
    assert len(cuda.pools) == 1


def test_threads_capture_one_at_a_time(cuda, model, ids):
    expected = model.generate(ids, max_new_tokens=8, cuda_graph=False)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: model.generate(ids, max_new_tokens=8), range(12)))
    assert all(torch.equal(result, expected) for result in results) and len(cuda.replays) == 12 * 6


@pytest.mark.parametrize("is_global", [False, True])
def test_hooks_run_at_every_step(cuda, model, ids, is_global):
    seen, up = [], model.trunk.blocks[0].ffn.up
    register = torch.nn.modules.module.register_module_forward_hook if is_global else up.register_forward_hook
    with register(lambda module, _, output: seen.append(output.sum().item()) if module is up else None):
        model.generate(ids, max_new_tokens=8)
    assert len(seen) == 8 and not cuda.replays


@pytest.mark.parametrize("autocast", [False, True])
def test_the_capture_compiles_nothing(cuda, autocast):
    torch.compiler.reset()
    compiled, x, states = torch.compile(lambda x: x @ x, backend="eager"), torch.ones(2, 2, device=DEVICE), []

    def step():
        with modes.entered(), torch.compiler.set_stance("fail_on_recompile" if cuda.capturing.locked() else "default"):
            states.append((compiled(x).dtype, torch.is_autocast_cache_enabled()))

    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        modes = Modes(torch.nn.Dropout(), x.device)
        with replay.replaying(step, x.device):
            assert states == [(torch.bfloat16 if autocast else torch.float32, False)] * 2


def test_a_step_that_cannot_be_captured_names_the_way_out(cuda):
    def step():
        if cuda.capturing.locked():
            raise RuntimeError("operation not permitted when stream is capturing")

    with pytest.raises(RuntimeError, match=r"cuda_graph=False.*not permitted"), replay.replaying(step, DEVICE):
        pass
    assert not cuda.capturing.locked()


@pytest.mark.gpu
@pytest.mark.parametrize("stack", [tf.Decoder, tf.EncoderDecoder])
def test_later_steps_replay_a_cuda_graph(work, stack, ids):
    model = tiny(stack, tie_embeddings=False)
    tokens = model.generate(ids, max_new_tokens=30)
    assert work.launches["feed_forward_up"] <= 4
    assert torch.equal(tokens, model.generate(ids, max_new_tokens=30, cuda_graph=False))


@pytest.mark.gpu
def test_compiled_blocks_under_autocast_replay(model, ids):
    for block in model.trunk.blocks:
        block.compile(backend="aot_eager")
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.equal(*(model.generate(ids, max_new_tokens=12, cuda_graph=graph) for graph in (True, False)))


@pytest.mark.gpu
def test_an_open_stream_outlives_other_graphs_and_threads(model, ids):
    def sample(seed, **options):
        generator = torch.Generator("cuda").manual_seed(seed)
        return model.generate(ids, max_new_tokens=12, temperature=1.0, generator=generator, **options)

    expected = model.generate(ids, max_new_tokens=12, cuda_graph=False)[0].tolist()
    tokens = model.stream(ids, max_new_tokens=12)
    first = [int(next(tokens)) for _ in range(4)]
    with ThreadPoolExecutor(2) as threads:
        sampled = list(threads.map(sample, range(6)))
    torch.cuda.empty_cache()
    assert [*first, *map(int, tokens)] == expected
    assert all(torch.equal(result, sample(seed, cuda_graph=False)) for seed, result in enumerate(sampled))


@pytest.mark.gpu
def test_graphs_leave_no_memory_behind(model, ids):
    reserved = []
    for _ in range(6):
        model.generate(ids, max_new_tokens=8)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]
