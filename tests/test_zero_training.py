"""Every stage trains as plain torch does in one process."""

import gc
import math
import weakref

import pytest
import torch
import torch.distributed as dist
import torchopt
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

import shardstate as ss
from shardstate import zero
from shardstate.testing import assert_equal
from tests.ranks import freeze_heap
from tests.zero_runs import (
    STAGES,
    Net,
    adamw,
    assert_close,
    batch,
    loss_fn,
    make,
    make_plain,
    mine,
    sgd,
    train,
    train_plain,
    whole,
)

KEYS = "model", "optim", "sched"
GRID = {"replica": 2, "shard": 2}


def _follows(optimizer, max_norm, microbatches=1, model=Net, **options):
    plain = make_plain(model=model, optimizer=optimizer)
    state = make(model=model, optimizer=optimizer, max_grad_norm=max_norm, **options)
    expected = train_plain(plain, range(3), max_norm)
    assert train(state, range(3), microbatches=microbatches) == pytest.approx(expected, rel=1e-5)
    assert_close(whole(state, *KEYS), whole(plain))
    assert state["step"] == 3


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("n", [1, 3])
def test_adamw_with_groups_a_schedule_and_clipping(n, stage, ranks):
    ranks(n, _follows, adamw, 0.5, stage=stage)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "options",
    [{"microbatches": 2}, {"offload": True, "loss_scale": 8, "bucket_bytes": 0}, {"mesh": GRID}],
    ids=str,
)
def test_gradients_have_the_right_size(options, stage, ranks):
    ranks(4, _follows, sgd, None, stage=stage, **options)


