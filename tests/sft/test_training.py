"""Fine-tuning gives transformers' loss and gradients, however it is packed, laid out or resumed."""

import datetime
import json
from types import SimpleNamespace

import pytest
import torch
import transformers

import megafp8
import megafp8.cli
from megafp8.formats.huggingface.names import tensor_map
from megafp8.sft import splits
from tests import engines
from tests.ranks import run_ranks
from tests.runs import EVERYTHING, assert_identical, config, layout, relative_error, rows, stored_state, train, words
from tests.sft.chats import CHATML, STYLES, conversations, save_model, turns, write

RUN = """--sft --use-checkpoint-args --seq-length 128 --micro-batch-size 1 --global-batch-size 4 --lr 3e-3
    --eval-iters 0 --device cpu --hidden-dropout 0 --attention-dropout 0"""


def flags(folder, template=CHATML, count=40):
    save_model(folder / "model", template)
    data = write(folder / "chats.jsonl", conversations(count))
    return RUN, "--pretrained-checkpoint", folder / "model", "--data-path", data, "--split 1"


def whole_epoch(*run):
    """The loss and the gradients of one step that takes every sample once."""
    size = engines.build(*run, "--train-epochs 1").streams.train.pass_length
    built = engines.build(*run, "--train-epochs 1 --global-batch-size", size)
    outcome = engines.step(built, apply=False)
    return built, outcome, engines.gradients(built, outcome)


@pytest.mark.parametrize("style", STYLES)
def test_loss_and_gradients_are_those_of_transformers(style, tmp_path):
    """Its labels come from the templates' generation tags, which we ignore. Each conversation goes through alone."""
    run = flags(tmp_path, STYLES[style], count=10)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    total, tokens = 0, 0
    for messages in conversations(10):
        encoded = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, return_tensors="pt")
        ids, mask = encoded["input_ids"], encoded["assistant_masks"].bool()
        total = total + model(ids, labels=ids.where(mask, -100)).loss * mask.sum()
        tokens += int(mask.sum())
    (total / tokens).backward()
    for packing in "", "--sft-no-packing":
        built, outcome, gradients = whole_epoch(*run, packing)
        assert (built.streams.train.pass_length == 10) == bool(packing)
        assert outcome.tokens == tokens
        assert outcome.loss == pytest.approx(total.item() / tokens, rel=1e-5)
        for name, ours in gradients.items():
            assert relative_error(ours, model.get_parameter(tensor_map(built.config.model).key(name)).grad) < 1e-5, name


def test_learned_positions_start_anew_with_each_conversation(tmp_path):
    flags(tmp_path, count=10)
    model = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --init-method-std 0.1"
    tokenizer = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", tmp_path / "model"
    run = RUN, model, *tokenizer, "--train-data-path", tmp_path / "chats.jsonl"
    packed, unpacked = (whole_epoch(*run, packing)[2] for packing in ("", "--sft-no-packing"))
    assert relative_error(packed, unpacked) < 1e-5


def trajectories(run, layouts):
    return [engines.trajectory(*run, each, steps=2) for each in layouts]


@pytest.mark.slow
def test_every_layout_equals_one_process(tmp_path):
    """The ranks also race to tokenize the file."""
    run = (*flags(tmp_path), "--train-epochs 1 --data-cache-path", tmp_path / "shared")
    layouts = [layout(), layout(tp=2, sp=True), layout(cp=2), layout(pp=2), "--use-megatron-fsdp", EVERYTHING]
    results = run_ranks(2, trajectories, run, layouts)[0]
    assert len(list((tmp_path / "shared").glob("*.conversations"))) == 1
    alone = engines.trajectory(*run, "--micro-batch-size 4", steps=2)
    for name, ours in zip(layouts, results, strict=True):
        assert ours.losses == pytest.approx(alone.losses, rel=1e-5), name
        assert relative_error(ours.gradients, alone.gradients) < 1e-5, name


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["", "--bf16 --fp8-format hybrid"])
def test_a_resumed_run_is_exact(precision, tmp_path, capsys):
    run = (*flags(tmp_path), precision, "--train-epochs 2.5 --lr-warmup-iters 1")
    train(*run, "--save", tmp_path / "whole", "--metrics-file", tmp_path / "metrics")
    train(*run, "--exit-interval 3 --save", tmp_path / "parts")
    train(*run, "--save", tmp_path / "parts")
    assert_identical(stored_state(tmp_path / "parts"), stored_state(tmp_path / "whole"))
    losses = [row["lm_loss"] for row in rows(tmp_path / "metrics")]
    assert losses[-1] < losses[0] - 0.5 and "training data" not in capsys.readouterr().out


