"""out = residual + relu(x @ W.T + b). Every product in the reference ops goes through here."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastenc.parameters import Dense
from fastenc.precision import allows_tf32
from fastenc.reference import host


def linear(
    x: Tensor, layer: Dense, convolution: bool = False, relu: bool = False, residual: Tensor | None = None
) -> Tensor:
    dtype = (x if residual is None else residual).dtype
    x = x.to(host.product_dtype(x))
    weight, bias = layer.to(x.dtype)
    if host.use_onednn(x, weight, bias):
        epilogue = "relu" if relu else "none"
        y = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, epilogue, [], "")
    else:
        if convolution and x.is_cuda and x.dtype == torch.float32 and allows_tf32(True) != allows_tf32(False):
            y = as_convolution(x, weight, bias)
        else:
            y = F.linear(x, weight, bias)
        y = y.relu_() if relu else y
    if residual is not None:
        y = y + residual if relu else y.to(torch.promote_types(y.dtype, dtype)).add_(residual)
    return y.to(dtype)


def as_convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The same product as a channels-last convolution, which obeys cuDNN's TF32 switch."""
    image = x.contiguous().view(1, -1, 1, x.shape[1]).permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).flatten(0, 2).contiguous()
