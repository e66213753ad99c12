"""Data and tensor parallelism: two gloo processes on this machine, and NCCL with one rank where there is a GPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import GELU, Linear
from torch.nn.parallel import DistributedDataParallel

from millihenry.ir.program import Call
from tests.support import compiled

collectives = torch.ops._c10d_functional


class Layers(torch.nn.Sequential):
    def forward(self, x):  # below a wrapper, Dynamo starts only at code that is not PyTorch's own
        return super().forward(x)


def network(device, width=6):
    torch.manual_seed(0)
    return Layers(Linear(6, width), GELU(), Linear(width, width), Linear(width, width), GELU(), Linear(width, 6)).to(
        device
    )


def trained(model, forward, device):
    """The outputs of two steps on this rank's own data, and the parameters after them."""
    torch.manual_seed(1 + dist.get_rank())
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.1, foreach=False), []
    for x in torch.randn(2, 4, 6, device=device):
        outputs.append(forward(x) + 0)
        outputs[-1].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return outputs, [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]


def data_parallel(mesh, device):
    """The layers are wide enough for two buckets, each of which is compiled as a graph of its own."""
    model, eager = (DistributedDataParallel(network(device, 520), bucket_cap_mb=1) for _ in range(2))
    forward = compiled(model, fullgraph=False)
    torch.testing.assert_close(trained(model, forward, device), trained(eager, eager, device))
    assert len(forward.graphs) > 2


def fully_sharded(mesh, device):
    model, eager = (torch.nn.Sequential(network(device), network(device)) for _ in range(2))
    for block in model:
        block.forward = compiled(block.forward)
    for module in (*model, model, *eager, eager):
        fully_shard(module, mesh=mesh)
    torch.testing.assert_close(trained(model, model, device), trained(eager, eager, device))
    assert model[0].forward.report().kernels


def tensor_parallel(mesh, device):
    plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
    model, eager = (parallelize_module(network(device), mesh, copy.deepcopy(plan)) for _ in range(2))
    forward = compiled(model)
    torch.testing.assert_close(trained(model, forward, device), trained(eager, eager, device))
    assert mesh.size() == 1 or any("reduce_scatter" in name for name in forward.report().externs)


def collectives_in_flight(mesh, device):
    group, ranks = dist.group.WORLD.group_name, mesh.size()

    def overlapped(x):
        sent = x * 2
        summed = collectives.all_reduce((x + 1).t(), "sum", group)
        gathered = collectives.all_gather_into_tensor(sent, ranks, group)
        meanwhile = (sent.sin() @ x).cos() @ x  # free to take the storage of `sent`, were it not in flight
        return collectives.wait_tensor(gathered) * 3, collectives.wait_tensor(summed) + meanwhile

    torch.manual_seed(dist.get_rank())
    x, function = torch.randn(4, 4, device=device), compiled(overlapped)
    torch.testing.assert_close(function(x), overlapped(x))
    (program,) = (graph.optimised for graph in function.graphs.values())
    calls = [s for s in program.body if isinstance(s, Call) and s.target.startswith("_c10d")]
    order = ["all_reduce", "all_gather_into_tensor", "wait_tensor", "wait_tensor"]
    assert [call.target.split(".")[1] for call in calls] == order
    assert [call.reads for call in calls[2:]] == [calls[1].writes, calls[0].writes]
    assert {buffer for call in calls for buffer in (*call.reads, *call.writes)}.isdisjoint(program.homes.values())


def on_each_rank(rank, ranks, backend, rendezvous):
    device = "cuda" if backend == "nccl" else "cpu"
    dist.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=ranks)
    mesh = init_device_mesh(device, (ranks,))
    for scenario in (data_parallel, fully_sharded, tensor_parallel, collectives_in_flight):
        scenario(mesh, device)
    dist.barrier()
    dist.destroy_process_group()


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), pytest.param("nccl", 1, marks=needs_gpu)])
def test_parallel_training_matches_eager(backend, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    if backend == "gloo":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(on_each_rank, (ranks, backend, tmp_path / "rendezvous"), ranks)
