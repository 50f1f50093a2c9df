"""Small random models that `transformers` saves, and helpers for the commands."""

import json

import pytest
import torch

import megafp8
import megafp8.cli
from megafp8.checkpoint.save import Saver
from tests.runs import relative_error, words

TOKENS = torch.randint(67, (2, 16), generator=torch.Generator().manual_seed(0))
RUN = """--use-checkpoint-args --seq-length 16 --micro-batch-size 2 --global-batch-size 4 --train-iters 2 --lr 3e-3
    --eval-iters 0 --device cpu --hidden-dropout 0 --attention-dropout 0"""
NULL = "--tokenizer-type NullTokenizer --vocab-size 67"
_SIZES = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
_GPT_2 = dict(n_embd=32, n_inner=48, n_layer=2, n_head=4, n_positions=16)
_OWN = {"Ministral": dict(head_dim=8), "SmolLM3": dict(pad_token_id=None)}  # Their defaults do not fit those sizes.


def random_model(family, **settings):
    """Its weights are large, and its gains and biases are not 1 and 0, so that any misplaced row shows."""
    import transformers

    settings = {
        "vocab_size": 67,
        "bos_token_id": 0,
        "eos_token_id": 0,
        **(_GPT_2 if family == "GPT2" else _SIZES),
        **_OWN.get(family, {}),
        **settings,
    }
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**settings)).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        parameter.data = 0.2 * torch.randn(parameter.shape, generator=generator) + is_gain
    return model.requires_grad_(False)


def load_with_transformers(name):
    """In FP32, and with every tensor accounted for."""
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"]
    return model.requires_grad_(False)


def assert_same_logits(path, theirs, tokens=TOKENS):
    """At each position. FP32 sums in another order differ by about 1e-6."""
    ours, expected = megafp8.load_model(path)(tokens), theirs(tokens).logits
    assert ours.shape == expected.shape
    assert max(relative_error(ours[:, at], expected[:, at]) for at in range(tokens.shape[1])) < 1e-5


def save(run, folder):
    run.progress.trained_samples, run.progress.adam_steps = run.progress.consumed_samples, run.progress.iteration
    folder.mkdir(exist_ok=True)
    saver = Saver(folder, run.config, run.engine.grid, {}, run.flags)
    saver.begin(
        run.engine.model,
        run.engine.optimizer,
        run.snapshot(),
        run.line.extend(run.progress.iteration),
        background=False,
    )
    saver.finish()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def command(*flags):
    megafp8.cli.main(words(*flags))


def refusal(capsys, *flags):
    """The one message with which a command ends."""
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        command(*flags)
    return capsys.readouterr().err
