"""Linear layers for serving: siblings merged into one product, and CPU weights prepacked."""

import ctypes
import mmap
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SIBLINGS = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]

# Inductor accepts oneDNN's own operator only with a constant weight. Ours takes the weight as an
# input, so that one compiled layer serves every layer of a model.
_library = torch.library.Library("kvmeld", "FRAGMENT")
_library.define("packed_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl(
    "packed_linear",
    lambda x, weight, bias: torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""),
    "CompositeExplicitAutograd",
)
torch.library.register_fake(
    "kvmeld::packed_linear", lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0])
)
packed_linear = torch.ops.kvmeld.packed_linear.default


def teach_inductor() -> None:
    """Make compiled code call oneDNN directly, instead of coming back to Python."""
    from torch._inductor import ir, lowering, mkldnn_ir

    @lowering.register_lowering(packed_linear, type_promotion_kind=None)
    def lower(x: Any, weight: Any, bias: Any) -> Any:
        return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(x, weight, bias, "none", [], ""))


class RowProducts(TorchFunctionMode):
    """Traces linear layers as sums, which Inductor fuses. For one row, they outrun oneDNN."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in (packed_linear, F.linear):
            return function(*args, **kwargs or {})
        x, weight, bias = args
        sums = (stored(x.float())[..., None, :] * weight.float()).sum(-1)
        return (sums if bias is None else sums + bias).to(x.dtype)


def stored(x: Tensor) -> Tensor:
    """Make Inductor compute `x` once, where it would inline it into a loop that rereads it."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def can_prepack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32


class FrozenLinear(nn.Module):
    """The concatenated outputs of one or more `nn.Linear`s. It carries no gradient."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, *parts: nn.Linear, scratch: Tensor | None = None) -> None:
        super().__init__()
        weights = [part.weight.data for part in parts]
        self.packed = can_prepack(weight := weights[0])
        if parts[1:]:  # fresh memory for each would cost as much as the packing
            reused = scratch.resize_(0) if self.packed and scratch is not None else None
            weight = torch.cat(weights, out=reused)
        if self.packed:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        self.register_buffer("weight", weight)
        biases: list[Tensor] = [part.bias for part in parts if part.bias is not None]
        self.register_buffer("bias", torch.cat(biases) if biases else None)

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:  # a step that samples nothing must not stream the output head
            return x.new_empty(*x.shape[:-1], self.weight.shape[0])
        return (packed_linear if self.packed else F.linear)(x, self.weight, self.bias)


class _Pending:
    """A merged product, kept from the first sibling's call until the last one's."""

    x: Tensor | None = None
    product: Any = None


class _Share(nn.Module):
    """One sibling's columns of a merged product."""

    def __init__(self, merged: FrozenLinear, columns: slice, pending: _Pending) -> None:
        super().__init__()
        self.merged, self.columns, self.pending = merged, columns, pending

    def forward(self, x: Tensor) -> Tensor:
        pending = self.pending
        product = pending.product if pending.x is x else self.merged(x)
        is_last = self.columns.stop == product.shape[-1]
        pending.x, pending.product = (None, None) if is_last else (x, product)
        return product[..., self.columns]


def freeze_linears(model: nn.Module) -> None:
    """Replace every `nn.Linear` in `model`, one at a time, so that memory does not double."""
    uses = Counter(w.data_ptr() for _, w in model.named_parameters(remove_duplicate=False))
    scratch = next(model.parameters()).new_empty(0)

    def freeze(*parts: nn.Linear) -> FrozenLinear:
        frozen = FrozenLinear(*parts, scratch=scratch)
        for part in parts:
            if frozen.packed and uses[part.weight.data_ptr()] == 1:
                _give_back(part.weight)
        return frozen

    parents = [m for m in model.modules() if any(type(c) is nn.Linear for c in m.children())]
    for parent in parents:
        for names in _SIBLINGS:
            _merge(parent, names, freeze)
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, freeze(child))
    for weight in model.parameters():
        if weight.is_cpu:  # the last views of the checkpoint keep all of it mapped
            weight.data = weight.data.clone()


def _give_back(weight: Tensor) -> None:
    """Drop a dead weight's pages. A mapped checkpoint would keep them until its last view goes."""
    if sys.platform == "linux" and weight.is_contiguous():
        start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
        size = max(weight.data_ptr() + weight.nbytes - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _merge(parent: nn.Module, names: tuple[str, ...], freeze: Callable[..., FrozenLinear]) -> None:
    parts: list[Any] = [getattr(parent, name, None) for name in names]
    if any(type(part) is not nn.Linear for part in parts):
        return
    if len({(part.in_features, part.bias is None) for part in parts}) > 1:
        return
    merged, pending, start = freeze(*parts), _Pending(), 0
    for name, part in zip(names, parts, strict=True):
        end = start + part.out_features
        setattr(parent, name, _Share(merged, slice(start, end), pending))
        start = end
