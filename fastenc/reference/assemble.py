"""Cut frames into overlapping blocks, add their positions, and give each block its first context vector."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastenc.blocks import Blocks
from fastenc.layout import take
from fastenc.precision import wide
from fastenc.reference.add_positions import add_positions


def gather_blocks(frames: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """(blocks, size, D) with zeros past an utterance's end, and (blocks, size, 1) marking the real frames."""
    within = torch.arange(blocks.geometry.size, device=frames.device)
    real = within < blocks.count[:, None]
    rows = torch.where(real, blocks.first[:, None] + within, -1)
    return take(frames, rows.flatten()).unflatten(0, rows.shape), real[..., None]


def summarise(windows: Tensor, real: Tensor, average: bool) -> Tensor:
    if average:
        return (windows.sum(1, dtype=wide(windows.dtype)) / real.sum(1).clamp(min=1)).to(windows.dtype)
    return torch.where(real[:, 0], torch.where(real, windows, -torch.inf).amax(1), 0)


def stack_blocks(windows: Tensor, contexts: Tensor, blocks: Blocks) -> Tensor:
    rows = torch.cat((windows, contexts[:, None]), 1).flatten(0, 1)
    return rows if len(rows) == blocks.rows else F.pad(rows, (0, 0, 0, blocks.rows - len(rows)))


def assemble(
    frames: Tensor, blocks: Blocks, frequencies: Tensor, scale: float, average: bool, encode_context: bool
) -> Tensor:
    windows, real = gather_blocks(frames, blocks)
    contexts = summarise(windows, real, average)
    if encode_context:
        contexts = add_positions(contexts, blocks.number, frequencies, scale)
    size, hop, _ = blocks.geometry
    positions = blocks.number[:, None] * hop + torch.arange(size, device=frames.device)
    windows = add_positions(windows.flatten(0, 1), positions.flatten(), frequencies, scale).view_as(windows)
    return stack_blocks(windows.mul_(real), contexts, blocks)
