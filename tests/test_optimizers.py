"""Optimizers, schedulers and scalers resume as if training had never stopped."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import shardstate as ss
from shardstate.testing import assert_equal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Net(nn.Module):
    def __init__(self, seed=0, order="ab", bias=True, width=3):
        super().__init__()
        torch.manual_seed(seed)
        for name in order:
            self.add_module(name, nn.Linear(width, width, bias=bias))

    def forward(self, x):
        return self.b(self.a(x).tanh())


def build(make=optim.AdamW, seed=0, **options):
    model = Net(seed, **options)
    return {"model": model, "optim": make(model.parameters())}


def train(state, steps, start=0):
    model, optimizer = state["model"], state["optim"]
    for step in range(start, start + steps):
        like = model.a.weight
        x = torch.randn(4, len(like), generator=torch.Generator().manual_seed(step))

        def closure(x=x.to(like.dtype)):  # noqa: B008
            optimizer.zero_grad()
            loss = model(x).abs().square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
        if isinstance(state.get("sched"), schedulers.ReduceLROnPlateau):
            state["sched"].step(step % 3)
        elif "sched" in state:
            state["sched"].step()
    return state


def raw(state):
    """The objects' state in torch's own words, so that shardstate does not judge itself."""
    return copy.deepcopy({name: obj.state_dict() for name, obj in state.items()})


def slots_by_name(state):
    named = sorted(state["model"].named_parameters())
    return {name: dict(state["optim"].state.get(param, {})) for name, param in named}


@pytest.fixture(params=["disk", "memory"])
def resume(request, tmp_path):
    def through(saved, target, **options):
        if request.param == "memory":
            return ss.merge(target, ss.split(saved), **options)
        ss.save(tmp_path, saved)
        return ss.load_into(tmp_path, target, **options)

    return through


def variant(cls, **options):
    def make(params):
        return cls(params, **copy.deepcopy(options))

    return pytest.param(make, id="-".join([cls.__name__, *options]))


CLASSES = [
    cls
    for cls in vars(optim).values()
    if isinstance(cls, type) and cls not in (optim.Optimizer, optim.SparseAdam)
]
OPTIMIZERS = [
    *map(variant, CLASSES),
    *(
        variant(cls, foreach=True)
        for cls in (optim.AdamW, optim.NAdam, optim.ASGD, optim.Adafactor)
    ),
    *(variant(cls, fused=True) for cls in (optim.Adam, optim.Adagrad)),
    variant(optim.Adam, amsgrad=True),
    variant(optim.Adam, lr=torch.tensor(0.01), betas=(torch.tensor(0.8), torch.tensor(0.9))),
    variant(optim.SGD, momentum=0.9, nesterov=True),
    variant(optim.RMSprop, momentum=0.9, centered=True),
    variant(optim.LBFGS, max_iter=2, history_size=3, line_search_fn="strong_wolfe"),
]


@pytest.mark.parametrize("target_steps", [0, 5])
@pytest.mark.parametrize("make", OPTIMIZERS)
def test_every_optimizer_resumes_exactly(make, target_steps, resume):
    new = functools.partial(build, make, bias=False)
    saved, target = train(new(), 3), train(new(seed=1), target_steps)
    resume(saved, target)
    assert_equal(raw(target), raw(saved))
    assert_equal(raw(train(target, 2, start=3)), raw(train(new(), 5)))
    assert_equal(raw(saved), raw(train(new(), 3)))


@pytest.mark.parametrize("make", [optim.SparseAdam, functools.partial(optim.SGD, momentum=0.9)])
def test_sparse_gradients(make, resume):
    def run(steps, state=None, seed=0):
        if state is None:
            torch.manual_seed(seed)
            model = nn.Embedding(6, 2, sparse=True)
            state = {"model": model, "optim": make(model.parameters())}
        for step in steps:
            state["optim"].zero_grad()
            state["model"](torch.tensor([step, 0])).square().sum().backward()
            state["optim"].step()
        return state

    target = resume(run(range(3)), run([], seed=1))
    assert_equal(raw(run([3, 4], target)), raw(run(range(5))))


class Decay:
    def __init__(self):
        self.calls = 0

    def __call__(self, epoch):
        self.calls += 1
        return 0.9**self.calls


S = schedulers
SCHEDULERS = {
    "LambdaLR": lambda o: S.LambdaLR(o, lambda n: 0.9**n),
    "LambdaLR-object": lambda o: S.LambdaLR(o, Decay()),
    "MultiplicativeLR": lambda o: S.MultiplicativeLR(o, lambda n: 0.9),
    "StepLR": lambda o: S.StepLR(o, 2),
    "MultiStepLR": lambda o: S.MultiStepLR(o, [1, 4, 4]),
    "ConstantLR": lambda o: S.ConstantLR(o, total_iters=4),
    "LinearLR": S.LinearLR,
    "ExponentialLR": lambda o: S.ExponentialLR(o, 0.9),
    "PolynomialLR": S.PolynomialLR,
    "CosineAnnealingLR": lambda o: S.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: S.CosineAnnealingWarmRestarts(o, 2, 2),
    "ReduceLROnPlateau": lambda o: S.ReduceLROnPlateau(o, patience=1),
    "OneCycleLR": lambda o: S.OneCycleLR(o, 0.1, total_steps=10),
    "CyclicLR": lambda o: S.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", gamma=0.9),
    "SequentialLR": lambda o: S.SequentialLR(o, [S.LinearLR(o), S.ExponentialLR(o, 0.5)], [4]),
    "ChainedScheduler": lambda o: S.ChainedScheduler([S.LinearLR(o), S.StepLR(o, 2)]),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.05, anneal_epochs=5),
}


def test_no_scheduler_is_left_out():
    assert set(schedulers.__all__) - {"LRScheduler"} <= set(SCHEDULERS)


@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)], ids=["float", "tensor"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_resumes_exactly(name, lr, resume):
    def new(seed=0):
        model = Net(seed)
        groups = [
            {"params": model.a.parameters(), "lr": lr * 1},
            {"params": model.b.parameters(), "lr": lr * 2},
        ]
        optimizer = optim.AdamW(groups)
        return {"sched": SCHEDULERS[name](optimizer), "optim": optimizer, "model": model}

    target = resume(train(new(), 3), new(seed=1))
    assert_equal(raw(train(target, 4, start=3)), raw(train(new(), 7)))


@pytest.mark.parametrize("used", [False, True])
def test_grad_scaler(used, resume):
    def run(state, steps):
        for step in steps:
            state["optim"].zero_grad()
            loss = state["model"](torch.ones(3)).sum() * (torch.inf if step == 1 else 1)
            state["scaler"].scale(loss).backward()
            state["scaler"].step(state["optim"])
            state["scaler"].update()
        return state

    def new(seed=0):
        return build(seed=seed) | {"scaler": torch.amp.GradScaler("cpu", growth_interval=2)}

    target = resume(run(new(), range(3)), run(new(1), range(used)))
    assert_equal(raw(run(target, range(3, 6))), raw(run(new(), range(6))))


def test_leftover_gradients_do_not_matter(resume):
    target = build(seed=1)
    target["model"](torch.ones(3)).sum().backward()
    resume(train(build(), 3), target)
    assert_equal(raw(train(target, 2, start=3)), raw(train(build(), 5)))


def test_saving_does_not_step(tmp_path):
    ss.save(tmp_path, state := build())
    assert not state["optim"].state
    assert_equal(raw(train(state, 1)), raw(train(build(), 1)))


def test_an_unstepped_checkpoint_clears_the_slots(resume):
    assert_equal(raw(resume(build(), train(build(seed=1), 2))), raw(build()))


def test_existing_slots_are_filled_in_place(resume):
    target = train(build(seed=1), 1)
    before = ss.flatten(slots_by_name(target))
    after = ss.flatten(slots_by_name(resume(train(build(), 3), target)))
    assert all(after[path] is slot for path, slot in before.items())


@pytest.mark.parametrize("make", [optim.Adam, optim.SGD])
def test_only_the_saved_slots_exist(make, resume):
    def new(seed=0):
        state = build(make, seed, order=["a", "b", "unused"])
        state["model"].a.requires_grad_(False)
        return state

    saved = train(new(), 2)
    target = resume(saved, new(1))
    assert len(target["optim"].state) == (2 if make is optim.Adam else 0)
    assert_equal(raw(train(target, 1, start=2)), raw(train(new(), 3)))


def test_a_new_option_keeps_its_default(resume):
    target = build(seed=1)
    target["optim"].param_groups[0]["new_flag"] = True
    with pytest.warns(UserWarning, match="param_groups/0/new_flag.*target's value is kept"):
        resume(train(build(), 1), target)
    assert target["optim"].param_groups[0]["new_flag"] is True


def grouped(*groups, seed=0, order="ab"):
    model = Net(seed, order)
    listed = [{"params": list(map(model.get_parameter, n.split())), "lr": lr} for n, lr in groups]
    return {"optim": optim.AdamW(listed), "model": model}


def test_slots_and_options_follow_names(resume):
    saved = train(grouped(("a.weight b.weight", 0.1), ("a.bias b.bias", 0.2)), 2)
    target = grouped(("b.bias a.bias", 1), ("b.weight", 1), ("a.weight", 1), order="ba")
    resume(saved, target)
    assert [group["lr"] for group in target["optim"].param_groups] == [0.2, 0.1, 0.1]
    assert_equal(slots_by_name(train(target, 2)), slots_by_name(train(saved, 2)))


def test_groups_with_different_options_do_not_merge(resume):
    saved = train(grouped(("a.weight b.weight", 0.1), ("a.bias b.bias", 0.2)), 2)
    with pytest.raises(ss.MismatchError, match="stored groups 0 and 1, which differ in lr"):
        resume(saved, build())


def test_reordered_groups_under_a_scheduler_warn(resume):
    groups = [("a.weight b.weight", 0.1), ("a.bias b.bias", 0.2)]
    saved, target = grouped(*groups), grouped(*reversed(groups))
    for state in saved, target:
        state["sched"] = schedulers.CosineAnnealingLR(state["optim"], 5)
    with pytest.warns(UserWarning, match="optim/param_groups: .*scheduler keeps .* by position"):
        resume(saved, target)


def test_a_scheduler_of_another_size_is_refused(resume):
    def scheduled(state, count=2):
        inner = [schedulers.LinearLR(state["optim"]) for _ in range(count)]
        return state | {"sched": schedulers.ChainedScheduler(inner)}

    saved = scheduled(grouped(("a.weight b.weight", 0.1), ("a.bias b.bias", 0.1)))
    with pytest.raises(ss.MismatchError, match="sched: a scheduler of 2 parameter groups in the"):
        resume(saved, scheduled(build()))
    with pytest.raises(ss.MismatchError, match="2 schedulers in the checkpoint, 1 in the target"):
        resume(scheduled(build()), scheduled(build(), 1))


def test_param_names_serve_without_the_module(resume):
    states = []
    for order in "ab", "ba":
        model = Net(order=order)
        states.append({"model": model, "optim": optim.Adam(model.named_parameters())})
    saved, target = states
    resume(train(saved, 2)["optim"], target["optim"])
    assert_equal(slots_by_name(target), slots_by_name(saved))
    assert target["optim"].param_groups[0]["param_names"][0] == "b.weight"


def test_naming_the_target_is_advised_only_if_the_checkpoint_has_names(tmp_path):
    saved = train(build(), 2)
    torch.save({"optim": saved["optim"].state_dict()}, tmp_path / "old.pt")
    ss.save(tmp_path / "new", saved)
    for name, helps in [("old.pt", False), ("new", True)]:
        with pytest.warns(UserWarning, match="matched by position") as caught:
            ss.load_into(tmp_path / name, {"optim": build()["optim"]}, select="optim")
        assert ("named_parameters" in str(caught[0].message)) == helps


def test_position_is_the_last_resort(resume):
    saved, target = train(build(), 2), build()
    with pytest.warns(UserWarning, match="matched by position"):
        resume(saved["optim"], target["optim"])
    assert_equal(slots_by_name(target), slots_by_name(saved))


def test_one_optimizer_over_two_modules_and_a_bare_tensor(resume):
    def new(flip):
        tree = {"x": nn.Linear(2, 2), "y": nn.Linear(2, 2), "t": nn.Parameter(torch.randn(2))}
        params = [*tree["x"].parameters(), *tree["y"].parameters(), tree["t"]]
        return tree | {"optim": optim.Adam(params[::-1] if flip else params)}

    saved = new(False)
    saved["y"](saved["x"](saved["t"])).square().sum().backward()
    saved["optim"].step()
    target = resume(saved, new(True))
    assert sorted(ss.split(target)["optim"]["state"]) == [
        "t",
        "x/bias",
        "x/weight",
        "y/bias",
        "y/weight",
    ]
    for get in (lambda s: s["x"].bias, lambda s: s["y"].bias, lambda s: s["t"]):
        assert_equal(target["optim"].state[get(target)], saved["optim"].state[get(saved)])


def test_a_slot_that_does_not_follow_its_piece_is_refused(tmp_path):
    local = nn.Parameter(torch.ones(2, 3))
    local.grad = torch.ones(2, 3)
    (optimizer := optim.Adafactor([local])).step()
    with pytest.raises(ss.Error, match="optim/state/w/row_var: this slot is not shaped"):
        ss.save(tmp_path, {"w": ss.Piece(local, (2, 3), (0, 0)), "optim": optimizer})


def test_names_do_not_depend_on_the_order_of_the_tree():
    model = Net()
    tree = {"head": model.b, "model": model, "optim": optim.SGD(model.b.parameters())}
    for ordered in tree, dict(reversed(tree.items())):
        assert ss.split(ordered)["optim"]["param_groups"][0]["params"] == ["b.weight", "b.bias"]


def only_a(params):
    return optim.AdamW(list(params)[:2])


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        ({}, {"width": 4}, r"model/a.weight: float32\[3, 3\] in the checkpoint"),
        ({"order": "abc"}, {}, "model/c.weight: in the checkpoint, but not in the target"),
        ({}, {"make": only_a}, "optim/state/b.weight/exp_avg: in the checkpoint, but not"),
        ({"make": only_a}, {}, "optim/state/b.weight: in the target, but not"),
        (
            {"make": optim.RMSprop},
            {},
            "optim: (an optimizer with alpha|the state of RMSprop).* but AdamW",
        ),
        (
            {},
            {"make": optim.SGD},
            "optim: (an optimizer with amsgrad|the state of AdamW).* but SGD",
        ),
        ({"make": optim.LBFGS}, {"make": optim.LBFGS, "order": "ba"}, "order of its parameters"),
    ],
)
def test_a_mismatch_changes_nothing(saved, target, message, resume):
    saved, target = train(build(**saved), 2), train(build(seed=1, **target), 1)
    before = raw(target)
    with pytest.raises(ss.MismatchError, match=message):
        resume(saved, target)
    assert_equal(raw(target), before)


def test_slots_of_another_shape_are_refused_without_the_module(resume):
    saved, target = train(build(), 1), build(width=4)
    with warnings.catch_warnings(), pytest.raises(ss.MismatchError, match=r"shape \[3, 3\], for"):
        warnings.simplefilter("ignore")
        resume(saved["optim"], target["optim"])
    assert not target["optim"].state


def test_not_strict_loads_the_layers_in_common(resume):
    saved, target = train(build(), 2), build(seed=1, order="abc")
    with pytest.warns(UserWarning, match="optim/state/c.weight"):
        resume(saved, target, strict=False)
    assert_equal(slots_by_name(target), slots_by_name(saved) | {"c.bias": {}, "c.weight": {}})


@pytest.mark.parametrize("target_steps", [0, 1])
@pytest.mark.parametrize("select", [None, "optim"])
def test_cast_takes_the_slots_along(select, target_steps, tmp_path):
    ss.save(tmp_path, saved := train(build(), 2))
    model = Net(1).bfloat16()
    target = train({"model": model, "optim": optim.AdamW(model.parameters())}, target_steps)
    with pytest.raises(ss.MismatchError, match="cast=True"):
        ss.load_into(tmp_path, target)
    ss.load_into(tmp_path, target, cast=True, select=select)
    slots, expected = slots_by_name(target)["a.bias"], slots_by_name(saved)["a.bias"]
    assert_equal(slots["exp_avg"], expected["exp_avg"].bfloat16())
    assert_equal(slots["step"], expected["step"])
    train(target, 1)


def test_rename_applies_to_slots_and_groups(tmp_path):
    ss.save(tmp_path, saved := train(build(), 2))
    model = nn.ModuleDict({"b": nn.Linear(3, 3), "first": nn.Linear(3, 3)})
    target = {"model": model, "optim": optim.AdamW(model.parameters())}
    ss.load_into(tmp_path, target, rename={"*/a.*": "*/first.*"})
    assert_equal(slots_by_name(target)["first.bias"], slots_by_name(saved)["a.bias"])


@pytest.mark.parametrize("select", ["model", "!optim", "!optim/state", "!optim/state/a.*"])
def test_select_leaves_the_other_slots_alone(select, tmp_path):
    ss.save(tmp_path, saved := train(build(), 2))
    target = train(build(seed=1), 1)
    expected = copy.deepcopy(slots_by_name(target))
    if select.endswith("a.*"):
        expected |= {k: v for k, v in slots_by_name(saved).items() if k.startswith("b.")}
    ss.load_into(tmp_path, target, select=select)
    assert_equal(target["model"], saved["model"])
    assert_equal(slots_by_name(target), expected)


def test_select_can_keep_new_hyperparameters(tmp_path):
    ss.save(tmp_path, saved := train(build(), 2))
    target = build(functools.partial(optim.AdamW, lr=0.5))
    ss.load_into(tmp_path, target, select="!optim/param_groups/*/lr")
    assert target["optim"].param_groups[0]["lr"] == 0.5
    assert_equal(slots_by_name(target), slots_by_name(saved))


def test_load_with_objects_as_the_template_changes_nothing(tmp_path):
    ss.save(tmp_path, saved := train(build(), 2))
    like = train(build(seed=1), 1)
    before = raw(like)
    assert_equal(ss.load(tmp_path, like), ss.split(saved))
    assert_equal(raw(like), before)
    assert_equal(raw(ss.merge(build(seed=2), ss.load(tmp_path))), raw(saved))


class Master(optim.Optimizer):
    """Keeps fp32 copies of its parameters, a string, and a count that is no parameter's."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        self.state["count"] = self.state.get("count", 0) + 1
        for param in self.param_groups[0]["params"]:
            slots = self.state[param]
            slots.setdefault("mode", "plain")
            master = slots.setdefault("master", param.float())
            param.copy_(master.sub_(param.grad.float() / self.state["count"]))


class Hooked(Master):
    loads = 0

    def load_state_dict(self, state):
        self.loads += 1
        super().load_state_dict(state)


@pytest.mark.parametrize("cls", [Master, Hooked])
def test_slots_keep_their_own_types(cls, resume):
    def new(seed=0):
        model = Net(seed).bfloat16()
        return {"model": model, "optim": cls(model.parameters())}

    target = resume(train(new(), 2), new(1))
    assert getattr(target["optim"], "loads", 1) == 1
    assert_equal(slots_by_name(train(target, 2, start=2)), slots_by_name(train(new(), 4)))
