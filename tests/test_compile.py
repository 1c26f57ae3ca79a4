"""Every config that a selector or a shipped table can choose compiles, and spills no register."""

import dataclasses
import itertools
import json

import pytest

from cute_kernels.cli.ahead import OPS, kernels_of
from cute_kernels.kernels.causal_conv1d import families as conv1d
from cute_kernels.kernels.conv2d import launch as conv2d
from cute_kernels.kernels.floor import launch as floor
from cute_kernels.kernels.gemv_nvfp4 import launch as gemv
from cute_kernels.kernels.gemv_nvfp4.convert import launch as convert
from cute_kernels.kernels.gemv_nvfp4.experts import launch as experts
from cute_kernels.kernels.gemv_nvfp4.linear import launch as linear
from cute_kernels.kernels.moe_combine import launch_combine, launch_dispatch
from cute_kernels.runtime.compiler import KernelSpec, compile_kernel, compile_object
from cute_kernels.runtime.device import TYPICAL_DEVICES
from cute_kernels.runtime.tables import read_table, table_path

SIZES = sorted({size for shift in range(19) for size in (1 << shift, 3 << shift)})
BOOLS = (False, True)
# (kernel, stride, padding of both sides)
STEMS = [(3, 1, 2), (3, 2, 2), (7, 2, 6), (4, 4, 0), (14, 14, 0), (16, 16, 0)]
# Dense enough to reach every branch of the selectors.
PROBLEMS = {
    gemv.FAMILY: [
        gemv.Problem(m, size * (32 if aligned else 16), batch, swizzled, aligned)
        for m, size, batch in itertools.product(SIZES, SIZES[:26], (1, 600))
        for swizzled, aligned in ((False, True), (True, True), (False, False))
    ],
    linear.FAMILY: [
        linear.Problem(tokens, 16 * n, 64 * k, dtype, aligned)
        for tokens, n, k in itertools.product([1 << shift for shift in range(12)], SIZES[:28:2], SIZES[:20:3])
        for dtype, aligned in (("bf16", True), ("f16", False))
    ],
    experts.FAMILY: [
        experts.Problem(tokens, 128, n, 2048, dtype, aligned, topk)
        for tokens, topk in ((1, 8), (4, 8), (64, 8), (64, 32), (300, 8), (4096, 8), (100, 0), (1500, 0))
        for n, dtype, aligned in ((768, "bf16", True), (96, "f16", False))
    ],
    # Depthwise kernels are compiled for each filter size, so this has the usual ones.
    conv2d.FAMILY: [
        conv2d.Problem(
            batch, inputs, outputs, size, size, k, k, dtype, last, stride, stride, pad, pad, 1, 1, groups
        )
        for (inputs, outputs, k, stride, pad, groups) in [
            *[(3, outputs, k, stride, pad, 1) for outputs in (20, 64, 96, 768) for k, stride, pad in STEMS],
            *[(channels, channels, k, 1, 2, 1) for channels in (16, 128) for k in (1, 3, 8, 16, 32)],
            *[(96, 96, k, stride, k - 1, 96) for k, stride in ((3, 1), (3, 2), (5, 1), (7, 1), (31, 1))],
        ]
        for batch, size in ((1, 31), (32, 112))
        for dtype, last in itertools.product(("f32", "bf16"), BOOLS)
    ]
    + [
        conv2d.Problem(8, inputs, 64, 112, 112, k, k, "f16", groups=groups, activation=activation)
        for inputs, k, groups in ((3, 3, 1), (64, 7, 64), (64, 32, 1))
        for activation in ("relu", "silu", "gelu")
    ],
    launch_dispatch.FAMILY: [
        launch_dispatch.Problem(tokens, hidden, 8, "u8", 32, 1, world)
        for tokens, hidden, world in itertools.product((1, 8192), (7168, 2884, 77), (1, 8))
    ],
    launch_combine.FAMILY: [
        launch_combine.Problem(64, hidden, topk, dtype, world=world)
        for hidden, topk, world in (
            (7168, 8, 8),
            (2880, 4, 1),
            (2048, 1, 1),
            (4096, 6, 1),
            (3584, 16, 1),
            (77, 2, 1),
        )
        for dtype in ("bf16", "f32", "e4m3")
    ],
    **{
        family: [
            conv1d.Problem(tokens, 4096, width, dtype, layout, vector, True, varlen)
            for width, dtype, most in ((4, "bf16", 8), (3, "f32", 4), (8, "f16", 8))
            for layout, vector in (("last", most), ("last", 1), ("first", 4), ("ragged", 4))
            for tokens in (1, 16384)
            for varlen in BOOLS[: 1 + (family is conv1d.FORWARD)]
        ]
        for family in (conv1d.FORWARD, conv1d.UPDATE, conv1d.BACKWARD)
    },
}
# The first kernels of calls between ranks.
OFFERS = [
    KernelSpec("moe_combine.ranks.offer_tokens", ((16, 4),)),
    KernelSpec("moe_combine.ranks.offer_rows", (16, "", 0)),
]
FP8_OFFER = KernelSpec("moe_combine.ranks.offer_rows", (16, "bf16", 128))


