"""load_pretrained and save_pretrained in one process, with transformers itself as the judge."""

import json
import shutil
import warnings

import huggingface_hub
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardstate as ss
from shardstate.integrations.transformers import load_pretrained, save_pretrained
from shardstate.storage.local import LocalFolder
from tests.pretrained.models import random_model, small_config
from tests.pretrained.round_trip import config_in, differing, on_meta, stored, tensors_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")

Llama, Mixtral = tf.LlamaForCausalLM, tf.MixtralForCausalLM
T5 = tf.T5ForConditionalGeneration
TOKENS = torch.tensor([[3, 1, 4, 1, 5]])


def small(cls, seed=0, **changes):
    config = small_config(cls)
    config.update(changes)
    return random_model(cls, config, seed)


def saved(cls, folder, **changes):
    model = small(cls, **changes)
    model.save_pretrained(folder)
    return model


def assert_same(model, other):
    assert differing(tensors_of(model), tensors_of(other)) == []


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_in(folder) | changes))


def edit_weights(folder, changes):
    weights = {
        name: it.clone() for name, it in (stored(folder) | changes).items() if it is not None
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("start", ["meta", "to_empty", "plain"])
def test_a_loaded_model_runs(tmp_path, start):
    original = saved(Mixtral, tmp_path)
    model = small(Mixtral, seed=1) if start == "plain" else on_meta(Mixtral, tmp_path)
    if start == "to_empty":
        model.to_empty(device="cpu").model.rotary_emb.inv_freq.fill_(7)
    parameters, rng = list(model.parameters()), torch.get_rng_state()
    with torch.device("meta"):
        assert load_pretrained(model, tmp_path) is model
    assert_same(model, original)
    assert torch.equal(model.eval()(TOKENS).logits, original(TOKENS).logits)
    assert all(
        a is b and a.requires_grad for a, b in zip(parameters, model.parameters(), strict=True)
    )
    assert torch.equal(rng, torch.get_rng_state())


def test_wrappers_leave_no_trace(tmp_path):
    original = saved(Mixtral, tmp_path / "a")
    model = on_meta(Mixtral, tmp_path / "a")
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    model.model.rotary_emb = torch.compile(model.model.rotary_emb, backend="eager")
    wrapped = torch.compile(model, backend="eager")
    save_pretrained(load_pretrained(wrapped, tmp_path / "a"), tmp_path / "b")
    assert differing(stored(tmp_path / "b"), stored(tmp_path / "a")) == []
    assert config_in(tmp_path / "b") == config_in(tmp_path / "a")
    assert all(map(torch.equal, model.buffers(), original.buffers()))


@pytest.mark.parametrize("kept", ["model.embed_tokens.weight", "lm_head.weight", "both"])
def test_either_name_fills_a_tie(tmp_path, kept):
    original = saved(Llama, tmp_path, tie_word_embeddings=True)
    names = ("model.embed_tokens.weight", "lm_head.weight")
    weight = original.lm_head.weight.detach()
    edit_weights(tmp_path, {name: weight if kept in (name, "both") else None for name in names})
    model = load_pretrained(on_meta(Llama, tmp_path), tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(model, original)


def flan(folder):
    """Its head has values of its own, and its stacks' embeddings are not stored."""
    model = saved(T5, folder)
    edit_weights(folder, {"lm_head.weight": torch.randn_like(model.shared.weight)})
    return T5.from_pretrained(folder)


@pytest.mark.parametrize("start", ["meta", "plain", "wrapped"])
def test_a_tie_of_different_values_is_undone(tmp_path, start):
    expected = flan(tmp_path / "a")
    model = small(T5, seed=1) if start == "plain" else on_meta(T5, tmp_path / "a")
    head = model.lm_head
    if start == "wrapped":
        model.lm_head = checkpoint_wrapper(head)
    with pytest.warns(UserWarning, match=r"lm_head.weight: tied to shared.weight.*now untied"):
        load_pretrained(model, tmp_path / "a")
    model.lm_head = head
    assert_same(model, expected)
    assert head.weight.requires_grad and not torch.equal(head.weight, model.shared.weight)
    assert model.encoder.embed_tokens.weight is model.shared.weight
    assert model.decoder.embed_tokens.weight is model.shared.weight
    save_pretrained(model, tmp_path / "b")
    assert_same(T5.from_pretrained(tmp_path / "b"), expected)


@pytest.mark.parametrize("strict", [True, False])
def test_embeddings_that_the_config_unties_are_not_left_random(tmp_path, strict):
    expected, model = flan(tmp_path), on_meta(T5, tmp_path, tie_word_embeddings=False)
    with pytest.warns(UserWarning, match=r"embed_tokens.weight: .* copied from shared.weight"):
        assert_same(load_pretrained(model, tmp_path, strict=strict), expected)


def test_the_users_own_tie_of_different_values_is_refused(tmp_path):
    saved(Llama, tmp_path)
    model = on_meta(Llama, tmp_path)
    model.lm_head.weight = model.model.embed_tokens.weight
    with pytest.raises(ss.MismatchError, match=r"lm_head.weight: tied to .* a tensor of its own"):
        load_pretrained(model, tmp_path)
    assert all(it.is_meta for it in tensors_of(model).values())


@pytest.mark.parametrize("declared", [False, True])
def test_a_tie_that_the_config_does_not_match_is_saved_twice(tmp_path, declared):
    model = small(Llama, tie_word_embeddings=declared)
    own = nn.Parameter(torch.rand_like(model.lm_head.weight))
    model.lm_head.weight = own if declared else model.model.embed_tokens.weight
    save_pretrained(model, tmp_path)
    assert_same(Llama.from_pretrained(tmp_path), model)


def test_a_base_checkpoint_gets_a_new_head_and_back(tmp_path):
    base = saved(tf.BertModel, tmp_path / "base")
    model = on_meta(tf.BertForSequenceClassification, tmp_path / "base")
    with pytest.warns(UserWarning, match=r"classifier.weight.*classifier.bias.*newly initialised"):
        load_pretrained(model, tmp_path / "base")
    assert_same(model.bert, base)
    assert not model.classifier.bias.any() and 0.015 < model.classifier.weight.std() < 0.025
    save_pretrained(model, tmp_path / "head")
    with pytest.warns(UserWarning, match=r"classifier.weight.*not used"):
        assert_same(
            load_pretrained(on_meta(tf.BertModel, tmp_path / "head"), tmp_path / "head"), base
        )


def test_a_pooler_may_be_missing(tmp_path):
    saved(tf.BertForMaskedLM, tmp_path)
    with pytest.warns(UserWarning) as notes:
        model = load_pretrained(on_meta(tf.BertModel, tmp_path), tmp_path)
    assert "pooler.dense.weight" in str(notes[0].message)
    assert_same(model.encoder, tf.BertModel.from_pretrained(tmp_path).encoder)


def test_a_hole_is_refused_unless_not_strict(tmp_path):
    saved(Llama, tmp_path)
    edit_weights(tmp_path, {"model.layers.2.input_layernorm.weight": None})
    model = on_meta(Llama, tmp_path)
    with pytest.raises(ss.MismatchError, match=r"layers.2.input_layernorm.*strict=False"):
        load_pretrained(model, tmp_path)
    assert all(it.is_meta for it in tensors_of(model).values())
    with pytest.warns(UserWarning, match="newly initialised"):
        load_pretrained(model, tmp_path, strict=False)
    assert_same(model, Llama.from_pretrained(tmp_path))


def test_another_shape_is_refused_unless_not_strict(tmp_path):
    cls = tf.BertForSequenceClassification
    original = saved(cls, tmp_path)
    model = on_meta(cls, tmp_path, num_labels=5)
    with pytest.raises(ss.MismatchError, match=r"classifier.bias is \[2\] there and \[5\] here"):
        load_pretrained(model, tmp_path)
    with pytest.warns(UserWarning, match="not in this shape"):
        load_pretrained(model, tmp_path, strict=False)
    assert_same(model.bert, original.bert)


@pytest.mark.parametrize("lost", [["w1"], ["w1", "w2", "w3"]])
def test_a_lost_expert_is_refused(tmp_path, lost):
    saved(Mixtral, tmp_path)
    edit_weights(
        tmp_path, {f"model.layers.0.block_sparse_moe.experts.3.{w}.weight": None for w in lost}
    )
    with pytest.raises(ss.MismatchError, match=r"layers.0.mlp.experts.gate_up_proj"):
        load_pretrained(on_meta(Mixtral, tmp_path), tmp_path)


def test_another_model_is_refused(tmp_path):
    saved(tf.BertModel, tmp_path)
    with pytest.raises(ss.MismatchError, match="none of the weights of a LlamaForCausalLM"):
        load_pretrained(small(Llama), tmp_path, strict=False)


def test_keys_that_the_model_declares_ignorable_give_no_warning(tmp_path):
    original = saved(Llama, tmp_path)
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2), "mtp.w": torch.ones(2)}
    edit_weights(tmp_path, {**extra, "model.norm.weight": None})
    model = on_meta(Llama, tmp_path)
    model._keys_to_ignore_on_load_unexpected = {r"^mtp\."}
    model._keys_to_ignore_on_load_missing = {r"\.norm\."}
    original.model.norm.weight.data.fill_(1)
    assert_same(load_pretrained(model, tmp_path), original)
    model._keys_to_ignore_on_save = {"model.norm.weight"}
    save_pretrained(model, tmp_path)
    assert "model.norm.weight" not in stored(tmp_path)


