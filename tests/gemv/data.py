"""gemv's inputs, batch first, and their float64 product."""

import torch

from .. import layouts, oracle

FORMS = ["batch first", "cutlass", "padded vector", "swizzled", "swizzled sfa", "swizzled sfb"]


def operands(m, k, batch, device):
    a, sfa = oracle.random_nvfp4(batch, m, k, device=device)
    b, sfb = oracle.random_nvfp4(batch, k, device=device)
    return a, b, sfa, sfb


def in_form(form, a, b, sfa, sfb):
    if form == "batch first":
        return a, b, sfa, sfb
    vector = layouts.padded_vector if form in ("padded vector", "swizzled") else lambda v: v.T[None]
    return (
        a.permute(1, 2, 0),
        vector(b),
        layouts.swizzled(sfa) if form in ("swizzled", "swizzled sfa") else sfa.permute(1, 2, 0),
        layouts.swizzled(sfb[:, None]) if form in ("swizzled", "swizzled sfb") else vector(sfb),
    )


def assert_product(result, a, b, sfa, sfb, alpha=1.0):
    terms = oracle.values(a, sfa) * oracle.values(b, sfb)[..., None, :]
    alpha = torch.as_tensor(alpha, dtype=torch.float64, device=a.device)
    alpha = alpha[:, None] if alpha.dim() else alpha
    if result.dim() == 3:
        assert result.shape[1] == 1
        result = result[:, 0].T
    oracle.assert_rounded(result, terms.sum(-1) * alpha, terms.abs().sum(-1) * alpha.abs())
