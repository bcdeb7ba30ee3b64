"""Compare one architecture with eager, on our back end and swapped: unpadded, padded, and for a cached step."""

import inspect
import warnings
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves

import tritonformer
from tests.dropin import tiny_models
from tritonformer.dropin.huggingface import backend, declarations, loss


class Finding(NamedTuple):
    """`outcome` is on ours, own attention, refused, unbuilt or chaotic; or a fault: differs, crashed, silent."""

    outcome: str
    detail: str = ""


def _values(output):
    leaves = tree_leaves(dict(output) if isinstance(output, dict) else output)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def _call(method, inputs, model):
    torch.manual_seed(2)
    return getattr(model, method)(**{name: value.to(model.device, copy=True) for name, value in inputs.items()})


def _cached_step(inputs, model):
    key = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    earlier = inputs | {
        name: inputs[name][:, :-1] for name in {key, key.replace("input_ids", "attention_mask")} & {*inputs}
    }
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = getattr(model(**earlier, use_cache=True), name)
    assert cache is not None
    return model(**inputs | {key: inputs[key][:, -1:], name: cache}, use_cache=True)


def _scenarios(method, inputs):
    yield "unpadded", partial(_call, method, inputs)
    if method != "forward":
        return
    yield "cached step", partial(_cached_step, inputs)
    source = next((inputs[name] for name in ("input_ids", "input_values", "input_features") if name in inputs), None)
    if source is not None:
        length = source.shape[-1 if "input_values" in inputs and "input_ids" not in inputs else 1]
        mask = (torch.arange(length) < torch.tensor([[1], [0.6]]) * length).long()
        for side, masked in (
            ("right", inputs | {"attention_mask": mask}),
            ("left", inputs | {"attention_mask": mask.flip(1)}),
        ):
            yield f"padded on the {side}", partial(_call, method, masked)
        yield "padded cached step", partial(_cached_step, masked)


def _expectations(eager):
    """The scenarios that eager can run, with its results."""
    found = []
    for alternatives in tiny_models.candidate_calls(eager):
        for method, inputs in alternatives:
            before = len(found)
            for name, run in _scenarios(method, inputs):
                with suppress(Exception):
                    found.append((f"{method}, {name}", run, _values(run(eager))))
                if len(found) == before:
                    break
            if len(found) > before:
                break
    return [each for each in found if each[2] and not any(value.isnan().any() for value in each[2])]


def _agree(ours, eager):
    scale = eager.nan_to_num(0, 0, 0).abs().max().item() if eager.numel() else 0
    return ours.shape == eager.shape and torch.allclose(ours, eager, rtol=1e-3, atol=1e-3 * min(scale, 1e3))


def _compare(build, expectations):
    name = "building"
    with patch.object(backend, "general_attention", wraps=backend.general_attention) as calls:
        try:
            model = build()
            for name, run, expected in expectations:
                values = _values(run(model))
                if len(values) != len(expected) or not all(map(_agree, values, expected)):
                    return Finding("differs", name)
        except Exception as error:
            is_refusal = isinstance(error, NotImplementedError) and "tritonformer" in str(error)
            return Finding("refused" if is_refusal else "crashed", f"{name}: {error!r}")
    return Finding("on ours" if calls.called else "silent", f"{len(expectations)} scenarios")


def _nudged(model):
    """By the last bit of each weight. If that changes its results, no comparison can tell anything."""
    for parameter in filter(torch.is_floating_point, model.parameters()):
        parameter.mul_(1 + 1e-7 * torch.randn(parameter.shape).to(parameter))
    return model


def _loss_agrees(kind, sizes, device):
    """Under fuse_loss, if the architecture has a language model that can be trained on tokens alone."""
    ids = torch.randint(3, 100, (2, tiny_models.LENGTH), generator=torch.Generator().manual_seed(1))
    try:
        model_class = tiny_models.language_model_of(kind)
        model = tiny_models.build(model_class, tiny_models.tiny_config(model_class, sizes), device, "eager")
        model.training = True  # which turns the fused loss on, but no dropout in its layers
        run = partial(_call, "forward", {"input_ids": ids, "labels": ids}, model)
        expected = run().loss
        assert expected.isfinite() and loss.path_of_head(model)
    except Exception:
        return True
    tritonformer.swap(model, fuse_loss=True)
    return _agree(run().loss, expected)


def _examine(kind, sizes, device, build, expectations):
    finding = _compare(partial(build, "tritonformer"), expectations)
    if finding.outcome in ("on ours", "silent"):
        # Built as by default, it may have settled on SDPA's ways. One that we do not serve would stay on SDPA.
        swapped = _compare(
            lambda: tritonformer.swap(build(None if finding.outcome == "on ours" else "eager")), expectations
        )
        if swapped.outcome != finding.outcome:
            finding = Finding(swapped.outcome, f"swapped, {swapped.detail}")
        elif not _loss_agrees(kind, sizes, device):
            finding = Finding("differs", "the fused loss")
    if finding.outcome == "differs" and _compare(lambda: _nudged(build("eager")), expectations).outcome == "differs":
        return Finding("chaotic")
    return finding


@torch.no_grad()
def examine(kind, device="cpu"):
    finding = Finding("unbuilt")
    for sizes in tiny_models.RECIPES:
        declarations._say_once.cache_clear()
        with warnings.catch_warnings(record=True) as said, patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            warnings.simplefilter("always")
            try:
                model_class = tiny_models.model_class_of(kind)
                build = partial(tiny_models.build, model_class, tiny_models.tiny_config(model_class, sizes), device)
                expectations = _expectations(build("eager"))
            except Exception:
                continue
            if expectations:
                finding = _examine(kind, sizes, device, build, expectations)
        if finding.outcome == "silent" and any("will not run" in str(each.message) for each in said):
            return Finding("own attention")
        if finding.outcome not in ("unbuilt", "silent"):  # two layers of a hybrid may both lack attention
            break
    return finding
