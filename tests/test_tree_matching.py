"""How a checkpoint is matched with a target: strict, cast, select, rename, and Python values."""

import collections
import copy
import cProfile
import dataclasses
import gc
import warnings
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

import shardstate as ss
from shardstate.testing import World, assert_equal

pytestmark = pytest.mark.filterwarnings("error")


def t(*numbers):
    return torch.tensor(numbers, dtype=torch.float32)


@pytest.fixture
def into(tmp_path):
    def save_and_load_into(saved, target, **options):
        ss.save(tmp_path, saved)
        return ss.load_into(tmp_path, target, **options)

    return save_and_load_into


class State(NamedTuple):
    w: Any
    step: Any


@dataclasses.dataclass
class Config:
    lr: float


def differing():
    saved = {"ok": t(1), "wieght": t(1), "shape": t(1, 2), "dtype": t(1), "kind": t(1), "step": 9}
    target = {"ok": t(0), "weight": t(0), "shape": t(0), "dtype": t(0).half(), "kind": 0, "step": 0}
    return saved, target


DIFFERENCE = [
    "shape: float32[2] in the checkpoint, float32[1] in the target",
    "dtype: float32 in the checkpoint, float16 in the target. Pass cast=True to convert",
    "kind: a tensor, float32[1], in the checkpoint, a Python value in the target",
    "weight: in the target, but not in the checkpoint (did you mean wieght?)",
    "wieght: in the checkpoint, but not in the target",
]


def test_a_mismatch_shows_the_whole_difference_and_changes_nothing(into):
    saved, target = differing()
    with pytest.raises(ss.MismatchError) as error:
        into(saved, target)
    assert [line.strip() for line in str(error.value).splitlines()[1:-1]] == DIFFERENCE
    assert "Nothing was changed" in str(error.value)
    assert_equal(target, differing()[1])
    assert target["ok"]._version == 0


def test_without_strict_the_same_difference_is_one_warning(into):
    saved, target = differing()
    with pytest.warns(UserWarning) as caught:
        into(saved, target, strict=False)
    [warning] = caught
    assert [line.strip() for line in str(warning.message).splitlines()[1:-1]] == DIFFERENCE
    assert warning.filename == __file__
    assert_equal(
        dict(sorted(target.items())),
        dict(sorted({**differing()[1], "ok": t(1), "step": 9}.items())),
    )


@pytest.mark.parametrize("target", [{"layers": [t(0)]}, {"layers": []}, {}])
def test_a_checkpoint_with_more_layers_is_noticed(into, target):
    with pytest.raises(
        ss.MismatchError, match="layers/1: in the checkpoint, but not in the target"
    ):
        into({"layers": [t(1), t(2)]}, target)


def test_a_wrappers_prefix_is_suggested(into):
    with pytest.raises(ss.MismatchError, match=r"fc\.bias: .*did you mean net\.body\.fc\.bias\?"):
        into({"net.body.fc.bias": t(1), "fc.scale": t(1)}, {"fc.bias": t(0)})


def test_a_dtype_changes_only_on_request(into):
    target = {"w": torch.zeros(1, dtype=torch.bfloat16)}
    with pytest.raises(ss.MismatchError, match="w: float32 in the checkpoint, bfloat16 in the"):
        into({"w": t(1.001)}, target)
    assert target["w"].item() == 0
    assert_equal(into({"w": t(1.001)}, target, cast=True), {"w": t(1.001).bfloat16()})
    with pytest.raises(ss.MismatchError, match=r"complex64 in the checkpoint.*No cast"):
        into({"w": torch.tensor([1j])}, target, cast=True)


def test_containers_are_changed_where_they_are(into):
    def state(x):
        inner = [x] * x, {"a": x}, {x}, bytearray(x), collections.deque([x]), Config(x)
        return {"inner": inner, "frozen": State(t(x), x)}

    target = state(1)
    inner, weight = target["inner"], target["frozen"].w
    assert into(state(2), target) is target
    assert_equal(target, state(2))
    assert target["inner"] is inner and target["frozen"].w is weight


