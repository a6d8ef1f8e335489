"""A small Llama with AdamW, moved between every way of running it in parallel."""

import functools
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import shardstate as ss
from shardstate.testing import assert_equal

RANKS = {
    "plain": 1,
    "fsdp": 3,
    "fsdp-meta": 3,
    "hsdp": 4,
    "fsdp+tp": 4,
    "fsdp1-full": 2,
    "fsdp1-sharded": 3,
    "fsdp1-hybrid": 4,
    "fsdp1-alone": 1,
    "ddp": 2,
    "zero": 2,
    "zero-3": 3,
}


def llama(seed):
    torch.manual_seed(seed)
    # These sizes give uneven shards on 3 ranks, and some do on 2x2.
    config = LlamaConfig(
        vocab_size=37,
        hidden_size=16,
        intermediate_size=22,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


@functools.cache
def mesh(**axes):
    return init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def wrap_fsdp1(model, kind="full", **options):
    options = {"use_orig_params": True, "device_id": torch.device("cpu")} | options
    if kind == "hybrid":
        options["sharding_strategy"] = fsdp.ShardingStrategy.HYBRID_SHARD
        options["device_mesh"] = mesh(replicate=2, shard=2)
    model = FSDP(model, auto_wrap_policy=ModuleWrapPolicy({type(model.model.layers[0])}), **options)
    if kind in ("sharded", "hybrid"):
        FSDP.set_state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT)
    return model


