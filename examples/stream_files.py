"""Stream several audio files at once through one pool: python examples/stream_files.py a.wav b.flac ..."""

import sys

import torch

import fastenc
from fastenc.pretrained.audio import read_audio
from fastenc.pretrained.fbank import log_mel

CHUNK = 32  # Feature frames: 320 ms.


def main(paths: list[str]) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Random weights; a real service would call load_state_dict here, and use its model's own front end.
    encoder = fastenc.ContextualBlockTransformerEncoder(80, num_blocks=12).to(device).eval()
    pool = fastenc.StreamPool(encoder, capacity=len(paths))
    names = {pool.open(): path for path in paths}
    chunks = {
        stream: list(log_mel(read_audio(path, 16000, 600)).split(CHUNK)) for stream, path in names.items()
    }

    while len(pool):
        for stream, waiting in chunks.items():
            if waiting:
                pool.push(stream, waiting.pop(0), final=not waiting)
        for stream, frames in pool.step().items():
            print(f"{names[stream]}: {len(frames)} frames{', finished' if stream.closed else ''}")


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
