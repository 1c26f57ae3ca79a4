"""The timing method behind the tuner and every published figure. docs/benchmarks.md explains it."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Launch = Callable[[], object]

_MIN_LAUNCHES = 40
_LONG_SECONDS = 0.01
_MOST_RESULT_BYTES = 2**31


def copies_to_evict_l2(nbytes: int) -> int:
    """How many input sets of this size make a cycle five times as large as L2."""
    l2_bytes: int = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(256, max(2, math.ceil(5 * l2_bytes / max(nbytes, 1))))


class GraphTimer:
    """A CUDA graph that cycles through `launches`, each of which works on its own inputs."""

    def __init__(self, launches: Sequence[Launch], agreed: Callable[[float], float] = float) -> None:
        """Ranks that run collective launches must turn their own figure into one that is `agreed`."""
        self._launches = launches  # They own the memory that the graph reads.
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        # Earlier graphs' pools are never reused, and can't be released during a capture.
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > 2**30:
            torch.cuda.empty_cache()
        with torch.cuda.stream(stream):
            result_bytes = getattr(launches[0](), "nbytes", 0)
            stream.synchronize()
            start = time.perf_counter()
            launches[0]()
            stream.synchronize()
            # Repeats hide the time that a replay takes to start, which slow launches don't need.
            wanted = min(_MIN_LAUNCHES, _LONG_SECONDS / agreed(time.perf_counter() - start))
            wanted = min(wanted, _MOST_RESULT_BYTES / max(result_bytes, 1))
            cycle = list(launches) * math.ceil(wanted / len(launches))
            # `torch.cuda.graph` would empty the cache every time, which takes longer than the timing.
            self._graph.capture_begin()
            try:
                # While its result lives, each launch has its own output memory too.
                self._results = [launch() for launch in cycle]
            finally:
                self._graph.capture_end()

    def sample_us(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()  # Keeps the GPU busy while the timed replay is queued.
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / len(self._results)


def graph_us(launches: Sequence[Launch], samples: int = 9, agreed: Callable[[float], float] = float) -> float:
    """Median GPU microseconds per launch."""
    timer = GraphTimer(launches, agreed)
    return agreed(statistics.median(timer.sample_us() for _ in range(samples)))


def host_us(launch: Launch, calls: int = 200) -> float:
    """One sample of the host microseconds per eager call, for a kernel that is shorter than its launch."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        launch()
    return (time.perf_counter() - start) * 1e6 / calls