def build(layout, seed):
    with torch.device("meta" if layout == "fsdp-meta" else "cpu"):
        model = llama(seed)
    if layout == "fsdp-meta":
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    if layout == "fsdp+tp":
        plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
        plan |= {f"mlp.{x}_proj": ColwiseParallel() for x in ("gate", "up")}
        plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
        for layer in model.model.layers:
            parallelize_module(layer, mesh(data=2, model=2)["model"], plan)
    meshes = {
        "fsdp": lambda: mesh(data=3),
        "fsdp-meta": lambda: mesh(data=3),
        "hsdp": lambda: mesh(replicate=2, shard=2),
        "fsdp+tp": lambda: mesh(data=2, model=2)["data"],
    }
    if layout in meshes:
        for module in (*model.model.layers, model):
            fsdp.fully_shard(module, mesh=meshes[layout]())
    if layout.startswith("fsdp1"):
        model = wrap_fsdp1(model, layout.partition("-")[2])
    make = torch.optim.AdamW
    if layout.startswith(("ddp", "zero")):
        model = nn.parallel.DistributedDataParallel(model)
    if layout.startswith("zero"):
        make = functools.partial(ZeroRedundancyOptimizer, optimizer_class=make)
    optimizer = make(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    return {"model": model, "optim": optimizer, "sched": scheduler, "step": 0}


def train(state, layout, steps=2):
    """Return the losses. Every layout sees the same global batches."""
    rank, size = dist.get_rank(), dist.get_world_size()
    tp = 2 if layout == "fsdp+tp" else 1
    losses = []
    for _ in range(steps):
        batch = torch.randint(37, (12, 6), generator=torch.Generator().manual_seed(state["step"]))
        tokens = batch.chunk(size // tp)[rank // tp]
        loss = state["model"](tokens, labels=tokens).loss
        loss.backward()
        state["optim"].step()
        state["optim"].zero_grad()
        state["sched"].step()
        state["step"] += 1
        dist.all_reduce(loss := loss.detach())
        losses.append(loss.item() / size)
    return losses


def gathered(value, group=None):
    dist.all_gather_object(parts := [None] * dist.get_world_size(group), value, group)
    return parts


def whole(state):
    """Whole weights and slots by name, gathered without shardstate."""
    model, optimizer = state["model"], state["optim"]
    if isinstance(model, FSDP):
        with FSDP.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT):
            weights, slots = model.state_dict(), {}
        # On the CPU, FSDP.optim_state_dict gives both of Adam's moments the same memory.
        for name, param in model.named_parameters():
            name = name.replace("_fsdp_wrapped_module.", "")
            parts = list(filter(None, gathered(optimizer.state.get(param), model.process_group)))
            slots[name] = {
                key: torch.cat([part[key] for part in parts]).view(weights[name].shape)
                for key in ("exp_avg", "exp_avg_sq")
            } | {"step": parts[-1]["step"]}
    else:
        model = getattr(model, "module", model)
        weights, kept = model.state_dict(), getattr(optimizer, "optim", optimizer).state
        slots = {name: kept[p] for name, p in model.named_parameters() if p in kept}
        if kept is not optimizer.state:
            slots = {name: own for part in gathered(slots) for name, own in part.items()}
    found = weights | {f"{n}:{k}": v for n, own in slots.items() for k, v in own.items()}
    return {
        name: (t.full_tensor() if isinstance(t, DTensor) else t).detach().clone()
        for name, t in sorted(found.items())
    }


def _save(path, layout):
    state = build(layout, seed=0)
    train(state, layout)
    ss.save(path, state, replicas="error")
    return whole(state), train(state, layout)


def _resume(path, layout, steps_before=0):
    state = build(layout, seed=1)
    train(state, layout, steps_before)
    if steps_before:
        # An evaluation leaves the root's parameters gathered.
        with torch.no_grad():
            state["model"](torch.zeros(1, 2, dtype=torch.long))
    ss.load_into(path, state)
    return whole(state), train(state, layout)


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    @functools.cache
    def save(layout):
        path = tmp_path_factory.mktemp("llama")
        return path, *ranks(RANKS[layout], _save, path, layout)[0]

    return save


OTHERS = ["fsdp", "hsdp", "plain"]
MOVES = [
    *((layout, layout) for layout in ("fsdp+tp", *OTHERS, "fsdp1-full", "fsdp1-sharded", "zero")),
    *(("fsdp+tp", layout) for layout in (*OTHERS, "fsdp-meta", "fsdp1-sharded", "zero")),
    *((layout, "fsdp+tp") for layout in (*OTHERS, "fsdp1-sharded", "zero")),
    ("fsdp1-full", "fsdp1-sharded"),
    ("fsdp1-sharded", "fsdp1-hybrid"),
    ("fsdp1-hybrid", "fsdp1-full"),
    ("fsdp1-sharded", "fsdp1-alone"),
    ("fsdp1-alone", "fsdp"),
    ("zero", "zero-3"),
    ("ddp", "ddp"),
    ("ddp", "fsdp"),
    ("hsdp", "ddp"),
]


@pytest.mark.parametrize(("source", "target"), MOVES)
@pytest.mark.heavy
def test_llama_resumes(source, target, saved, ranks):
    path, tensors, losses = saved(source)
    assert len(tensors) == 21 + 20 * 3
    for found, later in ranks(RANKS[target], _resume, path, target):
        assert_equal(found, tensors)
        assert later == (losses if source == target else pytest.approx(losses, rel=1e-5))


@pytest.mark.parametrize("layout", ["fsdp+tp", "fsdp", "fsdp1-sharded", "zero"])
def test_a_run_can_be_rolled_back(layout, saved, ranks):
    path, tensors, losses = saved(layout)
    assert_equal(ranks(RANKS[layout], _resume, path, layout, 3)[0], (tensors, losses))


def _fsdp1_with_flat_parameters(path, save):
    model = wrap_fsdp1(llama(int(save)), use_orig_params=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    rest = {"model": model, "sched": torch.optim.lr_scheduler.StepLR(optimizer, 9), "step": 0}
    with pytest.raises(ss.Error, match=r"optim: cannot tell which.*use_orig_params=True"):
        ss.save(path, rest | {"optim": optimizer})
    everywhere = fsdp.FullOptimStateDictConfig(rank0_only=False)
    FSDP.set_state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, None, everywhere)
    if save:
        train(rest | {"optim": optimizer}, "fsdp1")
        ss.save(path, rest | {"optim": FSDP.optim_state_dict(model, optimizer)})
    else:
        ss.load_into(path, rest, select="!optim")
        named = ss.load(path, select="optim")["optim"]
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, named))
    return train(rest | {"optim": optimizer}, "fsdp1", steps=3)


