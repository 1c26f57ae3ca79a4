"""The experts' swept layers, and their costs."""

from cute_kernels.kernels.gemv_nvfp4.experts import estimate, selector
from cute_kernels.workloads.experts import MlpCase

from . import costs

CASE_TYPE = MlpCase
# (hidden, intermediate, topk, experts). The estimate takes every id to be for these experts.
_LAYERS = [
    (2048, 768, 8, 128), (7168, 2048, 1, 32), (2048, 1024, 8, 64), (2048, 192, 8, 128), (7168, 256, 8, 256),
    (384, 3776, 2, 24), (2432, 960, 5, 12), (1280, 1664, 1, 4), (640, 1280, 2, 12), (3584, 896, 3, 30),
    (512, 256, 2, 18), (4096, 7168, 2, 8), (2880, 2880, 4, 32), (3072, 1536, 2, 64), (1536, 512, 8, 384),
]  # fmt: skip


def cases():
    return [MlpCase(tokens, *layer, layer[-1]) for layer in _LAYERS for tokens in (1, 4, 16, 64, 256, 2048)]


def configs(problem, device, _):
    return selector.candidates(problem, device)


def fit(swept, device):
    points = [
        costs.Point(selector.products(problem, config), problem, time, (min(times.values()) / time) ** 10)
        for _, problem, times in swept
        for config, time in times.items()
    ]
    costs.fit(estimate, points, device, ranking=0.95)
