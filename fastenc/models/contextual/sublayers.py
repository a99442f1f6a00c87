"""A Transformer layer's children, under ESPnet's names. Their forwards run only in a hooked or altered layer."""

import torch
from torch import Tensor, nn


def layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-12)


class MultiHeadedAttention(nn.Module):
    """Attention under an explicit mask. It keeps its last weights in `attn`, for plots."""

    def __init__(self, n_head: int, n_feat: int, dropout_rate: float) -> None:
        super().__init__()
        self.h, self.d_k, self.dropout_rate = n_head, n_feat // n_head, dropout_rate
        self.linear_q, self.linear_k, self.linear_v, self.linear_out = (
            nn.Linear(n_feat, n_feat) for _ in range(4)
        )
        self.dropout = nn.Dropout(dropout_rate)
        self.attn: Tensor | None = None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        projected = self.linear_q(query), self.linear_k(key), self.linear_v(value)
        q, k, v = (part.unflatten(2, (self.h, self.d_k)).transpose(1, 2) for part in projected)
        logits = q @ k.mT * self.d_k**-0.5
        if mask is None:
            self.attn = logits.softmax(3)
        else:
            visible = mask[:, None] != 0
            self.attn = torch.where(visible, logits, torch.finfo(logits.dtype).min).softmax(3) * visible
        return self.linear_out((self.dropout(self.attn) @ v).transpose(1, 2).flatten(2))


class PositionwiseFeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, dropout_rate: float) -> None:
        super().__init__()
        self.w_1, self.w_2 = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.dropout, self.activation = nn.Dropout(dropout_rate), nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.w_2(self.dropout(self.activation(self.w_1(x))))


class ConvFeedForward(nn.Module):
    """A feed-forward whose first layer, and perhaps its second, is a convolution across a block's rows."""

    def __init__(self, width: int, hidden: int, size: int, dropout_rate: float, linear_out: bool) -> None:
        super().__init__()
        self.linear_out = linear_out
        self.w_1 = nn.Conv1d(width, hidden, size, padding=size // 2)
        self.w_2 = (
            nn.Linear(hidden, width) if linear_out else nn.Conv1d(hidden, width, size, padding=size // 2)
        )
        self.dropout = nn.Dropout(dropout_rate)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.dropout(self.w_1(x.mT).relu().mT)
        return self.w_2(hidden) if self.linear_out else self.w_2(hidden.mT).mT
