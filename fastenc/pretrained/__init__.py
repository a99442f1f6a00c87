"""Trained models as they are published: checkpoints, front ends, and batching of clips."""

from fastenc.pretrained.encoder import Encoder
from fastenc.pretrained.loading import load
from fastenc.pretrained.pool import AudioPool

__all__ = ["AudioPool", "Encoder", "load"]
