"""`convert --to megatron` writes Megatron's own keys and tensors, and nothing is lost on the way back."""

import csv
import re
import shlex
from unittest.mock import Mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

import megafp8
from megafp8.checkpoint import lazy
from megafp8.config import Config
from megafp8.config.flags import spelling
from megafp8.formats.detect import open_checkpoint
from megafp8.formats.megatron import reader
from megafp8.formats.megatron.export_flags import NOT_CARRIED, command_line, model_flags, run_flags
from tests.checkpoint.models import TOKENS, assert_same_logits, command, random_model, refusal
from tests.formats.megatron.test_args import with_args
from tests.runs import GPT, LLAMA, ROOT, assert_identical, config, layout, stored_state, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")  # Torch warns when it loads in one process.


def exported(capsys, source, dest, *flags):
    """The words that it prints for Megatron, and its notes."""
    capsys.readouterr()
    command("convert", source, dest, "--to megatron", *flags)
    _, words, *notes = capsys.readouterr().out.splitlines()
    return shlex.split(words), " ".join(notes)


def read_with_torch(folder):
    """Every tensor, and the names of the other entries."""
    (step,) = folder.glob("*/")
    entries = dcp.FileSystemReader(step).read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if hasattr(entry, "size")
    }
    dcp.load(tensors, checkpoint_id=step, no_dist=True, planner=dcp.DefaultLoadPlanner(flatten_state_dict=False))
    return tensors, entries.keys() - tensors.keys()


def common_state(folder):
    return torch.load(next(folder.glob("*/common.pt")), weights_only=False)


