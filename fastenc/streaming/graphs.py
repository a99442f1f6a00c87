"""CUDA graphs for work whose size varies: sizes are rounded up, and each is recorded at its first use."""

import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

_recording = threading.Lock()  # PyTorch allows one recording at a time in a process.


class Graphs:
    """When not `enabled`, sizes stay exact and functions are simply called."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._replays: dict[Hashable, Callable[[], Tensor]] = {}
        self._shared: tuple[torch.cuda._POOL_HANDLE, torch.cuda.Stream] | None = None

    def padded(self, size: int) -> int:
        """At most a quarter more: four sizes in each octave."""
        step = 1 << max(0, size.bit_length() - 3) if self.enabled else 1
        return -(-size // step) * step

    def run(self, key: Hashable, prepare: Callable[[], Callable[[], Tensor]]) -> Tensor:
        """Run the function that `prepare` gives, which reads only buffers that never move.

        The next run may overwrite the result.
        """
        if (replay := self._replays.get(key)) is not None:
            return replay()
        function = prepare()
        # This call compiles the kernels and does the work. Recording does none.
        result = function()
        if self.enabled:
            self._replays[key] = self._record(function)
        return result

    def _record(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # Graphs share memory only if recorded on one stream. At high priority, it is none that a client uses.
        memory, stream = self._shared = self._shared or (
            torch.cuda.graph_pool_handle(),
            torch.cuda.Stream(priority=-1),
        )
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which would sync the device and empty the allocator's cache while serving.
        with _recording, torch.cuda.stream(stream):
            graph.capture_begin(memory, capture_error_mode="thread_local")  # Other threads go on pushing.
            try:
                result = function()
            finally:
                graph.capture_end()

        def replay(_inputs: object = function) -> Tensor:  # Keeps alive the tensors that the graph reads.
            graph.replay()
            return result

        return replay
