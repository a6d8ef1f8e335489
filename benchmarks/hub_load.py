"""Load models from the Hugging Face hub straight onto 3 ranks, and compare with from_pretrained.

python -m benchmarks.hub_load
"""

from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

import shardstate as ss
from benchmarks.common import bytes_read, on_ranks, table

MODELS = {
    # The file has no prefix, and has attention masks that the class no longer keeps.
    "openai-community/gpt2": (
        "GPT2LMHeadModel",
        {"rename": {"*": "transformer.*"}, "select": "!*.attn.bias"},
    ),
    # The file has one weight that the model has never used.
    "google-t5/t5-small": (
        "T5ForConditionalGeneration",
        {"select": "!*EncDecAttention.relative_attention_bias.weight"},
    ),
    "microsoft/resnet-50": ("ResNetForImageClassification", {}),
}


def load(folder, name, options):
    cls = getattr(transformers, name)
    with torch.device("meta"):
        model = cls(cls.config_class.from_pretrained(folder))
    like = ss.abstract(model, ss.Mesh({"x": 3}), ss.fsdp())
    ss.inspect(folder)  # Imports are reads too.
    before = bytes_read()
    state = ss.load(folder, like, **options)
    nbytes = bytes_read() - before
    whole = ss.gather(state, to=0)
    if torch.distributed.get_rank() == 0:
        expected = cls.from_pretrained(folder).state_dict()
        assert whole.keys() == expected.keys()
        assert all(torch.equal(whole[key], expected[key]) for key in expected)
    return nbytes


def main():
    rows = []
    for repo, (name, options) in MODELS.items():
        hf_hub_download(repo, "config.json")
        file = Path(hf_hub_download(repo, "model.safetensors"))
        most = max(on_ranks(3, load, file.parent, name, options))
        rows.append([repo, f"{file.stat().st_size / 1e6:.0f}", f"{most / 1e6:.0f}", "equal"])
    print(table(["model", "MB in the file", "most MB read by a rank", "weights"], rows))


if __name__ == "__main__":
    main()