@pytest.mark.parametrize("persistent", [False, True])
def test_what_nothing_gives_values_is_refused_on_meta_and_else_kept(tmp_path, persistent):
    saved(Llama, tmp_path)
    model = on_meta(Llama, tmp_path)
    model.register_buffer("table", torch.arange(3, device="meta"), persistent)
    with pytest.raises(ss.MismatchError, match=r"table: on the meta device.*Give them data"):
        load_pretrained(model, tmp_path)
    model.table = torch.arange(3)
    with pytest.warns(UserWarning, match="table.*keep the values") as notes:
        load_pretrained(model, tmp_path)
    assert len(notes) == 1 and model.table.tolist() == [0, 1, 2]


def test_old_names_are_written_back(tmp_path):
    original = saved(tf.BertModel, tmp_path / "a")
    old = {n.replace("Norm.weight", "Norm.gamma"): it for n, it in original.state_dict().items()}
    save_file(old, tmp_path / "a" / "model.safetensors")
    model = load_pretrained(on_meta(tf.BertModel, tmp_path / "a"), tmp_path / "a")
    assert_same(model, original)
    save_pretrained(model, tmp_path / "b")
    assert differing(stored(tmp_path / "b"), old) == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["DeepseekV3", "GptOss", "Mamba"])
def test_float32_is_kept_where_transformers_keeps_it(tmp_path, name, dtype):
    cls = getattr(tf, f"{name}ForCausalLM")
    original = saved(cls, tmp_path / "a")
    reference = cls.from_pretrained(tmp_path / "a", dtype=dtype)
    model = load_pretrained(on_meta(cls, tmp_path / "a", dtype=dtype), tmp_path / "a")
    assert_same(model, reference)
    reference.save_pretrained(tmp_path / "theirs")
    save_pretrained(original, tmp_path / "cast", dtype=dtype)
    save_pretrained(model, tmp_path / "as held")
    for ours in ("cast", "as held"):
        assert differing(stored(tmp_path / ours), stored(tmp_path / "theirs")) == []
        assert config_in(tmp_path / ours) == config_in(tmp_path / "theirs")
    assert (original.config.dtype, original.dtype) == ("float32", torch.float32)