def test_a_root_that_cannot_change_is_returned_anew_with_a_warning(into):
    target = State(t(0), 1000.0)
    assert into(State(t(1), 1e3), target) is target and target.w.item() == 1
    with pytest.warns(UserWarning, match="a State, cannot be changed in place") as caught:
        assert_equal(into(State(t(2), 5), target), State(t(2), 5))
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="only the returned tree"):
        assert into(7, 0) == 7


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        ([1, 2, 3], [0]),
        ([1], [0, 0, [0]]),
        ([], [0]),
        ((1, 2), [0]),
        ({"a": [1]}, None),
        (None, {"a": 1}),
        ({"a": 1, "b": 2}, {}),
        ([t(1), 2], [t(0)]),
        ([t(1)], [t(0), 2]),
    ],
)
def test_the_checkpoint_decides_python_values(into, saved, target):
    saved = {"x": saved, "added": 1}
    assert_equal(into(saved, {"x": copy.deepcopy(target)}), saved)


def test_a_value_that_only_the_target_has_is_reported(into):
    with pytest.warns(UserWarning, match="epoch: not in the checkpoint, so the target's value is"):
        assert into({"step": 1}, {"step": 0, "epoch": 5}) == {"step": 1, "epoch": 5}
    with pytest.warns(UserWarning, match=r"seen/b: .* so it is removed"):
        assert into({"seen": {"a": 1}}, {"seen": {"a": 0, "b": 0}}) == {"seen": {"a": 1}}
    with pytest.warns(UserWarning, match="c/lr: not in the checkpoint, so the target's value is"):
        assert into({"c": {}}, {"c": Config(0.1)}) == {"c": Config(0.1)}


def test_a_value_that_a_class_has_no_field_for_is_a_mismatch(into):
    with pytest.raises(ss.MismatchError, match="decay: in the checkpoint, but not in the target"):
        into({"lr": 1.0, "decay": 0.1}, Config(0.0))


def test_skipping_an_item_never_shifts_a_list(into):
    with pytest.warns(UserWarning):
        assert_equal(into([t(1)], [t(0), 5, t(7)], strict=False), [t(1), 5, t(7)])
    with pytest.warns(UserWarning, match="2: in the checkpoint"):
        assert_equal(into([t(1), t(2), 5], [t(0)], strict=False), [t(1)])


def test_a_deque_too_short_for_what_is_stored_is_a_mismatch(into):
    with pytest.raises(ss.MismatchError, match=r"3 items in the checkpoint, .* maxlen=2"):
        into(collections.deque([1, 2, 3]), collections.deque(maxlen=2))


@pytest.mark.parametrize("make", [list, set, collections.deque])
def test_one_container_in_two_places_takes_equal_values_only(into, make):
    shared = make([0])
    with pytest.raises(ss.MismatchError, match=rf"b: is the same {make.__name__} as a"):
        into({"a": make([1]), "b": make([2])}, {"a": shared, "b": shared})
    assert shared == make([0])
    into({"a": make([1]), "b": make([1])}, {"a": shared, "b": shared})
    assert shared == make([1])


@pytest.mark.parametrize("enabled", [False, True])
def test_the_garbage_collector_is_left_as_it_was(into, enabled):
    try:
        (gc.enable if enabled else gc.disable)()
        with pytest.raises(ss.Error, match="lazy"):
            into([t(1)], [torch.nn.UninitializedParameter()])
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_select(tmp_path):
    tree = {"model": {"w": t(1), "b": t(2)}, "model2": t(3), "log": [4, 5], "none": []}
    ss.save(tmp_path, tree)
    assert_equal(ss.load(tmp_path, select="model"), {"model": tree["model"]})
    assert_equal(
        ss.load(tmp_path, select=["model*", "!*/b"]), {"model": {"w": t(1)}, "model2": t(3)}
    )
    assert_equal(ss.load(tmp_path, select="!model*"), {"log": [4, 5], "none": []})
    assert_equal(ss.load(tmp_path, select=lambda path: path == ("log", 1)), {"log": {1: 5}})

    target = {"model": {"w": t(0), "b": t(0)}, "log": [0, 0, 0], "other": t(0)}
    ss.load_into(tmp_path, target, select=["*/w", "log/1"])
    assert_equal(target, {"model": {"w": t(1), "b": t(0)}, "log": [0, 5, 0], "other": t(0)})
    with pytest.raises(ss.MismatchError, match="other: in the target"):
        ss.load_into(tmp_path, target, select=["model", "other"])


