"""The kernels that conv2d compiles ahead of time. Most are for one filter, so this has the usual layers."""

import itertools
from collections.abc import Iterator

from ...runtime.choices import BOOLS, Choices
from ...runtime.compiler import KernelSpec
from . import launch
from .config import Problem

# (inputs, outputs, kernel, stride, padding of both sides, groups), with the images' sizes.
_STEMS = [
    ((3, outputs, kernel, stride, padding, 1), (224, 256, 336, 384, 512))
    for kernel, stride, padding in ((3, 1, 2), (3, 2, 2), (7, 2, 6), (4, 4, 0), (14, 14, 0), (16, 16, 0))
    for outputs in (32, 64, 96, 128, 768, 1024)
]
_MAPS = (7, 14, 28, 56, 112)
_DEPTHWISE = [
    ((channels, channels, kernel, stride, kernel - 1, channels), _MAPS)
    for kernel, stride in ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (13, 1), (31, 1))
    for channels in (32, 96, 256, 1024)
]
_DENSE = [
    ((channels, channels * widening, kernel, stride, padding, 1), _MAPS)
    for kernel, stride, padding in ((1, 1, 0), (1, 2, 0), (2, 2, 0), (3, 1, 2), (3, 2, 2))
    for channels, widening in itertools.product((32, 64, 128, 256, 512), (1, 2))
]
_LARGE = [((c, c, kernel, 1, 0, 1), (64, 128, 256)) for kernel in (8, 16, 32) for c in (16, 32, 64, 128)]


def conv2d(choices: Choices) -> Iterator[KernelSpec]:
    problems = (
        Problem(batch, inputs, outputs, size, size, k, k, dtype, last, stride, stride, pad, pad, 1, 1, groups)
        for (inputs, outputs, k, stride, pad, groups), images in (*_STEMS, *_DEPTHWISE, *_DENSE, *_LARGE)
        for size, batch, dtype, last in itertools.product(images, (1, 4, 16, 64), choices.dtypes, BOOLS)
    )
    for problem, config in choices.of(launch.FAMILY, problems):
        yield from launch.kernels(problem, config)
