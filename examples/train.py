"""Trains GPT-2 on the bytes of a text, under autocast and with accumulated gradients, compiled and then eagerly.

python examples/train.py                             a tiny model, for a few steps
python examples/train.py --full --plot losses.png    124M parameters for 200 steps, on a GPU
torchrun --nproc-per-node 2 examples/train.py        data parallel
"""

import argparse
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

ACCUMULATED = 2  # batches a step
TINY = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 8, "vocab_size": 256}
PLAIN = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true", help="GPT-2 at its real size")
    parser.add_argument("--steps", type=int, help="by default 3, or 200 with --full")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--text", type=Path, help="by default Python's language reference")
    parser.add_argument("--plot", type=Path, help="where to draw both loss curves")
    return parser.parse_args()


def train(args, text, device, backend):
    """The loss at each step."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**PLAIN, **({} if args.full else TINY))).to(device)
    model.loss_type = "ForCausalLM"
    forward = DistributedDataParallel(model) if dist.is_initialized() else model
    if backend != "eager":
        forward = torch.compile(forward, backend=backend)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4 if args.full else 1e-2, betas=(0.9, 0.95))
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=30 if args.full else 1)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=args.dtype == "float16")
    windows = text.to(device).unfold(0, model.config.n_positions, 1)
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    starts = torch.randint(len(windows), (args.steps or (200 if args.full else 3), ACCUMULATED, 4)).to(device)
    losses = torch.zeros(len(starts), device=device)
    for step, batches in enumerate(starts):
        for batch in batches:
            with torch.autocast(device.type, getattr(torch, args.dtype)):
                loss = forward(windows[batch], labels=windows[batch]).loss / ACCUMULATED
            scaler.scale(loss).backward()
            losses[step] += loss.detach()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        warm_up.step()
        optimizer.zero_grad()
    return losses.tolist()


def plot(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss, in nats a byte", title="GPT-2 under autocast")
    for (name, losses), style in zip(curves.items(), ("-", "--"), strict=True):
        axes.plot(losses, style, label=name)
    axes.legend()
    figure.savefig(path)


def main():
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    text = torch.tensor(list(args.text.read_bytes() if args.text else "".join(topics.values()).encode()))
    curves, seconds = {}, {}
    for backend in ("millihenry", "eager"):
        start = time.perf_counter()
        curves[backend] = train(args, text, device, backend)
        seconds[backend] = time.perf_counter() - start
    if os.environ.get("RANK", "0") == "0":
        print(f"{'step':<8}{'millihenry':>12}{'eager':>12}")
        for step, (ours, eagers) in enumerate(zip(*curves.values(), strict=True)):
            print(f"{step:<8}{ours:12.4f}{eagers:12.4f}")
        print(f"{'seconds':<8}{seconds['millihenry']:12.1f}{seconds['eager']:12.1f}  (with compiling)")
        if args.plot:
            plot(curves, args.plot)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
