"""The same values, laid out in memory in other ways."""

import torch
from hypothesis import strategies as st

# A NaN as an e4m3 scale and, repeated, as any wider float.
POISON = 0xFF

# Arguments for `embedded`.
views = st.fixed_dictionaries(
    {
        "offset": st.sampled_from([0, 0, 1, 2, 8, 16]),
        "gap": st.sampled_from([0, 0, 1, 8, 16]),
        "step": st.sampled_from([1, 1, 1, 2]),
    }
)


def poisoned(shape, dtype, device):
    return torch.full((*shape, dtype.itemsize), POISON, dtype=torch.uint8, device=device).view(dtype)[..., 0]


def embedded(tensor, offset=0, gap=0, step=1):
    """A view `offset` elements into poison, with `gap` more after each row, of every `step`th element."""
    strides, size = [], step
    for extent in reversed(tensor.shape):
        strides.insert(0, size)
        size = size * extent + gap
    storage = poisoned([offset + size], tensor.dtype, tensor.device)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


def assert_only_wrote(view):
    """The poison around an `embedded` view is intact."""
    bits = {2: torch.int16, 4: torch.int32}[view.itemsize]
    everything = torch.empty(0, dtype=bits, device=view.device).set_(view.untyped_storage())
    assert (everything != -1).sum() == view.numel()


def swizzled(scales):
    """(L, rows, K/16) bytes in cuBLAS's layout, with poison as padding."""
    batch, rows, blocks = scales.shape
    stored = poisoned((batch, -(-rows // 128), -(-blocks // 4), 32, 4, 4), torch.uint8, scales.device)
    view = stored.permute(3, 4, 1, 5, 2, 0)
    i, j = torch.arange(rows)[:, None], torch.arange(blocks)
    view[i % 32, i % 128 // 32, i // 128, j % 4, j // 4] = scales.permute(1, 2, 0)
    return view


def padded_vector(vector):
    """(L, n) as (128, n, L), with poison in rows 1 to 127."""
    rows = poisoned((vector.shape[0], 128, vector.shape[1]), torch.uint8, vector.device)
    rows[:, 0] = vector
    return rows.permute(1, 2, 0)
