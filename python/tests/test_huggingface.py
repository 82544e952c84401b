"""The Hugging Face example, with the real Trainer and a tiny random GPT-2."""

import pickle
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from shards import assert_same, weights_of
from support import train

import optim8

tokenizers, transformers, _ = map(pytest.importorskip, ("tokenizers", "transformers", "accelerate"))

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/huggingface/finetune.py"))


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    by_byte = tokenizers.pre_tokenizers.ByteLevel()
    vocabulary = {byte: index for index, byte in enumerate(sorted(by_byte.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = by_byte
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=256,
        n_positions=128,
        n_embd=64,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture
def _deterministic():
    """On a GPU, attention's backward pass otherwise sums in any order."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.prefers_gpu
@pytest.mark.usefixtures("_deterministic")
@pytest.mark.parametrize("name", ["AdamW8bit", "Adam8bit"])
def test_the_trainer_resumes_exactly_without_bitsandbytes(
    name, model_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # importing it now fails
    args = EXAMPLE["parse_arguments"](
        [f"--model={model_folder}", f"--optimizer={name}", "--steps=8", "--lr=3e-3"]
    )
    resumed = EXAMPLE["finetune"](args, tmp_path / "resumed")
    report = capsys.readouterr().out
    unbroken = EXAMPLE["make_trainer"](args, tmp_path / "unbroken", args.steps)
    unbroken.evaluate()  # as the example does first, which advances dropout's generator
    unbroken.train()
    assert type(resumed.optimizer.optimizer) is getattr(optim8, name)
    assert_same(weights_of(resumed.model), weights_of(unbroken.model))

    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", report).groups())
    assert after < 0.9 * before
    state, _, torch_state, _ = map(float, re.findall(r"(\S+) MB", report)[:4])
    assert state < torch_state / 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        (b"\xff", "cannot read"),
        (b"", "has 0 tokens"),
        ("text".encode("utf-16"), "UTF-16"),
        ("text".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_an_unusable_text_gets_a_message(text, message, model_folder, tmp_path):
    if text is not None:
        (tmp_path / "text").write_bytes(text)
    args = EXAMPLE["parse_arguments"]([f"--model={model_folder}", f"--text={tmp_path / 'text'}"])
    with pytest.raises(SystemExit, match=message):
        EXAMPLE["finetune"](args, tmp_path)


def test_a_weight_that_is_mapped_at_an_odd_address_is_stepped():
    """As those of distilgpt2 are, whose file does not pad its header."""
    mapped = torch.frombuffer(bytearray(1 + 4 * 4096), dtype=torch.float32, offset=1)
    assert mapped.data_ptr() % 4
    params = [torch.nn.Parameter(mapped)], [torch.nn.Parameter(mapped.clone())]
    assert_same(*(train(optim8.AdamW8bit(each), 3) for each in params))
    assert mapped.any()


def test_adam8bit_avoids_the_name_that_older_trainers_look_for():
    assert optim8.Adam8bit.__name__ != "Adam8bit"
    assert pickle.loads(pickle.dumps(optim8.Adam8bit)) is optim8.Adam8bit
