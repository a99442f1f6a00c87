"""CUDA graphs for work whose size varies: sizes are rounded up, and each is recorded at its first use."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class Graphs:
    """When not `enabled`, sizes stay exact and functions are simply called."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._replays: dict[Hashable, Callable[[], Tensor]] = {}
        self._memory: torch.cuda._POOL_HANDLE | None = None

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
        self._memory = self._memory or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # Other threads go on pushing meanwhile. PyTorch's default stream for this may be on another GPU.
        with torch.cuda.graph(graph, self._memory, torch.cuda.Stream(), capture_error_mode="thread_local"):
            result = function()

        def replay(_inputs: object = function) -> Tensor:  # Keeps alive the tensors that the graph reads.
            graph.replay()
            return result

        return replay