def test_a_resume_notices_other_conversations_but_not_a_move(tmp_path):
    run = (*flags(tmp_path), "--train-iters 2 --save", tmp_path / "run", "--load", tmp_path / "run")
    train(*run, "--exit-interval 1")
    moved = (tmp_path / "chats.jsonl").rename(tmp_path / "moved.jsonl")
    assert not engines.build(*run, "--data-path", moved).streams.train_changed
    moved.write_text(moved.read_text().replace("stone", "river", 1))
    edited = engines.build(*run, "--data-path", moved)
    assert "the training data" in [change.text for change in edited.changes]
    assert "samples may come again" in edited.streams.summary()[-1]


def test_a_template_keeps_the_date_on_which_the_run_began(tmp_path, monkeypatch):
    def first_sample(day, *more):
        with monkeypatch.context() as patch:
            dates = SimpleNamespace(today=lambda: day, fromisoformat=datetime.date.fromisoformat)
            patch.setattr(splits, "datetime", SimpleNamespace(date=dates))
            if not (tmp_path / "run").exists():
                train(*run, *more, "--exit-interval 1")
            built = engines.build(*run, *more)
        assert not built.streams.train_changed
        return built.tokenizer.decode(built.streams.train.sample(0).tokens[0])

    run = (*flags(tmp_path, "{{ strftime_now('%d %b %Y') }}" + CHATML, count=8), "--train-iters 2")
    saved = "--save", tmp_path / "run", "--load", tmp_path / "run"
    began, later = datetime.date(2025, 3, 1), datetime.date(2025, 4, 2)
    first = first_sample(began, *saved, "--data-cache-path", tmp_path / "cache")
    assert first.startswith("01 Mar 2025")
    assert first_sample(later, *saved, "--data-cache-path", tmp_path / "other") == first
    assert first_sample(later, "--data-cache-path", tmp_path / "cache").startswith("02 Apr 2025")


def test_epochs_never_count_the_samples_of_other_data(tmp_path):
    run = (*flags(tmp_path), "--train-epochs 1")
    train(*run, "--save", tmp_path / "first")
    second = "--data-path", write(tmp_path / "other.jsonl", conversations(40, seed=1)), "--load", tmp_path / "first"
    with pytest.raises(ValueError, match=r"samples of other data.*--pretrained-checkpoint"):
        train(*run, *second, "--train-epochs 2")
    assert engines.build(*run, *second, "--finetune").progress.consumed_samples == 0
    longer = "--train-epochs 2 --override-opt-param-scheduler --load", tmp_path / "first"
    assert engines.build(*run, *longer).progress.consumed_samples > 0


def test_epochs_are_completed_after_the_batch_size_changes(tmp_path):
    run = (*flags(tmp_path, count=8), "--sft-no-packing --micro-batch-size 1 --train-epochs 1 --save", tmp_path / "run")
    train(*run, "--global-batch-size 3 --exit-interval 1")
    for _ in range(2):  # A relaunch of the finished run takes no further step.
        train(*run, "--global-batch-size 4 --load", tmp_path / "run", "--metrics-file", tmp_path / "metrics")
    assert [row["consumed_samples"] for row in rows(tmp_path / "metrics")] == [7, 11]


def test_validation_is_by_file_and_an_extension_trains_along(tmp_path):
    run = flags(tmp_path)[:3]
    files = [write(tmp_path / f"{name}.jsonl", conversations(8, seed)) for seed, name in enumerate("ab")]
    data = "--train-data-path", files[0], "--valid-data-path", *files
    extension = megafp8.Extension(losses={"penalty": lambda logits: 1e-3 * logits.logsumexp.square()})
    result = megafp8.train(config(*run, *data, "--train-epochs 1 --full-validation"), extension)
    (valid,) = [row for row in result.metrics if row["kind"] == "valid"]
    assert list(valid["sources"]) == [str(file) for file in files] and valid["penalty"] > 0


def test_the_export_keeps_a_template_from_a_file(tmp_path):
    (tmp_path / "own.jinja").write_text(CHATML)
    run = flags(tmp_path, STYLES["mistral"])
    train(*run, "--train-iters 1 --sft-chat-template", tmp_path / "own.jinja", "--save", tmp_path / "run")
    megafp8.cli.main(words("convert", tmp_path / "run", tmp_path / "export", "--to hf"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert tokenizer.apply_chat_template(turns("why"), tokenize=False) == "<|im_start|>user\nwhy<|im_end|>\n"
    ends = json.loads((tmp_path / "export/generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(ends) == ["</s>", "<|im_end|>"]
