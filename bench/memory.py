"""Peak memory, as PyTorch's allocator sees it."""

from itertools import accumulate

import torch

from bench.harness import GPU


def peak_megabytes(call):
    """The most that `call` holds at once, beyond what was allocated before it."""
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return (
        max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 1e6
    )