def test_what_a_save_left_out_is_not_removed_from_the_target(tmp_path):
    ss.save(tmp_path, {"args": {"lr": 1, "token": "a"}}, select="!*/token")
    with pytest.warns(UserWarning, match=r"args/token: .* kept"):
        loaded = ss.load_into(tmp_path, {"args": {"lr": 0, "token": "b"}})
    assert loaded == {"args": {"lr": 1, "token": "b"}}


def test_a_rule_that_matches_nothing_is_an_error(tmp_path):
    ss.save(tmp_path, {"model": {"w": t(1)}})
    for option in ({"select": "modle"}, {"rename": {"modle": "net"}}):
        with pytest.raises(ss.Error, match=r"'modle' matches nothing .*did you mean model\?"):
            ss.load(tmp_path, **option)
    with pytest.raises(ss.Error, match=r"'modle' matches no leaf \(did you mean model\?"):
        ss.save(tmp_path, {"model": {"w": t(1)}}, select="modle")


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"net": "model"}, {"model": {"ln.gamma": 1, "fc": [2, 3]}}),
        ({"net": ""}, {"ln.gamma": 1, "fc": [2, 3]}),
        ({"*": "ema/*"}, {"ema": {"net": {"ln.gamma": 1, "fc": [2, 3]}}}),
        ({"*.gamma": "*.weight"}, {"net": {"ln.weight": 1, "fc": [2, 3]}}),
        ({"net/fc": "head", "net": "body"}, {"body": {"ln.gamma": 1}, "head": [2, 3]}),
        ({"*/0": "*/1", "*/1": "*/0"}, {"net": {"ln.gamma": 1, "fc": [3, 2]}}),
        (lambda name: name.replace("/", "."), {"net.ln.gamma": 1, "net.fc.0": 2, "net.fc.1": 3}),
    ],
)
def test_rename(tmp_path, rename, expected):
    ss.save(tmp_path, {"net": {"ln.gamma": 1, "fc": [2, 3]}})
    assert_equal(ss.load(tmp_path, rename=rename), expected)


def test_select_sees_the_new_names(into):
    target = into({"a": t(1), "b": t(2)}, {"c": t(0)}, rename={"a": "c"}, select="c")
    assert_equal(target, {"c": t(1)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"a": "b"}}, "puts both a and b at b"),
        ({"rename": {"a": "b/c"}}, "puts both b and a at b"),
        ({"rename": {"a": "*"}}, r"more '\*'"),
        ({"rename": {"a": None}}, "not a pair of names"),
        ({"rename": lambda name: 0}, "rename returned 0 for a"),
        ({"rename": "a"}, "rename is a str"),
        ({"select": []}, "select is empty"),
        ({"select": 3}, "3 is not a glob"),
        ({"cast": torch.float16}, "cast is torch.float16"),
        ({"strict": "no"}, "strict is 'no'"),
    ],
)
def test_bad_options(into, options, message):
    with pytest.raises(ss.Error, match=message):
        into({"a": 1, "b": 2}, {}, **options)


def test_the_work_for_a_leaf_does_not_grow_with_the_tree(tmp_path):
    def calls(count):
        tree = {f"h.{n}": {"w": t(n), "step": n} for n in range(count)}
        with cProfile.Profile() as profile:
            ss.save(tmp_path, {"a": tree})
            ss.load_into(tmp_path, {"b": tree}, rename={"a": "b"}, select="*w")
            with pytest.raises(ss.MismatchError):
                ss.load(tmp_path, like={"b": tree})
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(3000) < 11 * calls(300)


