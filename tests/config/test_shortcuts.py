"""--model, --train-tokens and the saved flags, in real runs."""

import json
import re
from pathlib import Path

import pytest

from megafp8.cli import main
from megafp8.config.batches import BatchSchedule
from megafp8.config.checks import checked
from megafp8.config.parser import COMMON
from megafp8.errors import UserError
from tests.planner.plans import planned
from tests.runs import GPT, assert_identical, config, rows, stored_state, train, words

ENDLESS = f"{GPT.replace('--train-iters 4', '')} --kernels reference --num-layers 1"
REST = "--micro-batch-size 2 --train-iters 1 --lr 1e-3 --eval-iters 0 --device cpu --kernels reference --seq-length 16"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("word", "tokens"), [("300B", 3 * 10**11), ("2e12", 2 * 10**12), ("1.5t", 15 * 10**11)])
def test_tokens_are_counted_as_people_write_them(word, tokens):
    assert config("--train-tokens", word).length.train_tokens == tokens


@pytest.mark.parametrize("more", ["", "--rampup-batch-size 2 2 10", "--step-batch-size-schedule 0:2 100:4"])
def test_tokens_give_the_batches_of_as_many_samples(more):
    in_tokens, in_samples = (config(ENDLESS, more, length) for length in ("--train-tokens 1K", "--train-samples 62"))
    assert BatchSchedule.of(in_tokens) == BatchSchedule.of(in_samples)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train-tokens 3GB", "3GB is not a count of tokens"),
        ("--train-tokens 63", "less than one step of 4 x 16 tokens"),
        ("--train-tokens 1e30", "over the limit"),
        ("--train-tokens 1K --train-iters 3", "--train-iters and --train-tokens each give the run's length"),
        ("--train-tokens 1K --lr-warmup-iters 1 --lr-decay-samples 9", "Use one unit"),
        ("--train-iters 1 --model llama9", "none of the presets"),
        ("--train-iters 1 --unset bf16", "neither is given"),
    ],
)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(UserError, match=message):
        checked(config(ENDLESS, flags))


@pytest.mark.parametrize("warm_up", ["--lr-warmup-iters 2", "--lr-warmup-samples 8", "--lr-warmup-fraction 0.4"])
def test_a_run_in_tokens_follows_the_schedule_that_its_summary_gives(corpus, warm_up, capsys):
    train(ENDLESS, corpus, "--train-tokens 320 --min-lr 3e-4 --metrics-file metrics", warm_up)
    summary, steps = capsys.readouterr().out, rows("metrics")
    assert [row["learning_rate"] for row in steps] == pytest.approx([0, 1.5e-3, 3e-3, 2.1e-3, 1.2e-3])
    assert steps[-1]["consumed_tokens"] == 320 and "tokens     320 in all" in summary
    assert " warm-up to a learning rate of 0.003 by step 2, then linear decay to 0.0003 at step 5\n" in summary


def test_the_summary_of_a_resumed_run_counts_what_is_left(corpus, capsys):
    flags = ENDLESS, corpus, "--train-tokens 640 --lr-decay-style WSD --lr-wsd-decay-samples 8 --save run --load run"
    train(*flags, "--exit-interval 2")
    train(*flags, "--global-batch-size 8 --exit-interval 3")
    summary = capsys.readouterr().out
    assert re.search(r"640 in all, [\d.]+ per parameter; 512 to go", summary)
    assert "constant to step 5, then exponential decay to 0 at step 6" in summary


def test_a_preset_leaves_the_vocabulary_to_a_real_tokenizer_or_a_checkpoints():
    assert "vocab_size" not in config("--model llama2-7b --tokenizer-type TikTokenizer").given
    assert not {"vocab_size", "tokenizer_type"} & config("--model llama2-7b --pretrained-checkpoint a").given
    for flags in "--tokenizer-type NullTokenizer", "--mock-data":
        tokenizer = config("--model llama2-7b", flags).tokenizer
        assert (tokenizer.tokenizer_type, tokenizer.vocab_size) == ("NullTokenizer", 32000)


