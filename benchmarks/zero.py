"""A training step of each ZeRO stage on two gloo ranks, beside DDP and FSDP2.

python -m benchmarks.zero [--repeats N] [--tokens N] [time] [peak] [held]

The model is distilgpt2's architecture with random weights, so nothing is downloaded.
"""

import gc
import itertools

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.common import interleave, machine, on_ranks, parser_for, table
from shardstate import zero
from tests.peak import peak_growth

RANKS = 2
PEERS = {0: "DDP", 1: "DDP", 2: "DDP", 3: "FSDP2"}
CONTENDERS = ["DDP", 0, 1, 2, "FSDP2", 3]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


def loss_fn(model, tokens):
    return model(tokens, labels=tokens).loss


def distilgpt2():
    torch.manual_seed(0)
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False, **no_dropout))
    model.loss_type = "ForCausalLM"
    return model


def draw(rows, length):
    return torch.randint(
        50257, (rows, length), generator=torch.Generator().manual_seed(dist.get_rank())
    )


def stepper(contender, tokens):
    """A function that takes one step, and returns the mean loss over the ranks."""
    model = distilgpt2()
    if contender in PEERS:
        state = zero.init(model, adamw, stage=contender)
        return lambda: zero.step(state, loss_fn, tokens)[1].loss.item()
    if contender == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        for module in (*model.transformer.h, model):
            fully_shard(module)
    optimizer = adamw(model)

    def step():
        (loss := loss_fn(model, tokens)).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        return loss.item() / RANKS

    return step


def times(length, repeats):
    calls = {name: stepper(name, draw(1, length)) for name in CONTENDERS}
    losses = {name: [] for name in calls}
    timings = interleave(calls, repeats, lambda name, loss: losses[name].append(loss))
    for found in losses.values():
        torch.testing.assert_close(found, losses["DDP"], rtol=1e-3, atol=0)
    return timings


def peak(contender, length):
    """The most that the resident set rises while a model is built and takes three steps."""

    def train():
        step = stepper(contender, draw(1, length))
        return [step() for _ in range(3)]

    return peak_growth(train)[1]


def live_bytes():
    """Of every tensor in this process, whoever holds it."""
    gc.collect()
    tensors = [t for t in gc.get_objects() if issubclass(type(t), torch.Tensor)]
    tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
    storages = [getattr(t, "_local_tensor", t).untyped_storage() for t in tensors]
    return sum({s._cdata: s.nbytes() for s in storages if s.device.type != "meta"}.values())


def held(stage, dtype):
    """Bytes per parameter between two microbatches, when gradients and moments all exist."""
    found = []

    def counting(model, tokens):
        found.append(live_bytes() if state["step"] else None)
        return model(tokens).logits.sum()

    state = zero.init(distilgpt2(), adamw, stage=stage, dtype=dtype)
    zero.step(state, counting, draw(1, 1))
    zero.step(state, counting, draw(2, 1), microbatches=2, update=False)
    return found[-1] / sum(param.numel() for param in state["model"].parameters())


def formula(stage, dtype):
    """Bytes per parameter: of optimizer state, gradients and weights, `stage` are sharded."""
    parts = [12, 2, 2] if dtype else [8, 4, 4]
    return sum(parts[:stage]) / RANKS + sum(parts[stage:])


def label(contender):
    return f"stage {contender}" if contender in PEERS else contender


def main():
    parser = parser_for(__doc__, ["time", "peak", "held"])
    parser.add_argument("--tokens", type=int, default=128, help="for each rank and step")
    args = parser.parse_args()
    print(machine())
    if "time" in args.parts:
        timings = on_ranks(RANKS, times, args.tokens, args.repeats)[0]
        rows = [
            [label(name), timing, f"{timing.median / timings[PEERS.get(name, name)].median:.2f}"]
            for name, timing in timings.items()
        ]
        print(
            table(["", "seconds a step: median (least-most)", "over DDP or FSDP2"], rows),
            flush=True,
        )
    if "peak" in args.parts:
        rows = [
            [label(name), max(on_ranks(RANKS, peak, name, args.tokens)) >> 20]
            for name in CONTENDERS
        ]
        print(table(["", "peak MiB on a rank"], rows), flush=True)
    if "held" in args.parts:
        rows = []
        for dtype, stage in itertools.product([None, torch.bfloat16], PEERS):
            most, expected = max(on_ranks(RANKS, held, stage, dtype)), formula(stage, dtype)
            rows.append([stage, dtype or "fp32", f"{most:.2f}", expected, f"{most / expected:.3f}"])
        print(table(["stage", "dtype", "bytes per parameter", "formula", "ratio"], rows))


if __name__ == "__main__":
    main()
