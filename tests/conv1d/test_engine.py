import functools

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime.ops import NAMESPACE

from .. import engine
from .data import Config, assert_close, exact, random_filter, random_rows, random_seq_idx

OPS = [ck.causal_conv1d_fn, ck.causal_conv1d_update, ck.causal_conv1d_varlen]
each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.__name__)


def arguments_of(op, device, length=10):
    x, states = (random_rows(3, 16, n, torch.float32, device, True) for n in (length, 3))
    common = dict(zip(("weight", "bias"), random_filter(16, 4, x.dtype, device), strict=True))
    slots = torch.randperm(3, device=device)
    if op is ck.causal_conv1d_fn:
        return {"x": x, **common, "initial_states": states}
    if op is ck.causal_conv1d_update:
        return {"x": x, **common, "conv_state": states, "conv_state_indices": slots}
    starts, flags = torch.tensor([0, 1, int(torch.randint(1, length, ())), length], device=device), slots > 0
    rest = {"query_start_loc": starts, "cache_indices": slots, "has_initial_state": flags}
    return {"x": x[0], **common, "conv_states": states, **rest}


def cloned(arguments):
    return {name: tensor.clone() for name, tensor in arguments.items()}


@pytest.mark.parametrize(
    ("op", "name", "spoil", "error", "message"),
    [
        (0, "x", lambda t: t.double(), TypeError, "x's dtype"),
        (0, "x", lambda t: t[0], ValueError, r"x must have shape \(B, D, L\)"),
        (0, "weight", lambda t: t[1:], ValueError, r"weight must have shape \(16, W\)"),
        (0, "bias", lambda t: t[:, None], ValueError, r"bias must have shape \(16,\)"),
        (0, "bias", lambda t: t.to("meta"), ValueError, "bias must be on"),
        (0, "activation", lambda _: "relu", ValueError, "activation must be"),
        (0, "seq_idx", lambda _: torch.zeros(3, 10), TypeError, "seq_idx's dtype"),
        (
            0,
            "initial_states",
            lambda t: t[..., 1:],
            ValueError,
            r"initial_states must have shape \(3, 16, 3\)",
        ),
        (0, "config", lambda _: ck.MoeConfig(), ValueError, "config must be"),
        (1, "conv_state", lambda t: t[..., 1:], ValueError, r"\(slots, 16, at least 3\)"),
        (1, "conv_state", lambda t: t[:1].expand(3, 16, 3), ValueError, "conv_state must give each element"),
        (1, "conv_state_indices", lambda t: t[1:], ValueError, r"conv_state_indices must have shape \(3,\)"),
        (1, "num_accepted_tokens", lambda _: torch.ones(3).int(), ValueError, "at least 12"),
        (1, "pad_slot_id", lambda _: 0.5, ValueError, "pad_slot_id must be an integer"),
        (1, "out", lambda _: torch.empty(3, 16), ValueError, "out must have shape"),
        (1, "x", lambda t: t.requires_grad_(), RuntimeError, "updates states in place"),
        (2, "x", lambda t: t.mT, ValueError, r"weight must have shape \(10, W\)"),
        (2, "query_start_loc", lambda t: t[:0], ValueError, r"\(sequences \+ 1,\)"),
        (2, "has_initial_state", lambda t: t.float(), TypeError, "has_initial_state's dtype"),
        (2, "conv_states", lambda _: None, TypeError, "conv_states must be a tensor"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(device, op, name, spoil, error, message):
    arguments = arguments_of(OPS[op], device)
    before = cloned(arguments)
    with pytest.raises(error, match=message):
        OPS[op](**{**arguments, name: spoil(arguments.get(name))})
    assert all(map(torch.equal, arguments.values(), before.values()))


def test_arguments_that_exclude_each_other(device):
    x, weight, _, states = arguments_of(ck.causal_conv1d_fn, device).values()
    with pytest.raises(ValueError, match="return_final_states must be False with seq_idx"):
        ck.causal_conv1d_fn(x, weight, None, random_seq_idx(3, 10, device), None, True)
    ones = torch.ones(3, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match="cache_seqlens must be None"):
        ck.causal_conv1d_update(x, states, weight, cache_seqlens=ones, num_accepted_tokens=ones)


@pytest.mark.parametrize(
    ("width", "config", "message"), [(33, None, "width of 1 to 32"), (4, Config(8), "at most 4")]
)
def test_what_no_gpu_can_run(width, config, message):
    x, weight = torch.empty(1, 64, 64, device="meta"), torch.empty(64, width, device="meta")
    with pytest.raises(ValueError, match=message):
        ck.explain(ck.causal_conv1d_fn, x, weight, config=config, arch="sm_90a")


@each_op
def test_explain(op):
    explain = functools.partial(ck.explain, op, **arguments_of(op, "cpu"), arch="sm_90a")
    assert (explain().source, explain(config=Config(2)).config) == ("heuristic", Config(2))


@pytest.mark.parametrize("op", OPS[1:], ids=lambda op: op.__name__)
def test_a_weight_may_require_grad_but_backward_raises(device, op):
    arguments = arguments_of(op, device)
    expected = op(**cloned(arguments))
    y = op(**{**arguments, "weight": arguments["weight"].requires_grad_()})
    assert torch.equal(y, expected)
    with pytest.raises(RuntimeError, match="has no backward"):
        y.sum().backward()


def test_autograd_notices_an_updated_state(device):
    arguments = arguments_of(ck.causal_conv1d_update, device)
    loss = (arguments["conv_state"] * torch.ones((), device=device, requires_grad=True)).sum()
    ck.causal_conv1d_update(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_op
def test_torch_compile(device, op):
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda arguments: op(**arguments, activation="silu"), fullgraph=True, dynamic=True
    )
    for length in (10, 41):
        ours = arguments_of(op, device, length)
        theirs = cloned(ours)
        assert torch.equal(compiled(ours), op(**theirs, activation="silu"))
        assert all(map(torch.equal, ours.values(), theirs.values()))


def test_a_compiled_update_in_place(device):
    ours = arguments_of(ck.causal_conv1d_update, device)
    expected = ck.causal_conv1d_update(**cloned(ours))
    torch.compile(lambda a: ck.causal_conv1d_update(**a, out=a["x"]), fullgraph=True)(ours)
    assert torch.equal(ours["x"], expected)


def test_compiled_gradients(device):
    def loss(x, weight, bias, initial):
        y, final = ck.causal_conv1d_fn(x, weight, bias, None, initial, True, None, "silu")
        return y.square().sum() + final.square().sum()

    tensors = [t.requires_grad_() for t in arguments_of(ck.causal_conv1d_fn, device).values()]
    losses = (call(*tensors) for call in (loss, torch.compile(loss, fullgraph=True, backend="aot_eager")))
    torch.testing.assert_close(*(torch.autograd.grad(each, tensors) for each in losses))


def test_registration(device):
    x, weight, bias, states = arguments_of(ck.causal_conv1d_fn, device).values()
    ops, check = getattr(torch.ops, NAMESPACE), torch.library.opcheck
    check(
        ops.causal_conv1d_roll,
        (x, weight, bias, states, None, None, None, x.clone(), "shift", None, -1, None),
    )
    check(ops.causal_conv1d, (x.requires_grad_(), weight, bias, None, states, "silu", x.dtype, None))


@pytest.mark.gpu
@each_op
def test_graphs_and_streams(op):
    sets = [arguments_of(op, "cuda", 300) for _ in range(4)]

    def call(*tensors):
        return op(**cloned(dict(zip(sets[0], tensors, strict=True))))

    inputs = [list(arguments.values()) for arguments in sets]
    expected = [call(*tensors) for tensors in inputs]
    assert all(map(torch.equal, engine.on_own_streams(call, inputs), expected))
    assert torch.equal(engine.replayed(call, inputs[0], inputs[1]), expected[1])


@pytest.mark.gpu
@each_op
def test_a_call_is_one_launch_of_its_config(op, tmp_path):
    arguments = arguments_of(op, "cuda")
    out = {"out": arguments["x"]} if op is ck.causal_conv1d_update else {}
    (launch,) = engine.launched_kernels(lambda: op(**arguments, **out, config=Config(warps=3)), tmp_path)
    assert launch["args"]["block"] == [96, 1, 1]


@pytest.mark.gpu
def test_back_to_back_updates_see_each_other():
    x, (weight, bias) = (
        random_rows(64, 4096, 200, torch.bfloat16, "cuda", True),
        random_filter(4096, 4, torch.bfloat16, "cuda"),
    )
    state, y = x.new_zeros(64, 4096, 3), torch.empty_like(x)
    ck.causal_conv1d_update(x[..., 0], state.clone(), weight, bias, out=y[..., 0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for t in range(200):
            ck.causal_conv1d_update(x[..., t], state, weight, bias, out=y[..., t])
    graph.replay()
    assert torch.equal(y, ck.causal_conv1d_fn(x, weight, bias))


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
def test_gradients_have_the_same_bits_every_time(last):
    x, dy = (random_rows(2, 4128, 2048, torch.bfloat16, "cuda", last) for _ in range(2))
    tensors = [t.requires_grad_() for t in (x, *random_filter(4128, 4, torch.float32, "cuda"))]
    runs = (
        torch.autograd.grad(ck.causal_conv1d_fn(*tensors, activation="silu"), tensors, dy) for _ in range(300)
    )
    first, wide = next(runs), [t.detach().double().requires_grad_() for t in tensors]
    assert all(all(map(torch.equal, first, run)) for run in runs)
    for ours, theirs in zip(
        first, torch.autograd.grad(exact(*wide, None, "silu"), wide, dy.double()), strict=True
    ):
        assert_close(ours, theirs, 16, 1 if ours.dim() == 3 else 4096)


@pytest.mark.gpu
@pytest.mark.parametrize(("last", "length"), [(False, 2**19 + 8), (False, 2**19 + 3), (True, 2**19 + 3)])
def test_more_than_2_to_the_31_elements(last, length):
    engine.require_free_memory(20)
    x = torch.randn((length, 4096) if last else (4096, length), dtype=torch.bfloat16, device="cuda")
    x, (weight, _) = (x.mT if last else x)[None].requires_grad_(), random_filter(4096, 4, x.dtype, "cuda")
    y = ck.causal_conv1d_fn(x, weight)
    end = x.detach()[..., -40:].double().requires_grad_()
    expected = exact(end, weight)
    assert_close(y[..., -30:], expected[..., -30:])
    (ours,), (theirs,) = (
        torch.autograd.grad(y, x, x.detach()),
        torch.autograd.grad(expected, end, end.detach()),
    )
    assert_close(ours[..., -30:], theirs[..., -30:])


@pytest.mark.gpu
def test_tokens_more_than_2_to_the_32_bytes_apart():
    engine.require_free_memory(10)
    x = torch.empty(2**30 * 2 + 64, device="cuda").as_strided((1, 8, 3), (0, 1, 2**30 + 8)).normal_()
    weight, bias = random_filter(8, 4, x.dtype, "cuda")
    assert_close(ck.causal_conv1d_fn(x, weight, bias), exact(x, weight, bias))
