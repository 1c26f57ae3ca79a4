import itertools

import pytest

import cute_kernels as ck
from cute_kernels.kernels.gemv_nvfp4.experts import selector
from cute_kernels.kernels.gemv_nvfp4.experts.config import Problem
from cute_kernels.kernels.gemv_nvfp4.experts.grid import grid
from cute_kernels.runtime.device import TYPICAL_DEVICES, blocks_by_shared_memory

from .data import random_layer

LAYERS = [(128, 768, 2048, 8), (32, 2048, 7168, 8), (512, 512, 2048, 10), (4, 3776, 384, 1)]


@pytest.mark.parametrize("device", TYPICAL_DEVICES.values(), ids=TYPICAL_DEVICES)
def test_an_sm_can_take_its_share_of_the_blocks_and_no_more(device):
    for (*sizes, topk), tokens in itertools.product(LAYERS, (1, 3, 16, 64, 700)):
        problem = Problem(tokens, *sizes, "bf16", True, topk)
        for product in selector.products(problem, selector.heuristic(problem, device)):
            blocks, load, shared_bytes = grid(product, problem, device)
            fitting = blocks_by_shared_memory(product.shared_bytes(problem), device.shared_bytes)
            assert blocks <= load * device.sm_count
            assert blocks_by_shared_memory(shared_bytes, device.shared_bytes) == min(load, fitting) > 0


def test_a_ranks_few_experts_are_not_expected_to_get_every_choice():
    def tile_tokens(tokens, experts, topk):
        problem = Problem(tokens, experts, 2048, 7168, "bf16", True, topk)
        return selector.heuristic(problem, TYPICAL_DEVICES["sm_90a"]).tokens

    # Each has 16 choices for an expert.
    assert tile_tokens(64, 32, 8) < tile_tokens(64, 8, 2)


def test_no_tokens_can_be_explained():
    assert ck.explain(ck.moe_mlp, *random_layer(0, 64, 32, 2, 3, "cpu"), arch="sm_90a").source == "heuristic"


@pytest.mark.parametrize("device", TYPICAL_DEVICES.values(), ids=TYPICAL_DEVICES)
def test_every_card_holds_the_largest_schedules(device):
    for tokens, experts, topk in itertools.product((1, 4, 16, 64, 700), (2400, 3000, 4096), (0, 8, 32)):
        problem = Problem(tokens, experts, 768, 2048, "bf16", True, topk)
        for config in selector.candidates(problem, device):
            needed = max(product.shared_bytes(problem) for product in selector.products(problem, config))
            assert needed <= device.shared_bytes


def test_a_config_that_leaves_no_room_for_the_schedule_is_refused():
    config = ck.LinearConfig(8, 32, 1, 4, 2, 512, 3)
    with pytest.raises(ValueError, match="shared memory"):
        selector.check(config, Problem(64, 4096, 64, 64, "bf16", True, 32), TYPICAL_DEVICES["sm_89"])
