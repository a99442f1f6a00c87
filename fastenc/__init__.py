"""Fast drop-in replacements for SpeechBrain's and ESPnet's speech encoders."""

from fastenc.errors import BackendError, CapacityError, InputError
from fastenc.models.beats.config import BeatsConfig
from fastenc.models.beats.encoder import BeatsEncoder
from fastenc.models.contextual.encoder import ContextualBlockTransformerEncoder
from fastenc.models.conv_encoder import ConvEncoder
from fastenc.models.ecapa.classifier import Classifier
from fastenc.models.ecapa.excitation import SEBlock, SERes2NetBlock
from fastenc.models.ecapa.model import ECAPA_TDNN
from fastenc.models.ecapa.pooling import AttentiveStatisticsPooling
from fastenc.models.ecapa.res2net import Res2NetBlock
from fastenc.models.ecapa.tdnn import TDNNBlock
from fastenc.settings import options
from fastenc.streaming.framer import Framer
from fastenc.streaming.pool import StreamPool
from fastenc.streaming.streams import Stream
from fastenc.tracing import explain

__all__ = [
    "ECAPA_TDNN",
    "AttentiveStatisticsPooling",
    "BackendError",
    "BeatsConfig",
    "BeatsEncoder",
    "CapacityError",
    "Classifier",
    "ContextualBlockTransformerEncoder",
    "ConvEncoder",
    "Framer",
    "InputError",
    "Res2NetBlock",
    "SEBlock",
    "SERes2NetBlock",
    "Stream",
    "StreamPool",
    "TDNNBlock",
    "explain",
    "options",
]
