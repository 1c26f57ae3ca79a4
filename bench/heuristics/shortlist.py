"""Picks the few configs among which linear's estimate chooses best."""

import collections

import numpy as np

from cute_kernels.kernels.gemv_nvfp4.linear.estimate import microseconds


def shortlist(layers, device, most, banned):
    """Each picked config's correction, and each layer's time over its best. `layers` are (problem, times)."""
    seen = collections.Counter(config for _, times in layers for config in times)
    configs = [
        config for config, count in seen.items() if count > 1 and not config.dense and config not in banned
    ]
    estimated = np.log(
        [[microseconds(config, problem, device) for config in configs] for problem, _ in layers]
    )
    measured = np.log([[times.get(config, np.nan) for config in configs] for _, times in layers])
    best = np.nanmin(measured, 1, keepdims=True)

    weights, errors = np.nan_to_num(np.exp(5 * (best - measured))), np.nan_to_num(measured - estimated)
    common = np.average(errors, 1, weights, keepdims=True)
    # The 2 pulls the correction of a rarely timed config towards none.
    factors = np.exp(((errors - common) * weights).sum(0) / (weights.sum(0) + 2)).round(2)
    estimated += np.log(factors)
    # A config that wasn't timed on a layer looked poor there.
    losses = np.where(np.isnan(measured), np.maximum(estimated + common, best + 0.15), measured) - best

    def regrets(picked):
        return losses[np.arange(len(layers)), np.array(picked)[estimated[:, picked].argmin(1)]]

    def score(picked):
        return np.mean(regrets(picked) + 3 * regrets(picked) ** 2)

    def with_best_other(kept):
        return min(([*kept, i] for i in range(len(configs)) if i not in kept), key=score)

    picked = with_best_other([])
    while len(picked) < most and score(longer := with_best_other(picked)) < score(picked) - 0.0007:
        picked = longer
        for _ in longer:  # Each in turn may give way to a better one.
            picked = with_best_other(picked[1:])
    return {configs[i]: float(factors[i]) for i in picked}, np.exp(regrets(picked))
