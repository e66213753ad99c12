"""Runs everyday workflows once each at a realistic size on a GPU, and compares them with eager.

    python benchmarks/workflows.py [--jobs 4] [name ...]

Each runs in a process of its own. A row gives the worst relative error, and what fell back to ATen.
"""

import argparse
import copy
import functools
import multiprocessing
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from millihenry.compiler.driver.explain import Recorder
from millihenry.compiler.driver.options import Options

DEVICE = "cuda"
WORKFLOWS = {}


def workflow(tolerance=None, exact=None):
    """Registers `function(compile)`, which returns tensors. Eager's run gets a `compile` that does nothing.

    With `exact`, the same work in more precision, errors are measured against that and may be twice eager's own.
    """
    return lambda function: WORKFLOWS.setdefault(function.__name__, (function, tolerance, exact))[0]


def rand(*shape, **settings):
    return torch.randn(shape, device=DEVICE, **settings)


def tokens(*shape):
    return torch.randint(32000, shape, device=DEVICE)


def gpt2(layers=4):
    config = transformers.GPT2Config(n_layer=layers, use_cache=False, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    with torch.device(DEVICE):
        model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model


def llama():
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4, "num_key_value_heads": 4}
    with torch.device(DEVICE):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def gradients(model):
    found = (each.grad.full_tensor() if isinstance(each, DTensor) else each.grad for each in model.parameters())
    return torch.cat([each.flatten() for each in found])


@workflow(1e-4)
def generate(compile):
    model = llama().eval()
    model.forward = compile(model.forward)
    settings = {"max_new_tokens": 32, "cache_implementation": "static", "disable_compile": True, "do_sample": False}
    return model.generate(tokens(2, 100), **settings, return_dict_in_generate=True, output_logits=True).logits


def mixed_precision(compile, dtype):
    model, scaler = gpt2(), torch.amp.GradScaler(DEVICE, 1024, enabled=dtype == torch.float16)
    forward, losses = compile(lambda batch: model(batch, labels=batch).loss), []
    for batch in tokens(2, 4, 1024):
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            losses.append(forward(batch))
        scaler.scale(losses[-1]).backward()
    return losses, gradients(model)


@workflow(exact=lambda compile: mixed_precision(compile, torch.float32))
def autocast_bf16(compile):
    return mixed_precision(compile, torch.bfloat16)


@workflow(5e-3)
def autocast_fp16(compile):
    return mixed_precision(compile, torch.float16)


@workflow(1e-4)
def adamw(compile):
    model = gpt2(12)
    optimizer, before = torch.optim.AdamW(model.parameters(), foreach=True), copy.deepcopy(model)

    @compile
    def step():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    for _ in range(3):
        for each in model.parameters():
            each.grad = torch.randn_like(each)
        step()
    return torch.cat([(a - b).flatten() for a, b in zip(model.parameters(), before.parameters(), strict=True)])


@workflow(2e-2)
def checkpointed_dropout(compile):
    """The block is linear in `v`, so that a gradient with the forward's masks gives the loss back: the ratio is 1."""

    def block(q, v):
        return F.dropout(F.scaled_dot_product_attention(q, q, v * 2, dropout_p=0.5, is_causal=True), 0.5)

    q, v = rand(8, 12, 1024, 64, dtype=torch.bfloat16), rand(8, 12, 1024, 64, dtype=torch.bfloat16, requires_grad=True)
    loss = compile(lambda q, v: checkpoint(block, q, v, use_reentrant=False))(q, v).float().abs().sum()
    loss.backward()
    return (v.grad.float() * v).sum() / loss


@workflow(2e-2)
def batch_norm(compile):
    model = torchvision.models.resnet18().to(DEVICE, memory_format=torch.channels_last)
    forward, outputs = compile(model), []
    for training in (True, True, False):
        model.train(training)
        with torch.set_grad_enabled(training):
            outputs.append(forward(rand(64, 3, 224, 224).contiguous(memory_format=torch.channels_last)))
        if training:
            outputs[-1].square().mean().backward()
    return outputs, list(model.buffers()), model.fc.weight.grad


@workflow(1e-4)
def changing_lengths(compile):
    model = gpt2(2).requires_grad_(False)
    forward = compile(lambda batch: model(batch).logits[:, -1])
    return [forward(tokens(*shape)) for shape in [(4, 100), (8, 513), (1, 1024), (3, 7)]]