def test_typed_flags_change_a_preset():
    changed = checked(config("--num-layers 2 --model Llama-3-8B --squared-relu", REST))
    model = changed.model
    assert (model.num_layers, model.hidden_size, model.kv_heads, model.activation) == (2, 4096, 8, "squared_relu")
    assert changed.data.seq_length == model.max_position_embeddings == 16 and changed.notes == ()


def test_a_hugging_face_folder_gives_its_architecture_and_the_saved_flags_do_without_it(capsys):
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_hidden_layers=3, vocab_size=70)
    Path("theirs").mkdir()
    Path("theirs/config.json").write_text(json.dumps(sizes | dict(model_type="llama", max_position_embeddings=8)))
    train("--model theirs --num-layers 1 --mock-data --save run", REST)
    summary = capsys.readouterr().out
    assert "1 layers, hidden 32, 4 heads (4 K/V), swiglu 48, RMSNorm, positions rope, vocabulary 70" in summary
    assert "--model gives only the architecture" in summary and "no effect" not in summary
    Path("theirs/config.json").unlink()
    train("--config run/flags.yaml")
    assert "this run is done" in capsys.readouterr().out


def test_a_launch_from_the_saved_flags_goes_on_with_the_same_run(corpus, capsys):
    flags = ENDLESS, corpus, "--train-tokens 256 --save-interval 1 --keep-checkpoints 1"
    train(*flags, "--save whole")
    train(*flags, "--save halves --exit-interval 2")
    Path("halves/flags.yaml").rename("moved.yaml")
    train("--config moved.yaml --unset exit-interval")
    assert "this same command began the run" in capsys.readouterr().out
    assert_identical(stored_state("halves"), stored_state("whole"))
    assert config("--config halves/flags.yaml") == config(*flags, "--save halves")


def test_the_saved_flags_never_rewind_a_run_again_or_hold_what_did_not_train(corpus, capsys):
    train(GPT, corpus, "--kernels reference --save-interval 1 --save run")
    train("--config run/flags.yaml --load run --ckpt-step 2 --no-load-optim")
    saved = Path("run/flags.yaml").read_text()
    train("--config run/flags.yaml --clip-grad 7")
    assert "this run is done" in capsys.readouterr().out and Path("run/flags.yaml").read_text() == saved
    train("--config run/flags.yaml --train-iters 6 --override-opt-param-scheduler --metrics-file metrics")
    assert [row["iteration"] for row in rows("metrics")] == [5, 6] and "afresh" not in capsys.readouterr().out


def test_a_users_own_file_of_that_name_is_left_alone(corpus, capsys):
    Path("run").mkdir()
    Path("run/flags.yaml").write_text(mine := "# My notes.\ntrain-iters: 1\nsave: run\nload: run\n")
    train(ENDLESS, corpus, "--config run/flags.yaml")
    assert Path("run/flags.yaml").read_text() == mine and "was not written by a run" in capsys.readouterr().err


def test_plan_and_samples_take_the_file_that_train_does(capsys):
    sizes = "--num-layers 1 --hidden-size 48 --vocab-size 99 --seq-length 8"
    Path("run.yaml").write_text("model: gpt2\nnproc: 2\ntrain-tokens: 1M\nmock-data: true\nlr-warmup-iters: 2")
    typed = planned("--model gpt2 --gpus 2 --tokens 1M --price 2", sizes)
    assert planned("--config run.yaml --price 2", sizes) == typed
    assert planned("megafp8 train --config run.yaml --price 2", sizes) == typed
    main(words("samples --config run.yaml --count 1", sizes))
    printed = capsys.readouterr()
    assert len(json.loads(printed.out)["tokens"]) == 9 and "--nproc (only `megafp8 train` starts ranks)" in printed.err


def test_a_run_in_epochs_is_planned_without_its_data():
    assert planned(ENDLESS, "--sft --train-epochs 2 --lr-warmup-samples 8 --data-path absent.jsonl")["fits"]
    with pytest.raises(UserError, match="--train-tokens and --train-epochs each give"):
        planned(ENDLESS, "--sft --train-epochs 2 --train-tokens 1K")


def test_help_opens_with_the_twenty_flags_that_most_runs_need(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    listed = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert listed[:20] == COMMON.split()
