"""ESPnet's ConvEncoder, on fastenc."""

import espnet2.enh.encoder.conv_encoder as host  # type: ignore[import-untyped]

from fastenc.hosts.hosted import Hosted, stands_in
from fastenc.models import conv_encoder


@stands_in(conv_encoder.ConvEncoder)
class ConvEncoder(Hosted, conv_encoder.ConvEncoder, host.ConvEncoder):
    pass