def test_a_model_that_its_config_does_not_describe_is_not_saved(tmp_path):
    model = small(Llama)
    model.lm_head = nn.Linear(64, 7, bias=False)
    with pytest.raises(ss.MismatchError, match=r"lm_head.weight: the config gives other shapes"):
        save_pretrained(model, tmp_path)
    model = small(Llama)
    model.resize_token_embeddings(140, mean_resizing=False)
    save_pretrained(model, tmp_path)
    assert_same(Llama.from_pretrained(tmp_path), model)


class Scaled(Llama):
    """It cannot be built from its config alone."""

    def __init__(self, config, scale):
        super().__init__(config)
        self.scale = nn.Parameter(torch.tensor(scale))

    def save_pretrained(self, *args, **kwargs):
        raise AssertionError


def test_a_users_subclass(tmp_path):
    original = Scaled(small_config(Llama), 2.0)
    with pytest.warns(UserWarning, match="Scaled has a save_pretrained of its own"):
        save_pretrained(original, tmp_path, dtype=torch.float32)
    with torch.device("meta"):
        model = Scaled(original.config, 3.0)
    assert_same(load_pretrained(model, tmp_path), original)
    assert config_in(tmp_path)["architectures"] == ["Scaled"]


def test_an_overflow_is_reported(tmp_path):
    model = small(Llama)
    model.lm_head.weight.data[0, 0] = 1e6
    with pytest.warns(UserWarning, match="lm_head.weight"):
        save_pretrained(model, tmp_path, dtype="float16")
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        save_pretrained(model, tmp_path / "strict", dtype="float16")
    assert config_in(tmp_path / "strict")["dtype"] == "float16"


