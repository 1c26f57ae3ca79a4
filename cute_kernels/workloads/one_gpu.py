"""Several ranks on the streams of one process, which is how one GPU can test and time them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ..kernels.moe_combine.config import KernelConfig
from ..kernels.moe_combine.ranks.buffer import Layout
from ..kernels.moe_combine.ranks.settings import Settings
from ..parallel import ExpertParallel
from ..parallel.peer import Peer


class OneGpuRanks:
    """Nothing may synchronise the device while a rank waits for another, and loading a kernel can.

    So the kernels for dense tensors and fp32 weights are loaded here, and calls must keep to those.
    """

    def __init__(self, settings: Settings, timeout: float = 10.0) -> None:
        if settings.world > 1:
            OneGpuRanks(dataclasses.replace(settings, world=1, max_tokens=1))._load_kernels(settings)
        nbytes, ranks = Layout(settings).nbytes, range(settings.world)
        buffers = [torch.zeros(nbytes, dtype=torch.uint8, device="cuda") for _ in ranks]
        peers = [Peer(settings, rank, buffers[rank], buffers, timeout) for rank in ranks]
        self.ranks = [ExpertParallel._without_group(settings, peer) for peer in peers]
        self.streams = [torch.cuda.Stream() for _ in ranks]

    def _load_kernels(self, s: Settings) -> None:
        (ep,), ids = self.ranks, torch.zeros(1, s.topk, dtype=torch.int32, device="cuda")
        x = torch.empty(1, s.columns, dtype=s.dispatch_dtype, device="cuda")
        scales = torch.empty(1, s.scale_dim, dtype=s.scale_dtype, device="cuda") if s.scale_dim else None
        for count_first in (False, True):
            d = ep.dispatch(x, ids, scales=scales, config=KernelConfig(count_first=count_first))
        for rows in (ep.combine_buffer(d), torch.empty_like(ep.combine_buffer(d))):
            ep.combine(rows, d, ids.float())
        ep.check()

    def each(self, call: Callable[[int, ExpertParallel], Any], rounds: int = 1) -> list[Any]:
        """Each rank's last result. The ranks follow the current stream's work, and it awaits theirs."""
        results: list[Any] = []
        for stream in self.streams:
            stream.wait_stream(torch.cuda.current_stream())
        for _ in range(rounds):
            results = []
            for rank, (ep, stream) in enumerate(zip(self.ranks, self.streams, strict=True)):
                with torch.cuda.stream(stream):
                    results.append(call(rank, ep))
        for stream in self.streams:
            torch.cuda.current_stream().wait_stream(stream)
        return results

    def captured(self, call: Callable[[int, ExpertParallel], Any]) -> tuple[Callable[[], object], list[Any]]:
        """What replays `call` on every rank, and its results."""
        from cuda.bindings import driver

        graphs = [torch.cuda.CUDAGraph() for _ in self.ranks]

        def capture(rank: int, ep: ExpertParallel) -> Any:
            with torch.cuda.graph(graphs[rank], stream=self.streams[rank]):
                return call(rank, ep)

        results = self.each(capture)
        # A first replay would do this, and might then wait for a rank that is waiting for it.
        self.each(
            lambda rank, _: driver.cuGraphUpload(
                graphs[rank].raw_cuda_graph_exec(), self.streams[rank].cuda_stream
            )
        )
        torch.cuda.synchronize()
        return lambda: self.each(lambda rank, _: graphs[rank].replay()), results
