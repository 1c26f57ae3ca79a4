"""conv2d's swept layers, its algorithms' costs, and its shipped table."""

import dataclasses
import statistics

from cute_kernels.kernels.conv2d import selector
from cute_kernels.kernels.conv2d.config import KernelConfig
from cute_kernels.kernels.conv2d.launch import FAMILY
from cute_kernels.runtime.tables import table_path, write_entry
from cute_kernels.workloads.conv2d import (
    CONTEST_CASES,
    WEAK_LAYERS,
    WIDE_LAYERS,
    Conv2dCase,
    depthwise_case,
    in_both_layouts,
)

from ..timm_layers import timm_layers
from . import costs

CASE_TYPE = Conv2dCase
# fmt: off
# (batch, inputs, outputs, size, kernel, stride, padding, groups), in bf16 and then in fp32.
_DENSE = [
    (1, 3, 64, 224, 7, 2, 3), (128, 3, 32, 224, 3, 2, 1), (8, 3, 64, 224, 3, 1, 1), (4, 3, 128, 512, 3, 1, 1),
    (64, 1, 32, 28, 5), (16, 8, 32, 96, 3, 1, 1), (16, 16, 16, 112, 3, 1, 1), (16, 32, 64, 112, 3, 1, 1),
    (32, 16, 96, 112, 1), (32, 144, 24, 56, 1), (32, 24, 144, 56, 1), (1, 64, 64, 56, 3, 1, 1),
    (1, 512, 512, 7, 3, 1, 1), (1, 1024, 256, 14, 1), (2, 320, 320, 64, 3, 1, 1), (1, 128, 3, 512, 3, 1, 1),
    (32, 128, 128, 56, 3, 1, 1, 32), (32, 256, 256, 14, 3, 1, 1, 4), (4, 3, 768, 224, 32, 32),
    (8, 32, 32, 64, 7, 1, 3), (4, 64, 64, 128, 9, 1, 4), (2, 64, 64, 128, 15, 1, 7),
    (16, 3, 64, 227, 11, 4, 2), (8, 20, 36, 50, 3, 1, 1), (4, 96, 96, 32, 5, 1, 2),
], [
    (8, 3, 64, 224, 7, 2, 3), (8, 64, 64, 56, 3, 1, 1), (8, 256, 256, 14, 3, 1, 1), (8, 512, 128, 28, 1),
    (1, 512, 512, 7, 3, 1, 1), (4, 32, 32, 64, 5, 1, 2), (1, 16, 16, 64, 7), (2, 16, 32, 160, 13),
]
# (batch, channels, size, kernel, stride), likewise.
_DEPTHWISE = [
    (32, 32, 112, 3), (32, 96, 112, 3, 2), (32, 384, 14, 3), (1, 192, 28, 7), (1, 96, 56, 3),
    (32, 240, 28, 5), (32, 672, 14, 5, 2), (64, 1152, 7, 3), (8, 64, 128, 13), (16, 512, 14, 27),
    (4, 256, 96, 3),
], [(16, 96, 56, 7), (16, 144, 56, 3), (1, 64, 32, 3)]
# fmt: on
# How many times the least estimate an algorithm's config may have, to be timed.
_REACH = {"cudnn": 12, "stem": 12, "gemm": 3.5, "fft": 3.5, "depthwise": 2.2, "toeplitz": 2.2}


def _others():
    layers = []
    for dtype, dense, depthwise in zip(("bf16", "fp32"), _DENSE, _DEPTHWISE, strict=True):
        made = [Conv2dCase(*sizes[:4], *sizes[3:]) for sizes in dense] + [
            depthwise_case(*s) for s in depthwise
        ]
        layers += [dataclasses.replace(layer, dtype=dtype) for layer in made]
    return in_both_layouts(layers)


def cases():
    tuned = CONTEST_CASES + in_both_layouts(WEAK_LAYERS + WIDE_LAYERS + timm_layers())
    return list(dict.fromkeys(tuned + _others()))


def configs(problem, device, _):
    ranked, depthwise = selector._ranked(problem, device), problem.groups == problem.in_channels > 1
    for time, config in ranked:
        hopeless = depthwise and (config.algorithm == "gemm" or config.tile >= 2 * max(*problem.out_size, 9))
        if not hopeless and time <= min(_REACH[config.algorithm] * ranked[0][0] + 5, 1500):
            yield config


def fit(swept, device):
    for algorithm in dict.fromkeys(selector.ALGORITHMS.values()):
        points = []
        for _, problem, times in swept:
            own = {c: time for c, time in times.items() if selector.ALGORITHMS[c.algorithm] is algorithm}
            # What matters is the algorithm's best config, where it is near the best of all.
            points += [
                costs.Point(
                    config, problem, time, min(own.values()) / time * (min(times.values()) / time) ** 0.7
                )
                for config, time in own.items()
            ]
        costs.fit(algorithm, points, device)
    others, regrets = _others(), []
    for case, problem, times in swept:
        chosen = next(config for _, config in selector._ranked(problem, device) if config in times)
        regrets.append(times[chosen] / min(times.values()))
        if case not in others:
            # Plain cuDNN has the fewest launches, so a near tie goes to it.
            best = min(
                times, key=lambda config: times[config] * (0.95 if config == KernelConfig("cudnn") else 1)
            )
            write_entry(
                table_path(FAMILY.shipped_tables, FAMILY, device), FAMILY, device, problem, best, times[best]
            )
    print(
        f"The heuristic over the best: {statistics.mean(regrets):.3f} on average, {max(regrets):.2f} at worst"
    )