def overlapping_views(w):
    return {"w": w, "transposed": w.T, "row": w[1], "last": torch.zeros(1)}


def test_targets_that_overlap_load_if_their_stored_values_agree(into):
    saved = overlapping_views(torch.arange(6.0).view(2, 3))
    assert_equal(into(saved, overlapping_views(torch.zeros(2, 3))), saved)
    assert into(saved, overlapping_views(torch.zeros(2, 3).half()), cast=True)["row"][2] == 5


def test_targets_that_overlap_do_not_overwrite_each_other_in_silence(into):
    w = torch.zeros(2, 3)
    with pytest.raises(ValueError, match=r"^(w|row|w, row): overwritten by another.*undefined"):
        into({"w": torch.ones(2, 3), "row": t(1, 2, 1)}, {"w": w, "row": w[1]})


@pytest.mark.parametrize("verb", ["load_into", "merge"])
@pytest.mark.parametrize(
    "views",
    [
        lambda a: {"a": torch.from_numpy(a), "b": torch.from_numpy(a).T},
        lambda a: {"a": a[0, :1], "b": a[0, ::-1]},
        lambda a: {"a": a[::-1], "b": a[:, ::-1]},
    ],
    ids=["transposed", "one reversed", "both reversed"],
)
def test_overlaps_of_any_kind_are_filled_only_with_values_that_agree(into, views, verb):
    fill = into if verb == "load_into" else lambda saved, target: ss.merge(target, saved)
    saved = views(np.arange(4.0).reshape(2, 2))
    assert_equal(fill(saved, views(np.zeros((2, 2)))), saved)
    with pytest.raises(ValueError, match=r"overwritten by another.*undefined"):
        fill({**saved, "b": saved["b"] + 1}, views(np.zeros((2, 2))))


def test_a_leaf_that_is_merged_into_itself_is_not_overwritten_in_silence():
    w = torch.zeros(2, 2)
    with pytest.raises(ValueError, match=r"^w: overwritten by another"):
        ss.merge({"w": w, "row": w[1]}, {"w": w, "row": t(1, 2)})


def test_ranks_that_select_differently_miss_no_leaf_that_has_no_place(tmp_path):
    stages = [{"a": t(1)}, {"a": t(2), "b": t(3)}]
    ss.save(tmp_path, {"stages": stages, "tail": {"w": t(4), "forgotten": t(5)}})

    def load(group):
        like = {"stages": stages, "tail": {"w": t(0)}}
        ss.load(tmp_path, like, select=[f"stages/{group.rank}", "tail"], group=group)

    with pytest.raises(ss.MismatchError, match="tail/forgotten: in the checkpoint, but not in"):
        World(2).run(load)


def test_columns_of_one_tensor_are_targets_of_their_own(into):
    w = torch.zeros(2, 2)
    into({"q": t(1, 2), "k": t(3, 4)}, {"q": w[:, 0], "k": w[:, 1]})
    assert w.tolist() == [[1, 3], [2, 4]]


def test_a_name_that_is_not_stored_takes_the_value_of_one_that_the_target_ties_it_to(into):
    w = t(0)
    assert_equal(into({"a": t(1)}, {"a": w, "b": w}), {"a": t(1), "b": t(1)})
    with pytest.raises(ss.MismatchError, match="b: in the target, but not in the checkpoint"):
        into({"a": t(1)}, {"a": w, "b": t(0)})


@pytest.mark.parametrize("kind", ["nested", "mkldnn"])
def test_a_target_that_is_not_dense_is_refused_by_path(into, kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        odd = torch.nested.nested_tensor([t(1)]) if kind == "nested" else t(1).to_mkldnn()
    with pytest.raises(TypeError, match="odd: cannot store a nested, MKL-DNN"):
        into({"w": t(1), "odd": t(1)}, {"w": t(0), "odd": odd})
