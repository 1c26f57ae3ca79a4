"""linear's swept layers, its costs and shortlists, and its shipped table."""

import dataclasses
import functools
import itertools
import math

from cute_kernels.kernels.gemv_nvfp4.linear import estimate, selector
from cute_kernels.kernels.gemv_nvfp4.linear.config import Problem
from cute_kernels.kernels.gemv_nvfp4.linear.launch import FAMILY
from cute_kernels.runtime.compiler import compile_kernel, process_pool
from cute_kernels.runtime.tables import read_table, table_path, write_entry
from cute_kernels.workloads.linear import TUNED_LAYERS, LinearCase

from . import costs
from .shortlist import shortlist

CASE_TYPE = LinearCase
_LAYERS = [
    (6144, 4096), (14336, 4096), (4096, 11008), (22016, 4096), (5120, 5120), (5120, 13824), (27648, 5120),
    (8192, 8192), (10240, 8192), (8192, 28672), (3072, 8192), (16384, 3072), (1024, 4096), (2560, 9728),
    (1536, 7168), (7168, 2048), (768, 2048), (2304, 9216), (12288, 2048), (4608, 3584), (1152, 6912),
    (5376, 21504), (43008, 5376), (2880, 4096), (2048, 11008), (512, 8192), (18432, 7168), (3840, 15360),
    (55424, 256), (28928, 384), (39168, 896), (42496, 752), (256, 2304), (2176, 7072),
]  # fmt: skip
# For each shortlist: its greatest length, and the counts of tokens that it is compiled for.
_SHORTLISTS = {1: (10, (1, 4, 8)), 16: (10, (16,)), 32: (7, (32,)), 64: (8, (64,))}


def cases():
    return [
        *(LinearCase(tokens, *layer) for layer in TUNED_LAYERS for tokens in (1, 8, 16, 32, 64)),
        *(
            LinearCase(tokens, *layer)
            for tokens, layer in zip(itertools.cycle((128, 256, 512)), _LAYERS[:12])
        ),
        *(LinearCase(tokens, *layer) for layer in _LAYERS for tokens in _SHORTLISTS),
    ]


def _plain(config):
    return dataclasses.replace(config, prefetch_k=0)


@functools.cache
def _shipped(device):
    return read_table(table_path(FAMILY.shipped_tables, FAMILY, device), FAMILY, device)


def _as_the_heuristic_would(config, problem):
    return selector._prefetching(config) if selector._prefetches(problem) else _plain(config)


def configs(problem, device, times):
    ranked = selector._ranked(problem, device, tuning=True)
    for time, config in ranked:
        # Large clusters gain nothing from the fewest or the most stages.
        extreme = config.split_k > 2 and config.stages in ((6,) if config.wgmma else (2, 6))
        if config.dense or (time <= 1.35 * ranked[0][0] + 0.5 and not extreme):
            yield _as_the_heuristic_would(config, problem)
    more = [
        each(config)
        for config in sorted(times, key=times.get)[:4]
        for each in (_plain, selector._prefetching)
    ]
    yield from [config for config in (*more, _shipped(device).get(problem)) if config and config not in times]


def _spills(arch, specs):
    try:
        for spec in specs:
            compile_kernel(spec, arch, forbid_spills=True)
    except Exception as error:
        if "spill" not in str(error) and "local memory" not in str(error).lower():
            raise
        return True
    return False


def _spilling(pool, device, variants):
    """`variants` are pairs of a config and the kernels of one of its uses."""
    spills = pool.map(functools.partial(_spills, device.arch), [specs for _, specs in variants])
    return {config for (config, _), spilled in zip(variants, spills, strict=True) if spilled}


def _uses(config, device):
    for tokens, dtype, aligned in itertools.product(
        _SHORTLISTS[config.tokens][1], ("bf16", "f16"), (True, False)
    ):
        use = selector._fitting(dataclasses.replace(config, tokens=tokens), device)
        yield config, FAMILY.kernels(Problem(tokens, 4096, 4096, dtype, aligned), use)


def _write_shortlists(layers, device, pool):
    checked, banned = set(), set()
    while True:
        lists = {
            tokens: shortlist(
                [(p, t) for p, t in layers if min(p.tokens, 64) == tokens], device, most, banned
            )
            for tokens, (most, _) in _SHORTLISTS.items()
        }
        new = {config for factors, _ in lists.values() for config in factors} - checked
        if not new:
            break
        checked |= new
        banned |= _spilling(pool, device, [use for config in new for use in _uses(config, device)])
    text = ""
    for tokens, (factors, regrets) in lists.items():
        print(
            f"{tokens} tokens, the heuristic over the best: "
            f"{regrets.mean():.3f} on average, {regrets.max():.2f} at worst"
        )
        entries = sorted(
            ((dataclasses.astuple(c)[1:6], c.stages, c.split_k, c.wgmma), f) for c, f in factors.items()
        )
        text += (
            f"    {tokens}: {{\n"
            + "".join(f"        {key}: {factor},\n" for key, factor in entries)
            + "    },\n"
        )
    costs.rewrite(estimate, r"(\nSHORTLISTS[^\n]*\n).*?(?<=\n)}", rf"\g<1>{text}}}")


def _write_table(swept, device, pool):
    """An entry stays unless another config is clearly faster."""
    old, better = _shipped(device), []
    for _, problem, times in swept:
        if (problem.n, problem.k) in TUNED_LAYERS:
            to_beat = 0.985 * times.get(old.get(problem), math.inf)
            better += [(times[c], problem, c) for c in sorted(times, key=times.get)[:2] if times[c] < to_beat]
    banned = _spilling(pool, device, [(c, FAMILY.kernels(problem, c)) for _, problem, c in better])
    for time, problem, config in reversed(better):
        if config not in banned:
            write_entry(
                table_path(FAMILY.shipped_tables, FAMILY, device), FAMILY, device, problem, config, time
            )


def _write_prefetch_limit(swept):
    changes = [
        (problem.n * problem.k * 9 / 16e6, math.log(times[config] / times[_plain(config)]))
        for _, problem, times in swept
        for config in times
        if config == selector._prefetching(config) and _plain(config) in times
    ]
    limit = min((12, 20, 40, 80), key=lambda most: sum(change for size, change in changes if size <= most))
    costs.rewrite(selector, r"(_PREFETCHED_BYTES = )\S+", rf"\g<1>{limit}e6")


def fit(swept, device):
    layers = [
        (problem, {_plain(c): time for c, time in times.items() if c == _as_the_heuristic_would(c, problem)})
        for _, problem, times in swept
    ]
    points = [
        costs.Point(config, problem, time, 1 if config.dense else (best / time) ** 3)
        for problem, times in layers
        for best in [min(times.values())]
        for config, time in times.items()
        if config.dense or time < 1.4 * best
    ]
    costs.fit(estimate, points, device, ranking=0.7)
    _write_prefetch_limit(swept)
    with process_pool() as pool:
        _write_table(swept, device, pool)
        _write_shortlists(layers, device, pool)
