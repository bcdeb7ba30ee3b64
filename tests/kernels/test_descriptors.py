import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tritonformer as tf
from tests.support import heads
from tritonformer.kernels import configs, tiles


def uses_tma(tensor):
    return tiles.tile_source(tensor, 64, 64, True)[1] is None


@pytest.mark.parametrize(("capability", "small_strided"), [(90, True), (100, False), (120, False)])
def test_blackwell_gets_no_descriptor_for_a_small_tensor_with_gaps(monkeypatch, capability, small_strided):
    monkeypatch.setattr(configs, "gpu_of", lambda device: configs.describe("cuda", capability, 100))
    rows = torch.empty(513, 128, dtype=torch.float16)  # the first 512 are 128 KB
    assert uses_tma(rows[:512, :64]) == small_strided
    assert uses_tma(rows[:, :64]) and uses_tma(rows[:8])


def test_each_thread_gets_a_cuda_context_before_its_first_descriptor(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    bound, tensor = [], torch.empty(64, 64, dtype=torch.float16).as_subclass(OnGpu)
    monkeypatch.setattr(configs, "gpu_of", lambda device: configs.H100)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: bound.append(threading.current_thread()))
    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            assert all(thread.map(uses_tma, [tensor] * 3))
    assert len(set(bound)) == len(bound) == 2


@pytest.mark.gpu
def test_a_new_thread_whose_first_work_encodes_a_descriptor():
    inputs = heads(512, 512, size=64, dtype=torch.float16)
    expected = tf.attention(**inputs)
    tf.attention(**inputs)  # leaves a free block, so that the thread need not allocate either
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(tf.attention, **inputs).result(), expected)