def _with_collectives(bucket_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardstate.zero.collectives.is_pairwise", lambda device: False)
        _follows(sgd, None, stage=2, microbatches=2, bucket_bytes=bucket_bytes)


@pytest.mark.parametrize("bucket_bytes", [0, 200])
def test_the_collectives_that_accelerators_use(bucket_bytes, ranks):
    ranks(3, _with_collectives, bucket_bytes)


@pytest.mark.parametrize("hpz", [1, 2, 4])
def test_hierarchical_partitions(hpz, ranks):
    ranks(4, _follows, adamw, 0.5, stage=3, hpz=hpz)


@pytest.mark.parametrize("stage", STAGES)
def test_without_a_process_group_every_stage_is_plain_torch(stage):
    state, plain = make(stage=stage, max_grad_norm=None), make_plain()
    assert train(state, range(3)) == train_plain(plain, range(3), None)
    assert_equal(whole(state, *KEYS), whole(plain))


def _accumulates(stage):
    state, plain = make(stage=stage, optimizer=sgd, max_grad_norm=math.inf), make_plain(0, Net, sgd)
    loss_fn(plain["model"], torch.cat([batch(n) for n in range(3)])).backward()
    norm = nn.utils.clip_grad_norm_(plain["model"].parameters(), math.inf)
    plain["model"].zero_grad()
    train_plain(plain, [[0, 1, 2]], None)
    for number in range(3):
        state, metrics = zero.step(state, loss_fn, mine(batch(number)), update=number == 2)
        assert (metrics.updated, state["step"]) == (number == 2, number // 2)
    assert metrics.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)
    assert_close(whole(state, *KEYS), whole(plain))


@pytest.mark.parametrize("stage", STAGES)
def test_accumulation_over_calls(stage, ranks):
    ranks(3, _accumulates, stage)


def _in_16_bits(stage, dtype):
    def loss(model, tokens):
        assert model(tokens[:, 0]).dtype == dtype
        return loss_fn(model, tokens)

    scale = 128 if dtype is torch.float16 else None
    state = make(stage=stage, dtype=dtype, optimizer=sgd, loss_scale=scale)
    plain = make_plain(optimizer=sgd)
    tolerance = 4 * torch.finfo(dtype).eps
    expected = train_plain(plain, range(3))
    assert train(state, range(3), loss, microbatches=2) == pytest.approx(expected, rel=tolerance)
    assert_close(whole(state, *KEYS), whole(plain), tolerance)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_follow_fp32(dtype, stage, ranks):
    ranks(2, _in_16_bits, stage, dtype)


def _small_updates(stage):
    model = nn.Linear(1, 2, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    state = zero.init(
        model, lambda m: torch.optim.SGD(m.parameters(), 2**-12), stage=stage, dtype=torch.bfloat16
    )
    for _ in range(4):
        zero.step(state, lambda model, x: model(x).sum(), torch.ones(1))
    assert_equal(zero.weights(state)["weight"], torch.full((2, 1), 1 - 2**-10))


@pytest.mark.parametrize("stage", STAGES)
def test_master_weights_keep_updates_too_small_for_16_bits(stage, ranks):
    ranks(2, _small_updates, stage)


def _overflows(stage):
    def overflowing(model, tokens):
        # One element of one rank's gradient, in the shard of another rank.
        spike = model(tokens[:, 0])[0, 0] * (1e9 if dist.get_rank() == 2 else 0)
        return loss_fn(model, tokens) + spike

    state = make(stage=stage, dtype=torch.float16, loss_scale=16)
    state["scaler"]["growth_interval"] = 2
    train(state, [0])
    before = whole(state, *KEYS, "step")
    state, metrics = zero.step(state, overflowing, mine(batch(1)))
    assert not metrics.updated
    assert_equal(whole(state, *KEYS, "step"), before)
    scales = [state["scaler"]["scale"]]
    for number in range(3):
        assert zero.step(state, loss_fn, mine(batch(number)))[1].updated
        scales.append(state["scaler"]["scale"])
    assert scales == [8, 8, 16, 16]


@pytest.mark.parametrize("stage", STAGES)
def test_an_overflow_on_one_rank_is_skipped_on_all(stage, ranks):
    ranks(3, _overflows, stage)


def test_a_loss_that_is_never_finite_is_an_error():
    state = make(loss_scale=2.0**-20)
    with pytest.raises(ss.Error, match="not finite even with a loss scale"):
        train(state, range(9), lambda model, tokens: loss_fn(model, tokens) * math.nan)


def _functional(stage):
    transform = torchopt.adamw(lr=0.01, weight_decay=0.1)
    state = make(stage=stage, optimizer=transform, scheduler=None)
    plain = make_plain(
        optimizer=lambda m: torch.optim.AdamW(m.parameters(), 0.01, weight_decay=0.1),
        scheduler=None,
    )
    assert train(state, range(3)) == pytest.approx(train_plain(plain, range(3)), rel=1e-5)
    assert_close(whole(state, "model"), whole(plain, "model"))


@pytest.mark.parametrize("stage", STAGES)
def test_a_functional_optimizer(stage, ranks):
    ranks(3, _functional, stage)


def _by_rank(stage):
    """Each rank uses another block."""

    def loss(model, tokens, rank=None):
        block = model.blocks[dist.get_rank() if rank is None else rank]
        return block(model.embed(tokens)).square().mean()

    def both(model, tokens):
        return sum(loss(model, part, rank) for rank, part in enumerate(tokens.chunk(2))) / 2

    state, plain = make(stage=stage), make_plain()
    train(state, range(2), loss)
    train_plain(plain, range(2), loss=both)
    assert_close(whole(state, *KEYS), whole(plain))


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_ranks_may_use_different_parameters(stage, ranks):
    ranks(2, _by_rank, stage)


class Recomputed(Net):
    reentrant = False

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in (*self.blocks, self.blocks[1]):
            x = x + checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x) * self.gain


class Reentrant(Recomputed):
    reentrant = True


@pytest.mark.parametrize(("model", "stage"), [(Recomputed, 1), (Recomputed, 3), (Reentrant, 1)])
def test_activation_checkpointing_with_a_block_that_runs_twice(model, stage, ranks):
    ranks(2, _follows, sgd, None, model=model, stage=stage, bucket_bytes=0)


def _reentrant_at_stage_3():
    with pytest.raises(ss.Error, match=r"model/blocks\.1\..*Pass use_reentrant=False"):
        train(make(model=Reentrant, stage=3), [0])


def test_a_gradient_that_fsdp2_would_lose_is_an_error(ranks):
    ranks(2, _reentrant_at_stage_3)


class Recurrent(nn.Module):
    """An RNN keeps its own list of its weights. Two items of a container share one."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.ends = nn.ModuleList([nn.Embedding(11, 4), nn.Linear(4, 11)])
        self.ends[1].weight = self.ends[0].weight
        self.rnn = nn.GRU(4, 4)

    def forward(self, tokens):
        return self.ends[1](self.rnn(self.ends[0](tokens)[None])[0][0])


@pytest.mark.parametrize("stage", STAGES)
def test_an_rnn_and_a_tie_between_layers(stage, ranks):
    ranks(2, _follows, sgd, None, model=Recurrent, stage=stage)


class Shifted(nn.Module):
    """The gradient of `shift` is a view of memory that the backward pass goes on to read."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.table = nn.Parameter(torch.rand(11, 11))
        self.shift = nn.Parameter(torch.rand(11 * 11))

    def forward(self, tokens):
        return (self.table * 2 + self.shift.view(11, 11))[tokens]


@pytest.mark.parametrize("stage", [0, 2])
def test_a_gradient_that_shares_its_memory(stage, ranks):
    ranks(2, _follows, sgd, None, model=Shifted, stage=stage, bucket_bytes=0)


class InPlace(nn.Module):
    """On three dims, a Linear returns a view, which the next layer overwrites."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(
            nn.Embedding(11, 4), nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 11)
        )

    def forward(self, tokens):
        return self.layers(tokens[None])[0]


def test_an_output_that_is_changed_in_place_at_stage_3(ranks):
    ranks(2, _follows, sgd, None, model=InPlace, stage=3)


def _penalty():
    def loss(model, tokens):
        return loss_fn(model, tokens) + model.blocks[1][0].weight.square().sum()

    with pytest.raises(ss.Error, match="whole only inside their layer's forward"):
        train(make(stage=3), [0], loss)


def test_a_loss_on_sharded_parameters_is_refused(ranks):
    ranks(2, _penalty)


class Sharing(Net):
    """Two blocks share a module, and a third is listed twice."""

    def __init__(self, seed):
        super().__init__(seed)
        shared = nn.Linear(6, 6)
        for block in self.blocks:
            block.append(shared)
        self.blocks.extend([nn.Linear(6, 6)] * 2)


def _shared_modules():
    _follows(sgd, None, model=Sharing, stage=3)
    return [isinstance(block, FSDPModule) for block in make(0, Sharing, stage=3)["model"].blocks]


def test_modules_that_are_shared_at_stage_3(ranks):
    assert ranks(2, _shared_modules)[0] == [False, False, True, True]


def _batch_norm(stage):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 1))
    state = zero.init(
        model.to(memory_format=torch.channels_last), sgd, stage=stage, dtype=torch.bfloat16
    )
    x = torch.randn(4, 1, 3, 3)
    losses = [zero.step(state, lambda m, x: m(x).square().mean() / 9, x)[1].loss for _ in range(3)]
    assert losses[2] < losses[0]
    assert model[1].running_mean.dtype == torch.float32
    assert model[1].num_batches_tracked == 3


@pytest.mark.parametrize("stage", [2, 3])
def test_batch_norm_and_float_inputs_in_bf16(stage, ranks):
    ranks(2, _batch_norm, stage)


def _gathered_while_in_use(hpz):
    state, seen = make(stage=3, hpz=hpz), []
    first, second = state["model"].blocks

    def sizes(*_):
        weights = first[2].weight, second[2].weight
        seen.append([getattr(weight, "device_mesh", None) for weight in weights])

    second[1].register_forward_hook(sizes)
    train(state, [0])
    sizes()
    return [[mesh and mesh.size(-1) for mesh in meshes] for meshes in seen]


@pytest.mark.parametrize("hpz", [None, 2])
def test_stage_3_gathers_a_layer_only_while_it_is_in_use(hpz, ranks):
    assert ranks(4, _gathered_while_in_use, hpz)[0] == [[hpz or 4, None], [4, 4]]


def _outside_step(stage, dtype):
    state, tokens = make(stage=stage, dtype=dtype), batch(9)[:, 0]
    model = state["model"]

    def check():
        plain = Net()
        plain.load_state_dict(zero.weights(state))
        with torch.no_grad():
            assert_equal(model(tokens), plain.to(dtype)(tokens))
        return plain

    check()
    train(state, [0])
    check()
    train(state, [1], update=False)
    ss.merge(model, ss.split(Net(5)))
    check()
    with ss.gathered(model, modifier_rank=0), torch.no_grad():
        model.blocks[1][0].bias.add_(1)
    check()
    train(state, [2])
    # No version counter sees these. The second is frozen, as a teacher's moving average is.
    model.embed.weight.data.mul_(0.5)
    model.blocks[0][0].weight.data.mul_(-3)
    plain = Net()
    plain.load_state_dict(zero.weights(state))
    assert train(state, [3]) == pytest.approx([loss_fn(plain.to(dtype), batch(3)).item()], 1e-5)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_the_model_can_be_called_and_edited_between_steps(dtype, stage, ranks):
    ranks(3, _outside_step, stage, dtype)


def _edits_in_a_step():
    def in_place(model, tokens):
        with torch.no_grad():
            model.unused.fill_(7)
        return loss_fn(model, tokens)

    def replacing(model, tokens):
        model.unused.data = model.unused.data + 1
        return loss_fn(model, tokens)

    for loss, dtype in (in_place, torch.bfloat16), (replacing, None):
        state = make(stage=1, dtype=dtype)
        with pytest.raises(ss.Error, match="model/unused: loss_fn has changed"):
            train(state, [0], loss)
        assert train(state, range(2)) == train(make(stage=1, dtype=dtype), range(2))
    # In fp32, the masters are views of the working copies.
    train(state := make(stage=1), [0], in_place)
    assert zero.weights(state)["unused"].tolist() == [7] * 3


def test_an_edit_inside_loss_fn_is_kept_or_refused(ranks):
    ranks(2, _edits_in_a_step)


def _recovers(stage, in_backward):
    def fail(_, inputs):
        if not in_backward:
            raise ZeroDivisionError
        inputs[0].register_hook(lambda _: 1 / 0)

    def failing(model, tokens):
        with model.blocks[1].register_forward_pre_hook(fail):
            return loss_fn(model, tokens)

    state, plain = make(stage=stage), make_plain()
    train(state, [7], update=False)
    with pytest.raises(ZeroDivisionError):
        train(state, [8], failing)
    train(state, range(2))
    train_plain(plain, range(2))
    assert_close(whole(state, *KEYS), whole(plain))


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("in_backward", [False, True])
def test_training_goes_on_after_an_exception(stage, in_backward, ranks):
    ranks(2, _recovers, stage, in_backward)


def _marks(stage):
    model = Net()
    model.embed.weight.no_decay = True
    state = zero.init(model, sgd, stage=stage)
    if stage < 3:
        train(state, [0], lambda m, tokens: loss_fn(m, tokens) * m.embed.weight.no_decay)
    return [name for name, param in model.named_parameters() if hasattr(param, "no_decay")]


@pytest.mark.parametrize("stage", [1, 3])
def test_parameters_keep_their_attributes(stage, ranks):
    assert ranks(2, _marks, stage)[0] == ["embed.weight"]


def _freed(stage):
    state = make(stage=stage, dtype=torch.bfloat16)
    train(state, [0])
    model = weakref.ref(state["model"])
    del state
    gc.collect()
    return model() is None


@pytest.mark.parametrize("stage", [1, 3])
def test_a_state_that_is_dropped_is_freed(stage, ranks):
    assert all(ranks(2, _freed, stage))


def _on_some_ranks(stage):
    from torch.distributed.device_mesh import init_device_mesh

    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("model", "data"))
    seed, part = grid.get_coordinate()
    state = zero.init(Net(seed), sgd, grid["data"], stage=stage)
    zero.step(state, loss_fn, batch(0).chunk(2)[part])
    plain = make_plain(seed, optimizer=sgd)
    train_plain(plain, [0], None)
    assert_close(whole({"model": zero.weights(state)}), whole(plain, "model"))


@pytest.mark.parametrize("stage", [2, 3])
def test_two_models_on_two_ranks_each(stage, ranks):
    ranks(4, _on_some_ranks, stage)


def _built_sharded(stage):
    mesh = ss.Mesh({"data": 3})
    model = ss.init(Net, mesh, ss.fsdp(), seed=0)
    plain = make_plain()
    plain["model"].load_state_dict(zero.weights({"model": model}))
    state = make(model=lambda _: model, stage=stage)
    assert train(state, range(2)) == pytest.approx(train_plain(plain, range(2)), rel=1e-5)


@pytest.mark.parametrize("stage", STAGES)
def test_a_model_that_was_built_sharded(stage, ranks):
    ranks(3, _built_sharded, stage)


def _memory(stage):
    torch.manual_seed(0)
    state = zero.init(nn.Linear(8, 8), adamw, stage=stage, dtype=torch.bfloat16)
    zero.step(state, lambda model, x: model(x).sum(), torch.ones(8))
    return ss.memory(state).bytes_per_rank


@pytest.mark.parametrize("stage", STAGES)
def test_memory_counts_the_state(stage, ranks):
    each = 72 * 12 // (2 if stage else 1) + 2 * 4
    assert ranks(2, _memory, stage)[0] == {0: each, 1: each}


def live_bytes():
    """Of every tensor in this process, whoever holds it."""
    tensors = [t for t in gc.get_objects() if issubclass(type(t), torch.Tensor)]
    tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
    storages = [getattr(t, "_local_tensor", t).untyped_storage() for t in tensors]
    return sum({s._cdata: s.nbytes() for s in storages if s.device.type != "meta"}.values())


def _held(stage, dtype):
    """Bytes per parameter between two microbatches, when gradients and moments all exist."""

    def counting(model, x):
        found.append(live_bytes())
        return model(x).sum()

    found = []
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    state = zero.init(model, adamw, stage=stage, dtype=dtype)
    zero.step(state, lambda model, x: model(x).sum(), torch.ones(2, 64))
    zero.step(state, counting, torch.ones(2, 64), microbatches=2, update=False)
    return found[-1] / (3 * 65 * 64)


def _held_at_each_stage(dtype):
    held = []
    for stage in STAGES:
        freeze_heap()  # This hides all that exists so far from `live_bytes`.
        held.append(_held(stage, dtype))
    return held


@pytest.mark.parametrize(
    ("dtype", "formula"), [(None, [16, 12, 10, 8]), (torch.bfloat16, [16, 10, 9, 8])], ids=str
)
def test_a_rank_holds_what_the_zero_formula_says(dtype, formula, ranks):
    assert ranks(2, _held_at_each_stage, dtype) == [pytest.approx(formula, rel=0.05)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 4}, "stage is 4"),
        ({"stage": True}, "stage is True"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"hpz": 2, "stage": 3}, "must divide the 1 ranks"),
        ({"hpz": 1}, "needs stage 3"),
        ({"max_grad_norm": 0}, "max_grad_norm is 0"),
        ({"loss_scale": math.nan}, "loss_scale is nan"),
        ({"bucket_bytes": -1}, "bucket_bytes is -1"),
        ({"layers": nn.Linear}, "Pass a function"),
        ({"mesh": {"data": 2}}, "Cannot train on Mesh"),
        ({"model": lambda _: {"w": torch.ones(1)}}, "Pass an nn.Module"),
        ({"model": lambda _: Net().requires_grad_(False)}, "none to train"),
        ({"model": lambda _: make()["model"]}, "belongs to a state already"),
        ({"model": lambda _: nn.DataParallel(Net())}, "wrapped in DataParallel"),
        ({"model": lambda _: Net().to("meta")}, "use init"),
        ({"model": lambda _: nn.ModuleList([Net()]), "stage": 3}, "a ModuleList has none"),
        ({"optimizer": torch.optim.AdamW}, "Pass a function that builds one"),
        ({"optimizer": adamw(Net())}, "Pass a function that builds one"),
        ({"optimizer": lambda _: None}, "gave a NoneType"),
        ({"optimizer": lambda _: adamw(Net())}, "parameters that the model does not have"),
        ({"optimizer": torchopt.adam()}, "takes its schedule itself"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ss.Error, match=message):
        make(**options)


def test_bad_steps():
    state = make()
    for loss, options, message in [
        (lambda model, tokens: model(tokens), {}, r"Tensor of shape \(24, 2, 11\)"),
        (lambda model, tokens: 1.0, {}, "returned a float"),
        (lambda *args: loss_fn(*args).detach(), {}, "does not depend on any trained"),
        (loss_fn, {"microbatches": 5}, r"have \[24\] rows into 5"),
        (loss_fn, {"microbatches": 0}, "microbatches is 0"),
    ]:
        with pytest.raises(ss.Error, match=message):
            train(state, [0], loss, **options)
    with pytest.raises(ss.Error, match=r"Expected the state that zero\.init made, not a dict"):
        train(dict(state), [0])
    assert train(state, [0]) == train(make(), [0])
    state["model"].gain.requires_grad_(False)
    with pytest.raises(ss.Error, match=r"model/gain: .* frozen or unfrozen since"):
        train(state, [0])


def _ranks_differ():
    rank = dist.get_rank()
    with pytest.raises(ss.MismatchError, match=r"stage is . on rank 0, but . on rank 1"):
        make(stage=1 + rank)
    with pytest.raises(ss.MismatchError, match=r"model/.*the ranks' copies differ"):
        make(seed=rank)
    with pytest.raises(ss.Error, match="stage is 7"):
        make(stage=7 * rank)


def test_ranks_that_differ_all_raise(ranks):
    ranks(2, _ranks_differ)