def test_fsdp1_without_its_original_parameters_goes_through_optim_state_dict(ranks, tmp_path):
    expected = ranks(2, _fsdp1_with_flat_parameters, tmp_path, True)[0]
    found = ranks(3, _fsdp1_with_flat_parameters, tmp_path, False)[0]
    assert found == pytest.approx(expected, rel=1e-5)


def _fsdp1_refusals(path):
    state, kinds = build("fsdp1-full", 0), fsdp.StateDictType
    with pytest.raises(ss.Error, match=r"optim: cannot tell which.*model in the same tree"):
        ss.save(path, {"optim": state["optim"]})
    for settings, name in [
        ((kinds.LOCAL_STATE_DICT,), "LOCAL_STATE_DICT"),
        ((kinds.FULL_STATE_DICT, fsdp.FullStateDictConfig(True, rank0_only=True)), "rank0_only"),
    ]:
        FSDP.set_state_dict_type(state["model"], *settings)
        with pytest.raises(ss.Error, match=f"model: FSDP is set to {name}"):
            ss.save(path, state)
    assert not os.path.exists(path)


def test_what_fsdp1_cannot_get_back_is_refused(ranks, tmp_path):
    ranks(2, _fsdp1_refusals, tmp_path / "none")


def _overlapped_zero(path):
    model = nn.Linear(2, 2)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, overlap_with_ddp=True)
    with pytest.raises(ss.Error, match="optim: with overlap_with_ddp=True"):
        ss.save(path, {"model": model, "optim": optimizer})


def test_zero_overlapped_with_ddp_is_refused(ranks, tmp_path):
    ranks(2, _overlapped_zero, tmp_path)


def _with_buffers_and_wrappers(path, kind, save):
    """A frozen parameter, BatchNorm and activation checkpointing, under FSDP."""
    torch.manual_seed(save)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
    model[0].bias.requires_grad_(False)
    model[2] = checkpoint_wrapper(model[2])
    if kind == "fsdp2":
        for module in model[2], model:
            fsdp.fully_shard(module, mesh=mesh(data=dist.get_world_size()))
    else:
        wrap = functools.partial(FSDP, use_orig_params=True, device_id=torch.device("cpu"))
        model[2] = wrap(model[2])
        model = wrap(model)
        FSDP.set_state_dict_type(model, fsdp.StateDictType[kind])
    # Adagrad makes slots at once, even for parameters of which this rank holds nothing.
    state = {"model": model, "optim": torch.optim.Adagrad(model.parameters())}

    def step():
        x = torch.randn(4, 3, generator=torch.Generator().manual_seed(dist.get_rank()))
        model(x).square().sum().backward()
        state["optim"].step()
        state["optim"].zero_grad()

    if save:
        step()
        ss.save(path, state)
    else:
        ss.load_into(path, state)
    step()
    return [tensor.detach().clone() for tensor in (*model.parameters(), *model.buffers())]


def _resumes_with_buffers_and_wrappers(path, kind):
    expected = _with_buffers_and_wrappers(path, kind, save=True)
    assert_equal(_with_buffers_and_wrappers(path, kind, save=False), expected)