def test_the_generation_config_travels(tmp_path):
    model = small(Llama)
    model.generation_config.update(do_sample=True, temperature=0.25)
    save_pretrained(model, tmp_path)
    assert Llama.from_pretrained(tmp_path).generation_config.temperature == 0.25
    assert load_pretrained(small(Llama), tmp_path).generation_config.temperature == 0.25
    save_pretrained(model.model, tmp_path)
    assert sorted(it.name for it in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    edit_config(tmp_path, max_length=77)
    model = small(Llama, tie_word_embeddings=True)
    assert load_pretrained(model, tmp_path).generation_config.max_length == 77


def test_shards_variants_bins_and_subfolders(tmp_path):
    first, second, third = (small(Llama, seed) for seed in range(3))
    save_pretrained(first, tmp_path, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_same(Llama.from_pretrained(tmp_path), first)
    second.save_pretrained(tmp_path / "v", variant="ema", max_shard_size="100KB")
    shutil.copytree(tmp_path / "v", tmp_path, dirs_exist_ok=True)
    torch.save(third.state_dict(), tmp_path / "v" / "pytorch_model.bin")
    for options, original in ({}, first), ({"variant": "ema"}, second), ({"subfolder": "v"}, third):
        assert_same(load_pretrained(on_meta(Llama, tmp_path), tmp_path, **options), original)
    with pytest.raises(FileNotFoundError, match=r"none of model.fp16.safetensors"):
        load_pretrained(first, tmp_path, variant="fp16")


def test_a_url(tmp_path):
    original = small(Llama)
    save_pretrained(original, f"file://{tmp_path}/model.pt")
    assert_same(load_pretrained(small(Llama, seed=1), f"file://{tmp_path}/model.pt"), original)


def add_to_cache(model, cache, ref, commit):
    """As the hub's client lays out what it has downloaded."""
    repository = cache / "models--someone--small"
    snapshot = repository / "snapshots" / commit
    model.save_pretrained(snapshot, max_shard_size="100KB")
    for name in ("blobs", "refs"):
        (repository / name).mkdir(exist_ok=True)
    for number, file in enumerate(list(snapshot.iterdir())):
        file.symlink_to(file.rename(repository / "blobs" / f"{commit}{number}"))
    (repository / "refs" / ref).write_text(commit)


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    main, old, model = (small(Llama, seed) for seed in range(3))
    add_to_cache(main, tmp_path, "main", "a" * 40)
    add_to_cache(old, tmp_path, "v1", "b" * 40)
    assert_same(load_pretrained(model, "someone/small", cache_dir=tmp_path), main)
    assert_same(load_pretrained(model, "someone/small", cache_dir=tmp_path, revision="v1"), old)
    with pytest.raises(FileNotFoundError, match=r"'someone/other' is no folder, and the hub gave"):
        load_pretrained(model, "someone/other", cache_dir=tmp_path)


def test_quantized_checkpoints_are_refused(tmp_path):
    model = saved(Llama, tmp_path)
    weight = model.lm_head.weight.detach().to(torch.float8_e4m3fn)
    edit_weights(tmp_path, {"lm_head.weight": weight, "lm_head.weight_scale": torch.ones(1)})
    with pytest.raises(ss.Error, match=r"lm_head.weight: stored in 8 bits.*Dequantize"):
        load_pretrained(model, tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    with pytest.raises(ss.Error, match=r"config.json' has a quantization_config"):
        load_pretrained(model, tmp_path)
    model.config.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(ss.Error, match="LlamaForCausalLM is quantized"):
        save_pretrained(model, tmp_path)


def test_bad_arguments(tmp_path):
    model = saved(Llama, tmp_path)
    for call, message in [
        (lambda: load_pretrained(tmp_path, model), "must be a model of transformers"),
        (lambda: save_pretrained(nn.Linear(1, 1), tmp_path), "but it is a Linear"),
        (lambda: load_pretrained(model, None), "The second argument"),
        (lambda: load_pretrained(model, tmp_path / "absent"), "absent' is no folder"),
        (lambda: load_pretrained(model, tmp_path, revision="v1"), "revision is for the hub"),
        (lambda: save_pretrained(model, tmp_path, dtype=torch.int8), "dtype"),
        (lambda: save_pretrained(model, tmp_path, max_shard_size="big"), "max_shard_size"),
        (lambda: save_pretrained(model, tmp_path / "config.json"), "is a file"),
        (lambda: save_pretrained(on_meta(Llama, tmp_path), tmp_path), "on the meta device"),
    ]:
        with pytest.raises(ss.Error, match=message):
            call()
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ss.CorruptError, match=r"config\.json' is not valid"):
        load_pretrained(model, tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ss.Error, match="holds a PEFT adapter"):
        load_pretrained(model, tmp_path)


@pytest.mark.parametrize("failing", ["weights", "config.json", "generation config"])
def test_a_failed_save_leaves_no_config_beside_other_weights(tmp_path, monkeypatch, failing):
    old, new = saved(Llama, tmp_path), small(Mixtral)
    put = LocalFolder.put

    def refuse(*_, **__):
        raise OSError("The disk is full.")

    if failing == "weights":
        monkeypatch.setattr("shardstate.integrations.transformers.save.export", refuse)
    elif failing == "config.json":
        monkeypatch.setattr(
            LocalFolder, "put", lambda *args: (refuse if args[1] == failing else put)(*args)
        )
    else:
        new.generation_config.temperature = 0.5  # Not valid without do_sample.
    with pytest.raises((OSError, ValueError), match=r"disk is full|temperature"):
        save_pretrained(new, tmp_path)
    if failing == "config.json":
        assert not (tmp_path / "config.json").exists()
    else:
        assert_same(tf.AutoModelForCausalLM.from_pretrained(tmp_path), old)


def test_an_older_transformers_is_refused_by_name(tmp_path, monkeypatch):
    model = saved(Llama, tmp_path)
    monkeypatch.delattr(tf.PreTrainedConfig, "extra_files")
    with pytest.raises(ImportError, match=r"lacks PreTrainedConfig.extra_files.*>=5.27,<6"):
        load_pretrained(model, tmp_path)