@pytest.mark.parametrize(
    ("source", "golden_name"),
    [
        ("gpt/torch_dist", "gpt/torch_dist"),
        ("llama/torch_dist", "llama/torch_dist"),
        ("llama_muon/torch_dist", "llama_muon/torch_dist"),
        ("llama_distopt/torch_dist_fully_reshardable", "llama_distopt/torch_dist_fully_reshardable"),
        *((f"{model}/{form}", f"{model}/torch_dist") for model in ("gpt", "llama") for form in ("legacy", "hf")),
    ],
)
def test_the_keys_and_tensors_are_the_goldens(source, golden_name, golden, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(lazy, "CHUNK", 100)
    exported(capsys, golden / "ckpt" / source, tmp_path / "out", "--max-shard-gb 1e-5")
    (ours, our_others), (theirs, their_others) = map(read_with_torch, (tmp_path / "out", golden / "ckpt" / golden_name))
    if source != golden_name:
        theirs = {key: tensor for key, tensor in theirs.items() if not key.startswith("optimizer.")}
    assert_identical(ours, theirs)
    assert {key: each.dtype for key, each in ours.items()} == {key: each.dtype for key, each in theirs.items()}
    wanted = {key for key in their_others if not key.startswith(("rng_state", "rerun_state"))}
    assert our_others == wanted | {"decoder.final_layernorm._extra_state/shard_0_1"}  # Transformer Engine wants that.
    assert len(list((tmp_path / "out").glob("*/*.distcp"))) > 5


@pytest.mark.parametrize("name", ["llama/torch_dist", "llama_distopt/torch_dist_fully_reshardable"])
def test_the_run_s_state_is_the_golden_s(name, golden, tmp_path, capsys, monkeypatch):
    reading = Mock(wraps=reader.saved_progress)  # Torch cannot load the golden's without Megatron's classes.
    monkeypatch.setattr(reader, "saved_progress", reading)
    exported(capsys, golden / "ckpt" / name, tmp_path / "out")
    ours, theirs = common_state(tmp_path / "out"), reading.call_args.args[2]
    for key in "iteration", "checkpoint_version", "opt_param_scheduler":
        assert ours[key] == theirs[key]
    assert ours["content_metadata"].items() <= theirs["content_metadata"].items()
    assert ours["optimizer"].keys() == theirs["optimizer"].keys()
    for key in "num_layers", "hidden_size", "num_attention_heads", "consumed_train_samples", "consumed_valid_samples":
        assert getattr(ours["args"], key) == getattr(theirs["args"], key)
    our_groups, their_groups = (
        each["optimizer"].get("optimizer", each["optimizer"])["param_groups"] for each in (ours, theirs)
    )
    for our_group, their_group in zip(our_groups, their_groups, strict=True):
        shared = our_group.keys() - {"bias_correction"} - ({"step"} - their_group.keys())
        assert {key: our_group[key] for key in shared} == {key: their_group[key] for key in shared}


RUNS = {
    "gpt in fp32": f"{GPT} --qk-layernorm --apply-layernorm-1p --lr-decay-iters 4 --lr-warmup-iters 1",
    "squared relu": f"{GPT} --squared-relu --position-embedding-type none --window-size 5,0 --bf16",
    "llama in fp8": f"{LLAMA} --bf16 --fp8-format hybrid --use-distributed-optimizer --decoupled-lr 1e-2",
    "fp16": f"{LLAMA} --fp16 --loss-scale-window 3 --initial-loss-scale 64 --rotary-interleaved --use-rope-scaling",
    "wsd": f"{LLAMA} --add-qkv-bias --lr-decay-style WSD --lr-wsd-decay-iters 3 --lr-warmup-fraction 0.1 "
    "--weight-decay-incr-style cosine --start-weight-decay 0 --end-weight-decay 0.3 --adam-beta2 0.9",
    "growing batch": f"{LLAMA} --step-batch-size-schedule 0:2 32:4 --lr-decay-style WSD --lr-wsd-decay-iters 2",
    "yarn, by layer": f"{LLAMA} --position-embedding-type yarn --rotary-scaling-factor 4 --mscale 0.5 --no-rope-freq 2 "
    "--no-yarn-correction-range-round-to-int --num-layers 3 --window-size 3,0 --window-attn-skip-freq [0,1,1] --bf16 "
    "--fp32-residual-connection",
    "muon": f"{GPT} --optimizer muon --muon-nesterov --muon-no-split-qkv --muon-momentum 0.8 --decoupled-lr 1e-2",
    "muon in bf16": f"{LLAMA} --bf16 --optimizer dist_muon",
    "skipped steps": f"{LLAMA} --iterations-to-skip 1 3",
}


@pytest.mark.parametrize("name", RUNS)
def test_out_and_back_in_a_run_ends_on_the_same_bits(name, corpus, tmp_path, capsys):
    """Under its own flags, and under those that were printed for Megatron."""
    train(RUNS[name], corpus, "--save-interval 2 --save", tmp_path / "run")
    printed, _ = exported(capsys, tmp_path / "run", tmp_path / "out", "--ckpt-step 2")
    assert_identical(stored_state(tmp_path / "out"), stored_state(tmp_path / "run", 2))
    assert open_checkpoint(str(tmp_path / "out")).notes == ()
    train(RUNS[name], corpus, "--load", tmp_path / "out", "--save", tmp_path / "own")
    megafp8.train(Config.from_args([*printed, "--device", "cpu", "--save", tmp_path / "printed"]))
    for folder in "own", "printed":
        assert_identical(stored_state(tmp_path / folder), stored_state(tmp_path / "run"))
    again, _ = exported(capsys, tmp_path / "out", tmp_path / "again")
    assert set(again) >= set(printed[:-1])  # The last word is its folder.
    assert_identical(read_with_torch(tmp_path / "again")[0], read_with_torch(tmp_path / "out")[0])


@pytest.mark.slow
def test_from_shards_with_fp8_moments_and_with_rounded_weights(corpus, tmp_path, capsys):
    narrow = "--bf16 --use-precision-aware-optimizer --exp-avg-dtype fp8 --exp-avg-sq-dtype bf16"
    train(LLAMA, corpus, narrow, layout(tp=2, sharded=True), "--save", tmp_path / "run", ranks=4)
    exported(capsys, tmp_path / "run", tmp_path / "out", "--dtype bf16")
    tensors, state = read_with_torch(tmp_path / "out")[0], stored_state(tmp_path / "run")
    assert {tensor.dtype for key, tensor in tensors.items() if "optimizer" not in key} == {torch.bfloat16}
    assert torch.equal(tensors["optimizer.state.param.output_layer.weight"], state["output.weight"])
    rounded = {name: each if "/" in name else each.bfloat16().float() for name, each in state.items()}
    assert_identical(stored_state(tmp_path / "out"), rounded)
    assert open_checkpoint(str(tmp_path / "out")).verify()


@pytest.mark.parametrize("family", ["GPT2", "Llama", "Mistral", "Qwen2", "Qwen3"])
def test_a_published_model_becomes_a_release(family, tmp_path, capsys):
    model = random_model(family)
    model.save_pretrained(tmp_path / "hf")
    printed, _ = exported(capsys, tmp_path / "hf", tmp_path / "out")
    assert (tmp_path / "out/latest_checkpointed_iteration.txt").read_text() == "release"
    assert_same_logits(tmp_path / "out", model, TOKENS)
    described, stored = Config.from_args(printed), open_checkpoint(str(tmp_path / "hf")).model
    assert model_flags(described.replace(vocabulary=described.tokenizer.padded_vocab_size).model) == model_flags(stored)


def test_every_flag_that_can_be_printed_is_megatron_s(golden):
    """A new flag of ours must be carried, left out or named as lost."""
    with open(golden.parent / "flags.tsv") as file:
        theirs = {
            name for row in csv.reader(file, delimiter="\t") for name in (row[0], *row[1].replace(",", " ").split())
        }
    every = dict.fromkeys(Config.from_values({}).flags(), 3) | {"fp8_format": "e4m3", "step_batch_size_schedule": "0:4"}
    printed = run_flags(every) | model_flags(config(LLAMA).model) | model_flags(config(GPT, "--num-experts 2").model)
    assert len(printed) > 50
    assert [name for name in printed if spelling(name) not in theirs] == []
    assert not printed.keys() & NOT_CARRIED


def test_a_checkpoint_without_its_run_s_flags_comes_back(tmp_path, capsys):
    source = ROOT / "tests/checkpoint/version_1"
    _, notes = exported(capsys, source, tmp_path / "out")
    assert "batch, data, seed, dropout and precision" in notes
    assert_identical(stored_state(tmp_path / "out"), stored_state(source))
    ours, theirs = (open_checkpoint(str(each)).progress for each in (tmp_path / "out", source))
    assert (ours.consumed, ours.extras["schedule"]) == (theirs.consumed, theirs.extras["schedule"])


def test_saved_arguments_become_the_flags_that_gave_them(golden, tmp_path, capsys):
    values = dict(phase_transition_iterations=[2, 7], dataloader_type="cyclic", data_sharding=False)
    printed, notes = exported(capsys, with_args(golden, tmp_path / "source", **values), tmp_path / "out")
    assert "--phase-transition-iterations 2,7 --dataloader-type cyclic --no-data-sharding" in " ".join(printed)
    assert "only at the data-parallel size" in notes


def test_a_file_of_datasets_gets_the_default_split():
    assert run_flags({"data_args_path": "blend"})["split"] == "969,30,1"
    assert run_flags({"data_args_path": "blend", "split": "9,1"})["split"] == "9,1"


IN_SAMPLES = LLAMA.replace("--train-iters 4", "--train-samples 24")


@pytest.mark.parametrize(
    ("launches", "ends"),
    [
        ([f"{LLAMA} --rampup-batch-size 2 2 4"], (3, 4)),  # 2 + 2 + 4 + 4 samples.
        ([f"{IN_SAMPLES} --exit-interval 2", f"{IN_SAMPLES} --global-batch-size 8"], (3, 4)),  # 4 + 4 + 8 + 8.
        ([LLAMA, f"{LLAMA} --train-iters 6 --use-checkpoint-opt-param-scheduler"], (4, 6)),
        ([f"{LLAMA} --exit-interval 2", f"{LLAMA} --global-batch-size 8"], None),
        ([f"{IN_SAMPLES} --step-batch-size-schedule 0:2 48:4"], None),
    ],
    ids=["ramp-up", "larger batch", "past its schedule", "larger batch in steps", "step schedule"],
)
def test_a_note_says_if_megatron_would_end_at_another_step(launches, ends, corpus, tmp_path, capsys):
    for launch in launches:
        train(launch, corpus, "--save", tmp_path / "run", "--load", tmp_path / "run")
    _, notes = exported(capsys, tmp_path / "run", tmp_path / "out")
    found = re.search(r"Megatron will end at step (\d+), where this run would end at step (\d+)", notes)
    assert (found and tuple(map(int, found.groups()))) == ends


def test_a_path_with_a_space_is_one_word():
    assert (
        command_line({"data_path": [0.5, "my data"], "bf16": True, "fp16": False}) == "--data-path 0.5 'my data' --bf16"
    )


@pytest.mark.parametrize(
    ("trained", "converted", "why"),
    [
        ("--no-save-optim", "", "saved without it"),
        ("--freeze embedding", "", "frozen"),
        ("", "--no-load-optim", "--no-load"),
        ("--no-save-optim --z-loss-coeff 1e-4", "", "--z-loss-coeff, which Megatron will not repeat"),
    ],
)
def test_without_the_optimizer_the_place_in_the_data_is_kept(trained, converted, why, corpus, tmp_path, capsys):
    train(LLAMA, corpus, trained, "--save", tmp_path / "run")
    printed, notes = exported(capsys, tmp_path / "run", tmp_path / "out", converted)
    assert "--no-load-optim" in printed and "z-loss" not in printed and why in notes
    assert ("--freeze, which Megatron will not repeat" in notes) == ("freeze" in trained)
    assert not any(key.startswith("optimizer") for key in read_with_torch(tmp_path / "out")[0])
    progress = open_checkpoint(str(tmp_path / "out")).progress
    assert (progress.iteration, progress.consumed_samples, progress.trained_samples) == (4, 16, 16)


def test_flags_choose_the_optimizer_s_form_and_its_betas(corpus, tmp_path, capsys):
    train(LLAMA, corpus, "--bf16 --adam-beta1 0.8 --save", tmp_path / "run")
    for flag, masters in ("", "fp32_param"), ("--use-distributed-optimizer", "param"):
        printed, _ = exported(capsys, tmp_path / "run", tmp_path / masters, flag, "--adam-beta2 0.5")
        assert ("--use-distributed-optimizer" in printed) == bool(flag)
        assert f"optimizer.state.{masters}.output_layer.weight" in read_with_torch(tmp_path / masters)[0]
        assert common_state(tmp_path / masters)["optimizer"]["optimizer"]["param_groups"][0]["betas"] == (0.8, 0.5)


def test_flags_turn_the_distributed_optimizer_off_and_replace_the_rest_of_adam(corpus, tmp_path, capsys):
    train(LLAMA, corpus, "--use-distributed-optimizer --save", tmp_path / "run")
    flags = "--no-use-distributed-optimizer --adam-beta1 0.7 --adam-eps 1e-3"
    printed, _ = exported(capsys, tmp_path / "run", tmp_path / "out", flags)
    assert "--use-distributed-optimizer" not in printed
    assert not any(key.startswith("optimizer.state.param") for key in read_with_torch(tmp_path / "out")[0])
    group = common_state(tmp_path / "out")["optimizer"]["param_groups"][0]
    assert (group["betas"], group["eps"]) == ((0.7, 0.999), 1e-3)


@pytest.mark.parametrize(
    ("trained", "converted", "named"),
    [
        ("--use-rope-scaling --rope-scaling-original-context 64", "", "--rope-scaling-original-context 64"),
        ("--position-embedding-type yarn --rotary-interleaved", "", "--rotary-interleaved"),
        ("--rotary-base 100.5", "", "--rotary-base 100.5"),
        ("", "--dtype fp8", "--dtype fp8 is for --to hf"),
        ("--init-method-std 1e5 --train-iters 1 --lr 0", "--dtype fp16", "overflows"),
    ],
)
def test_a_refusal_leaves_nothing(trained, converted, named, corpus, tmp_path, capsys):
    train(LLAMA, corpus, trained, "--save", tmp_path / "run")
    assert named in refusal(capsys, "convert", tmp_path / "run", tmp_path / "out", "--to megatron", converted)
    assert not (tmp_path / "out").exists()