@pytest.mark.parametrize("kind", ["fsdp2", "FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_buffers_and_wrappers_under_fsdp(kind, ranks, tmp_path):
    ranks(3, _resumes_with_buffers_and_wrappers, tmp_path, kind)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
    optimizer = torch.optim.Adagrad(model.parameters())
    with pytest.warns(UserWarning, match="buffers differed"):
        ss.load_into(tmp_path, {"model": model, "optim": optimizer})
    assert [optimizer.state[p]["step"] for p in model.parameters()] == [1, 0, 1, 1, 1, 1]


def _load_adafactor(path):
    model = fsdp.fully_shard(nn.Linear(4, 5), mesh=mesh(data=3))
    state = ss.load_into(path, {"model": model, "optim": torch.optim.Adafactor(model.parameters())})
    slots = state["optim"].state[model.weight]
    assert slots["row_var"].placements[0].is_shard(0)
    assert slots["col_var"].placements[0].is_replicate()
    return whole(state)


def test_factored_slots_are_sharded_along_the_dims_they_keep(ranks, tmp_path):
    model = nn.Linear(4, 5)
    state = {"model": model, "optim": torch.optim.Adafactor(model.parameters())}
    model(torch.randn(4)).square().sum().backward()
    state["optim"].step()
    ss.save(tmp_path, state)
    assert_equal(ranks(3, _load_adafactor, tmp_path), [whole(state)] * 3)


def _experts(path, save):
    """Six experts in one tensor, which the user has dealt out to the ranks."""
    count = 6 // dist.get_world_size()
    local = nn.Parameter(torch.arange(12.0).view(6, 2).split(count)[dist.get_rank()] * save)
    optimizer = torch.optim.Adam([local])
    state = {"w": ss.Piece(local, (6, 2), (dist.get_rank() * count, 0)), "optim": optimizer}
    if save:
        local.grad = local.detach().sin()
        optimizer.step()
        ss.save(path, state, replicas="error")
    else:
        ss.load_into(path, state)
    return torch.cat([local, *(optimizer.state[local][k] for k in ("exp_avg", "exp_avg_sq"))], 1)


def test_the_slots_of_a_piece_are_pieces(ranks, tmp_path):
    expected = torch.cat(ranks(2, _experts, tmp_path, True))
    assert_equal(torch.cat(ranks(3, _experts, tmp_path, False)), expected)
    assert_equal(ss.load(tmp_path)["optim"]["state"]["w"]["exp_avg"], expected[:, 2:4])


class Stack(nn.Module):
    """No ``ModuleDict``, which torch 2.11's ``fully_shard`` refuses even with a ``forward``."""

    def __init__(self, layers):
        super().__init__()
        for name, layer in layers:
            self.add_module(name, layer)

    def forward(self, x):
        for layer in self.children():
            x = layer(x).tanh()
        return x


def _pipeline(path, save, shards):
    """Each rank holds its own layers, under the names that they have in the whole model."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    grid = mesh(stage=dist.get_world_size() // shards, shard=shards)
    rank, size = grid["stage"].get_local_rank(), grid["stage"].size()
    torch.manual_seed(save)
    layers = [(str(n), nn.Linear(3, 3)) for n in range(4)]
    model = Stack(layers[rank * 4 // size : (rank + 1) * 4 // size])
    for module in (*model.children(), model) if shards > 1 else ():
        fsdp.fully_shard(module, mesh=grid["shard"])
    groups = [
        {"params": [layer.weight for layer in model.children()]},
        {"params": [layer.bias for layer in model.children()], "weight_decay": 0, "lr": 0.1},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    state = {"model": model, "optim": optimizer, "sched": scheduler}
    x, y = torch.linspace(-1, 1, 48).view(2, 8, 3).chunk(shards, 1)[dist.get_rank() % shards]
    stage = PipelineStage(model, rank, size, torch.device("cpu"), group=grid.get_group("stage"))
    schedule = ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)

    def step():
        if size == 1:
            nn.functional.mse_loss(model(x), y).backward()
        else:
            schedule.step(*[x] * (rank == 0), target=y if rank == size - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    if save:
        step()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        (ss.save if save else ss.load_into)(path, state)
    before = whole(state)
    step()
    return before, whole(state)


@pytest.mark.parametrize(
    ("source", "targets"),
    [("2x1", "1x1 2x1 4x1"), ("1x1", "2x1"), ("2x2", "4x1 1x1 2x2"), ("4x1", "2x2")],
)
def test_pipeline_stages(source, targets, ranks, tmp_path):
    def run(layout, save):
        stages, shards = map(int, layout.split("x"))
        parts = zip(*ranks(stages * shards, _pipeline, tmp_path, save, shards), strict=True)
        joined = [dict(item for own in part for item in own.items()) for part in parts]
        return [dict(sorted(part.items())) for part in joined]

    before, after = run(source, True)
    assert len(before) == 8 * 4
    for target in targets.split():
        found, later = run(target, False)
        assert_equal(found, before)
        exact = {"rtol": 0, "atol": 0} if source == target else {}
        torch.testing.assert_close(later, after, **exact)
