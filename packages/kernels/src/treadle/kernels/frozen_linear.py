"""A linear layer for inference, which keeps its weight in the layout that multiplies fastest."""

from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.kernels import native, replay


class FrozenLinear(nn.Module):
    """`F.linear(x, weight, bias)` with no gradient. `weight` is `[out, in]`, with any strides.

    The copy that it keeps is no parameter or buffer: it stays on the device where it was built.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self._dtype, self._device, self._biased = weight.dtype, weight.device, bias is not None
        with torch.inference_mode(False):  # `load` may be called in either mode
            self._product = _choose_product(weight, self._biased)
        self.load(weight, bias)

    @torch.no_grad()
    def load(self, weight: Tensor, bias: Tensor | None) -> None:
        """Copies in new values, cast to the dtype of the first weight."""
        expected = (self.out_features, self.in_features), (self.out_features,) if self._biased else None
        given = tuple(weight.shape), None if bias is None else tuple(bias.shape)
        if given != expected:
            raise ValueError(f"The weight and bias must have the shapes {expected}, not {given}.")
        self._product.load(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features or x.dtype != self._dtype or x.device != self._device:
            raise ValueError(
                f"The input must be [..., {self.in_features}] {self._dtype} on {self._device}, "
                f"not {list(x.shape)} {x.dtype} on {x.device}."
            )
        return self._product.apply(x)


class _Plain:
    """Storage that never moves, so that a CUDA graph sees new weights."""

    def __init__(self, like: Tensor, biased: bool) -> None:
        self.weight = like.new_empty(like.shape)
        self.bias = like.new_empty(len(like)) if biased else None

    def load(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight.copy_(weight)
        if self.bias is not None and bias is not None:
            self.bias.copy_(bias)

    def apply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class _OneDnn:
    """oneDNN's packed weights, which can use a processor's bfloat16 instructions."""

    def __init__(self, like: Tensor) -> None:
        self.dtype = like.dtype

    def load(self, weight: Tensor, bias: Tensor | None) -> None:
        plain = weight.to("cpu", self.dtype).contiguous()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(plain, 32)  # laid out for 32 rows
        self.bias = None if bias is None else bias.to("cpu", self.dtype, copy=True).contiguous()

    def apply(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, self.weight, self.bias, "none", [], "")
        return y


class _Panels:
    """The C++ kernel, whose weight is `[panels, in, PANEL]`; zeros fill the last panel."""

    def __init__(self, extension: ModuleType, like: Tensor, biased: bool) -> None:
        self.out, self.depth = like.shape
        self.panels = -(-self.out // extension.PANEL)
        self.padded = self.panels * extension.PANEL
        self.weight = like.new_zeros(self.panels, self.depth, extension.PANEL)
        self.bias = like.new_zeros(self.padded, dtype=torch.float32) if biased else None
        self.kernel = extension.linear_float32 if like.dtype == torch.float32 else extension.linear_bfloat16

    def load(self, weight: Tensor, bias: Tensor | None) -> None:
        whole, rest = divmod(self.out, self.weight.shape[2])
        self.weight[:whole] = weight[: self.out - rest].unflatten(0, (whole, self.weight.shape[2])).mT
        self.weight[whole:, :, :rest] = weight[self.out - rest :].T
        if self.bias is not None and bias is not None:
            self.bias[: self.out] = bias.to(self.weight.dtype)

    def apply(self, x: Tensor) -> Tensor:
        wide = x.float().contiguous()
        y = wide.new_empty((*x.shape[:-1], self.padded))
        bias = 0 if self.bias is None else self.bias.data_ptr()
        addresses = wide.data_ptr(), self.weight.data_ptr(), bias, y.data_ptr()
        sizes = self.depth, self.panels, torch.get_num_threads()
        replay.call_on_rows(lambda rows: self.kernel(*addresses, rows, *sizes), x.numel() // self.depth)
        if self.padded != self.out:
            y = y[..., : self.out].contiguous()
        return y if wide.dtype == x.dtype else y.to(x.dtype)


def _choose_product(weight: Tensor, biased: bool) -> _Plain | _OneDnn | _Panels:
    if weight.is_cpu and weight.numel() and weight.dtype in (torch.float32, torch.bfloat16):
        onednn, half = torch.backends.mkldnn.is_available(), weight.dtype == torch.bfloat16
        if onednn and half and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return _OneDnn(weight)
        if extension := native.extension():
            return _Panels(extension, weight, biased)
        if onednn and not half:
            return _OneDnn(weight)
    return _Plain(weight, biased)
