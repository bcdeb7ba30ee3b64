"""What makes an op a full citizen of torch. All of it follows from the record that describes the op's call."""

from itertools import compress
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from . import backends
from .launching import define, is_traced
from .schema import schema_of, unwrapped, wrapped

Call = TypeVar("Call", bound=Any)
Tensors = tuple[Any, ...]  # each a tensor or None
Wanted = dict[str, torch.dtype]  # the fields that need a gradient, with their dtypes
Gradients = dict[str, Tensor | None]


class Op(Generic[Call]):
    """A subclass gives the two passes and the naive twin. Its one instance is called with a record.

    It is registered as torch.ops.tritonformer.<name>, with the record's fields as arguments. An eager call skips the
    dispatcher, and one that needs no gradient skips autograd too.
    """

    name: ClassVar[str]
    record: type[Call]  # a NamedTuple, whose tensors come first
    returns: ClassVar[Any]  # the outputs' annotation

    def forward(self, call: Call, wanted: Wanted) -> tuple[Tensors, Tensors]:
        """The outputs, and whatever else `backward` needs."""
        raise NotImplementedError

    def backward(self, call: Call, kept: Tensors, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        """An output that the loss does not use has None as its gradient."""
        raise NotImplementedError

    def twin(self, call: Call) -> Tensors:
        """The outputs, from the reference."""
        raise NotImplementedError

    def to_save(self, call: Call, outputs: Tensors) -> Call:
        """The call as the backward pass will get it."""
        return call

    def twin_backward(self, call: Call, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        """Gradients that torch can differentiate or batch in turn, which the kernels' are not."""
        with torch.enable_grad():
            # Aliases keep apart the parts of one tensor that was passed twice.
            inputs = {name: getattr(call, name).view_as(getattr(call, name)) for name in wanted}
            pairs = zip(self.twin(call._replace(**inputs)), d_outputs, strict=True)
        used = [(output, d_output) for output, d_output in pairs if d_output is not None and output.requires_grad]
        if not used:
            return {}
        outputs, incoming = zip(*used, strict=True)
        gradients = torch.autograd.grad(
            outputs, list(inputs.values()), incoming, True, torch.is_grad_enabled(), allow_unused=True
        )
        return dict(zip(inputs, gradients, strict=True))

    def __init__(self) -> None:
        is_tensor = [kind in (Tensor, Tensor | None) for kind in self.record.__annotations__.values()]
        self._n_tensors = sum(is_tensor)
        assert all(is_tensor[: self._n_tensors])
        self._function = _function_for(self)
        self.operator = define(self.name, schema_of({"call": self.record}, self.returns), self._infer, self._infer)
        torch.library.impl(f"tritonformer::{self.name}", "Autograd", self._under_autograd)

    def __call__(self, call: Call) -> Tensors:
        if is_traced():
            return wrapped(self.operator(*call))
        return self._function.apply(*call) if self._needs_gradient(call) else self.forward(call, {})[0]

    def _needs_gradient(self, values: Any) -> bool:
        if torch.is_grad_enabled():
            for tensor in values[: self._n_tensors]:
                if tensor is not None and tensor.requires_grad:
                    return True
        return False

    def _infer(self, *values: Any) -> Any:
        return unwrapped(self.forward(self.record(*values), {})[0])

    def _under_autograd(self, *values: Any) -> Any:
        """register_autograd would drop a forward-mode tangent unseen, and cannot keep more than the outputs."""
        if transform := backends.active_transform():
            self._check_twin_serves(call := self.record(*values), transform)
            return unwrapped(self.twin(call))
        if self._needs_gradient(values):
            return unwrapped(self._function.apply(*values))
        with torch._C._AutoDispatchBelowAutograd():
            return self.operator(*values)

    def _check_twin_serves(self, call: Call, purpose: str) -> None:
        backends.allow_reference(f"{self.name} has no kernel for {purpose}")
        if getattr(call, "seed", None) is not None:
            raise RuntimeError(
                f"{purpose} of {self.name} needs the reference, which cannot repeat the kernels' dropout: "
                'turn dropout off, or run the forward pass under tritonformer.backend("reference")'
            )


def _beyond_the_kernels(d_outputs: list[Tensor]) -> str | None:
    if torch.is_grad_enabled():
        return "a second derivative (create_graph=True)"
    if any(map(torch._C._functorch.is_legacy_batchedtensor, d_outputs)):
        return "a batch of gradients (is_grads_batched=True)"
    return backends.active_transform()


def _function_for(op: Op[Any]) -> Any:
    names, n_tensors = op.record._fields, op._n_tensors

    def forward(ctx: Any, *values: Any) -> Tensors:
        ctx.wanted = {name: value.dtype for name, value in compress(zip(names, values), ctx.needs_input_grad)}  # noqa: B905
        outputs, kept = op.forward(call := op.record._make(values), ctx.wanted)
        to_save = op.to_save(call, outputs)
        ctx.save_for_backward(*to_save[:n_tensors], *kept)
        ctx.numbers = to_save[n_tensors:]
        ctx.set_materialize_grads(False)
        return outputs

    def backward(ctx: Any, *d_outputs: Tensor | None) -> Tensors:
        saved, wanted, given = ctx.saved_tensors, ctx.wanted, [each for each in d_outputs if each is not None]
        call = op.record._make(saved[:n_tensors] + ctx.numbers)
        if not given:
            gradients = {}
        elif purpose := _beyond_the_kernels(given):
            op._check_twin_serves(call, purpose)
            gradients = op.twin_backward(call, d_outputs, wanted)
        else:
            gradients = op.backward(call, saved[n_tensors:], d_outputs, wanted)
        return tuple([gradients.get(name) if name in wanted else None for name in names])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(type(op).__name__.lstrip("_"), (torch.autograd.Function,), methods)
