import pytest
import torch
import torch.nn.functional as F

from cute_kernels.hf.conv1d import _instead_of

from ..processes import output, start
from .data import assert_close, exact, exact_by_sequence, random_filter, random_rows, random_seq_idx


def test_models_imported_before_or_after_use_ours(device, tmp_path):
    for when in ("after", "before"):
        printed = output(start("-m", "tests.conv1d.models_program", device, when, tmp_path / "expected.pt"))
        assert printed.split()[-3:] == ["mamba", "mamba2", "qwen3_next"]


def test_keywords_and_other_activations(device):
    x, (weight, bias) = (
        random_rows(2, 8, 20, torch.float32, device),
        random_filter(8, 4, torch.float32, device),
    )
    function, seq_idx = _instead_of("causal_conv1d_fn", None), random_seq_idx(2, 20, device)
    assert_close(function(x, weight, bias, activation="gelu", use_cache=True), F.gelu(exact(x, weight, bias)))
    assert_close(
        function(x, weight, seq_idx=seq_idx), exact_by_sequence(x, weight, None, seq_idx, None, None)
    )


@pytest.mark.parametrize(
    ("dtype", "keywords"),
    [(torch.float32, {"dilation": 2}), (torch.float32, {"cu_seqlens": [0]}), (torch.float64, {})],
)
def test_what_ours_does_not_do_stays_with_transformers(dtype, keywords):
    function = _instead_of("causal_conv1d_fn", lambda *_, **given: given)
    assert function(torch.ones(1, 2, 3, dtype=dtype), torch.ones(2, 4), **keywords) == {
        "activation": None,
        **keywords,
    }


def test_cached_tokens_belong_to_the_first_sequence():
    x, weight = torch.ones(1, 1, 5), torch.ones(1, 4)
    y = _instead_of("causal_conv1d_fn", None)(x, weight, seq_idx=torch.tensor([[4, 4, 5]]))
    assert y.tolist() == [[[1, 2, 3, 4, 1]]]


def test_torch_func_stays_with_transformers():
    function = _instead_of("causal_conv1d_fn", lambda x, *_, **__: 3 * x)
    assert (torch.func.grad(lambda x: function(x, torch.ones(2, 4)).sum())(torch.ones(1, 2, 3)) == 3).all()
