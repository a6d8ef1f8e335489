"""The demo, with a tiny model in place of the one that it would download."""

import pytest
import transformers

from tests import demos


@pytest.mark.heavy
def test_the_demo_passes_and_cleans_up(tmp_path):
    model = tmp_path / "model"
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
    )
    tokenizer.save_pretrained(model)
    transformers.GPT2LMHeadModel(config).save_pretrained(model)
    output = demos.run("resume_gpt2.py", model)
    assert output.count("ok: 68 weights, moments and step counts are bit-identical") == 4
    assert output.count("ok: later losses are bit-identical") == 1
    assert output.count("ok: later losses agree to rounding") == 3


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        ({}, True),
        ({"hashes": {"w": "other"}}, False),
        ({"losses": {"4": 2.0, "5": 1.001}}, False),
        ({"losses": {"4": 2.0, "5": float("nan")}}, False),
        ({"losses": {"4": 2.0}}, False),
    ],
)
def test_the_demos_checks_can_fail(change, passes):
    log = {"hashes": {"w": "hash"}, "losses": {"4": 2.0, "5": 1.0}}
    assert demos.names_in("harness.py")["check"](log | change, log, log, [4, 5], 1e-5) is passes