def selectable(arch):
    device, specs = TYPICAL_DEVICES[arch], {}
    for family, problems in PROBLEMS.items():
        chosen = [(problem, family.heuristic(problem, device)) for problem in problems]
        # Every shipped table is for a card of this architecture.
        for path in family.shipped_tables.glob(f"{family.name}.*.json") if arch == "sm_90a" else ():
            card = dataclasses.replace(device, model=json.loads(path.read_bytes())["gpu"])
            assert table_path(family.shipped_tables, family, card) == path
            chosen += read_table(path, family, card).items()
        for problem, config in chosen:
            family.check(config, problem, device)
            specs |= dict.fromkeys(family.kernels(problem, config))
    # The experts' shortlists, in one variant each.
    for spec in kernels_of(["moe_mlp"], arch, ["bf16"]) if arch == "sm_90a" else ():
        if (
            isinstance(p := spec.args[0], experts.Product)
            and p.aligned
            and p == p.with_options("silu", "f32")
        ):
            specs[spec] = None
    return list(specs)


def representatives(specs):
    """Some of each builder's. The stride is odd, so that it meets every dtype and layout."""
    by_builder = itertools.groupby(sorted(specs, key=lambda spec: spec.builder), lambda spec: spec.builder)
    return [spec for _, own in by_builder for spec in list(own)[::-47]]


# For each architecture, the kernels are dealt out among this many tests.
SHARES = {"sm_90a": 16, "sm_80": 1, "sm_89": 1, "sm_100a": 1, "sm_120a": 1}


@pytest.fixture(scope="module")
def kernels():
    return {}


@pytest.mark.parametrize(
    ("arch", "share"), [(arch, i) for arch, count in SHARES.items() for i in range(count)]
)
def test_kernels_compile_without_spills(kernels, arch, share):
    if arch not in kernels:
        offers = OFFERS + [FP8_OFFER] * (arch != "sm_80")
        kernels[arch] = [*floor.KERNELS, *convert.KERNELS, *offers, *selectable(arch)]
        if arch != "sm_90a":
            kernels[arch] = representatives(kernels[arch])
    for spec in kernels[arch][share :: SHARES[arch]]:
        assert compile_kernel(spec, arch, forbid_spills=True) is not None, spec


def test_a_sample_of_what_precompile_lists_compiles():
    """CI runs this with the oldest supported DSL too."""
    last_of_each = {spec.builder: spec for spec in kernels_of(OPS, "sm_90a", ["fp16"])}
    for spec in last_of_each.values():
        assert compile_object(spec, "sm_90a").startswith(b"\x7fELF"), spec


def test_a_spill_would_be_noticed():
    (spec,) = gemv.kernels(
        PROBLEMS[gemv.FAMILY][1], gemv.KernelConfig(32, rows=8, unroll=4, block_threads=1024)
    )
    with pytest.raises(Exception, match="spill"):
        compile_kernel(spec, "sm_90a", forbid_spills=True)


@pytest.mark.parametrize("arch", TYPICAL_DEVICES)
@pytest.mark.parametrize("family", PROBLEMS, ids=lambda family: family.name)
def test_candidates_are_legal_and_begin_with_the_heuristic(family, arch):
    device = TYPICAL_DEVICES[arch]
    for problem in PROBLEMS[family][::97]:
        candidates = family.candidates(problem, device)
        assert candidates[0] == family.heuristic(problem, device)
        for config in candidates:
            family.check(config, problem, device)


@pytest.mark.parametrize(
    ("family", "problems", "most"),
    [
        (gemv.FAMILY, [gemv.Problem(4096, 7168, batch, False, True) for batch in range(1, 300)], 4),
        (linear.FAMILY, [linear.Problem(tokens, 4096, 7168, "bf16", True) for tokens in range(1, 2000)], 16),
    ],
    ids=["gemv", "linear"],
)
def test_new_batch_sizes_reuse_kernels(family, problems, most):
    device = TYPICAL_DEVICES["sm_90a"]
    assert len({spec for p in problems for spec in family.kernels(p, family.heuristic(p, device))}) <= most
