"""A layer of NVFP4 experts across ranks: `torchrun --nproc-per-node 2 examples/expert_parallel.py`."""

import os

import torch
import torch.distributed as dist

import cute_kernels as ck

HIDDEN, INTERMEDIATE, LOCAL_EXPERTS, TOPK, TOKENS = 512, 256, 4, 2, 24


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    # Within a node the group only carries the set-up, so gloo will do.
    dist.init_process_group("gloo")
    rank, experts = dist.get_rank(), LOCAL_EXPERTS * dist.get_world_size()

    # Every rank makes all experts, only so that it can check its result.
    torch.manual_seed(0)
    shapes = (experts, 2 * INTERMEDIATE, HIDDEN), (experts, HIDDEN, INTERMEDIATE)
    everyone = [ck.quantize(0.05 * torch.randn(shape).to(device)) for shape in shapes]
    own = slice(rank * LOCAL_EXPERTS, (rank + 1) * LOCAL_EXPERTS)
    gate_up, down = (ck.NVFP4Tensor(*(field[own] for field in weight.fields)) for weight in everyone)
    torch.manual_seed(1 + rank)
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device=device)
    weights, ids = torch.rand(TOKENS, experts, device=device).topk(TOPK)

    ep = ck.ExpertParallel(
        dist.group.WORLD, num_experts=experts, topk=TOPK, hidden=HIDDEN, max_tokens=TOKENS, dtype=x.dtype
    )
    d = ep.dispatch(x, ids)
    gate, up = ck.grouped_linear(d.rows, gate_up, d.expert_offsets).chunk(2, 1)
    rows = ck.grouped_linear(
        torch.nn.functional.silu(gate) * up, down, d.expert_offsets, out=ep.combine_buffer(d)
    )
    y = ep.combine(rows, d, weights).float()
    ep.check()

    alone = ck.moe_mlp(x, everyone[0], everyone[1], ids, weights)
    print(
        f"rank {rank}, over {ep.transport}: {(y - alone).norm() / y.norm():.2%} from the layer on one device"
    )
    ep.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