@workflow(1e-4)
def mixture_of_experts(compile):
    def mixture(x, scores, weights):
        gates, choices = scores.softmax(-1).topk(2)
        order = choices.flatten().argsort(stable=True)
        parts = x[order // 2].split(F.one_hot(choices.flatten(), len(weights)).sum(0).tolist())
        results = torch.cat([F.silu(part @ weight) for part, weight in zip(parts, weights, strict=True)])
        return torch.zeros_like(x).index_add(0, order // 2, results * gates.flatten()[order, None])

    learned = [rand(*shape, requires_grad=True) for shape in [(8192, 1024), (8192, 8), (8, 1024, 1024)]]
    with torch.no_grad():
        learned[1][:, 3] = -50  # this expert gets no tokens
    result = compile(mixture, fullgraph=True)(*learned)
    return result, torch.autograd.grad(result.square().sum(), learned)


@workflow(1e-3)
def per_sample_gradients(compile):
    def loss(weights, x, target):
        hidden = F.conv2d(x[None], weights[0]).tanh().mean((2, 3))
        return F.cross_entropy(hidden @ weights[1], target[None])

    each = compile(lambda *args: torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(*args))
    return each((rand(64, 3, 3, 3), rand(64, 100)), rand(256, 3, 64, 64), tokens(256) % 100)


@workflow(1e-5)
def host_scalars(compile):
    scaled, x = compile(lambda x, on_host, factor: (x * on_host.exp() + factor).tanh()), rand(4096, 4096)
    with torch.inference_mode():
        results = [scaled(x, torch.tensor(n / 4), 0.5 + n) for n in range(3)]
        torch.cuda.set_sync_debug_mode("error")
        results.append(scaled(x, torch.tensor(-1.0), 0.1))
        torch.cuda.set_sync_debug_mode("default")
    return results


def in_parallel(compile, wrap):
    """`wrap(model, mesh, compile)` gives the function to call."""
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl", f"file://{folder}/rendezvous", rank=0, world_size=1)
        model = llama()
        forward, batch = wrap(model, init_device_mesh(DEVICE, (1,)), compile), tokens(2, 1024)
        loss = forward(batch, labels=batch, use_cache=False).loss
        loss.backward()
        results = loss, gradients(model)
        torch.cuda.synchronize()
        dist.destroy_process_group()
    return results


@workflow(1e-4)
def data_parallel(compile):
    return in_parallel(compile, lambda model, mesh, compile: compile(torch.nn.parallel.DistributedDataParallel(model)))


@workflow(1e-4)
def fully_sharded(compile):
    def wrap(model, mesh, compile):
        for layer in model.model.layers:
            layer.forward = compile(layer.forward)
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    return in_parallel(compile, wrap)


@workflow(1e-4)
def tensor_parallel(compile):
    def wrap(model, mesh, compile):
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        for layer in model.model.layers:
            parallelize_module(layer.mlp, mesh, plan)
        return compile(model)

    return in_parallel(compile, wrap)


@workflow(1e-2)
def fallbacks(compile):
    layer = torch.compiler.nested_compile_region(lambda x: F.gelu(x) * 2)

    def mixed(q, bias):
        attended = flex_attention(q, q, layer(layer(q)), score_mod=lambda score, b, h, i, j: score + bias[j])
        return attended, torch.fft.rfft(q).abs(), q.to(torch.float8_e4m3fn).float()

    return compile(mixed, fullgraph=True)(rand(4, 8, 1024, 64), rand(1024))


def outcome(function, compile=lambda fn, **_: fn):
    torch.manual_seed(0)
    return [each.detach().float() for each in tree_leaves(function(compile))]


def distance(results, wanted):
    errors = [(got - want).norm() / want.norm().clamp(min=1e-20) for got, want in zip(results, wanted, strict=True)]
    return torch.stack(errors).max().item()


def run(name):
    """Whether the workflow matches eager. It prints its row."""
    function, tolerance, exact = WORKFLOWS[name]
    torch.backends.cudnn.allow_tf32 = False  # or the layout of a convolution would decide its precision
    recorder, start = Recorder(Options()), time.perf_counter()
    try:
        ours, wanted = outcome(function, functools.partial(torch.compile, backend=recorder)), outcome(exact or function)
        error, tolerance = distance(ours, wanted), tolerance or 2 * distance(outcome(function), wanted)
    except Exception:
        print(f"{name:<22}FAILED\n{traceback.format_exc()[-2500:]}", flush=True)
        return False
    report = recorder.report()
    right = error <= tolerance and bool(report.kernels)
    print(
        f"{name:<22}{'right' if right else 'WRONG'}  error {error:.1e} of {tolerance:.1e} allowed"
        f"  {time.perf_counter() - start:3.0f} s  {len(recorder.graphs)} graphs"
        f"  {len(report.kernels)} kernels  fallbacks: {sorted(set(report.fallbacks))}",
        flush=True,
    )
    return right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="name", help=f"by default all of: {', '.join(WORKFLOWS)}")
    parser.add_argument("--jobs", type=int, default=4, help="how many run at once; allow each 12 GB")
    args = parser.parse_args()
    if unknown := set(args.names) - set(WORKFLOWS):
        parser.error(f"no workflow is called {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU; tests/test_workflows.py has tiny versions that do not")
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        sys.exit(not all(list(pool.map(run, args.names or WORKFLOWS))))
