"""Flags that do nothing in a run are listed, once."""

import contextlib

import pytest

from megafp8.cli import main
from megafp8.config.checks import checked
from megafp8.config.config import sections
from megafp8.config.flags import flag_fields
from megafp8.config.idle import cases
from megafp8.errors import UserError
from tests.runs import GPT, config

PLAN = "plan --model gpt2 --num-layers 1"
SAMPLES = "samples --mock-data --seq-length 4 --tokenizer-type NullTokenizer --vocab-size 9"


def notes(*flags, ranks=2):
    return checked(checked(config(GPT, *flags).replace(world_size=ranks))).notes


def test_a_run_whose_flags_all_act_has_no_note():
    assert notes() == ()


def test_one_note_names_each_flag_once_with_the_reasons_that_matter():
    (note,) = notes("--sequence-parallel --manual-gc --fsdp-double-buffer --manual-gc --num-workers 2")
    assert note.startswith("no effect here: --manual-gc, --num-workers; --fsdp-double-buffer (sharding works in")
    assert note.endswith("; --sequence-parallel (without tensor parallelism)")


@pytest.mark.parametrize(
    ("flag", "wakes_it"),
    [
        ("--sequence-parallel", "--tensor-model-parallel-size 2"),
        ("--tp-comm-overlap", "--tensor-model-parallel-size 2 --sequence-parallel"),
        ("--fp8-weight-cache-layers 1", "--fp8-format hybrid --fp8-weight-cache"),
        ("--num-virtual-stages-per-pipeline-rank 1", "--pipeline-model-parallel-size 2"),
        ("--num-distributed-optimizer-instances 1", "--use-distributed-optimizer"),
        ("--torch-fsdp2-no-reshard-after-forward", "--use-torch-fsdp2"),
        ("--num-query-groups 2", "--group-query-attention"),
        ("--rotary-base 500", "--use-rotary-position-embeddings"),
        ("--rope-scaling-factor 4", "--position-embedding-type rope --use-rope-scaling"),
        ("--add-qkv-bias", "--disable-bias-linear"),
        ("--apply-wd-to-qk-layernorm", "--qk-layernorm"),
        ("--hysteresis 1", "--fp16"),
        ("--loss-scale 8", "--fp16"),
        ("--grad-reduce-in-bf16", "--bf16"),
        ("--fp8-amax-history-len 4", "--fp8-format hybrid"),
        ("--fp8-margin 1", "--fp8-hybrid"),
        ("--num-layers-at-end-in-bf16 0", "--fp8-e4m3 --first-last-layers-bf16"),
        ("--recompute-method block", "--recompute-granularity full"),
        ("--recompute-modules mlp", "--recompute-activations"),
        ("--grad-reduce-method reduce-scatter", "--bf16 --grad-reduce-in-bf16"),
        ("--use-precision-aware-optimizer", "--exp-avg-dtype bf16"),
        ("--decoupled-min-lr 0", "--decoupled-lr 1"),
        ("--lr-wsd-decay-iters 2", "--lr-decay-style WSD"),
        ("--lr-warmup-init 1e-4", "--lr-warmup-iters 1"),
        ("--fim-rate 0.1", "--fim-data"),
        ("--fim-fragment-rate 0.1", "--fim-data --fim-split-sample <file>"),
        ("--no-data-sharding", "--dataloader-type cyclic"),
        ("--tiktoken-pattern v1", "--tokenizer-type TikTokenizer"),
        ("--save-interval 5", "--save folder"),
        ("--exit-on-missing-checkpoint", "--load folder"),
        ("--distributed-backend nccl", "--device cuda"),
        ("--eval-interval 5", "--eval-iters 1"),
        ("--wandb-exp-name run", "--wandb-project project"),
        ("--profile-step-end 20", "--profile"),
    ],
)
def test_a_flag_is_listed_until_the_one_it_needs_is_given(flag, wakes_it):
    assert f"no effect here: {flag.split()[0]} (" in notes(flag)[0]
    assert notes(flag, wakes_it) == ()


@pytest.mark.parametrize(
    ("flag", "voids_it"),
    [
        ("--fp8-amax-compute-algo max --fp8-hybrid", "--fp8-recipe tensorwise"),
        ("--initial-loss-scale 8 --fp16", "--loss-scale 4"),
        ("--reset-position-ids", "--position-embedding-type rope"),
        ("--no-bias-gelu-fusion", "--swiglu"),
        ("--min-lr 1e-5", "--lr-decay-style constant"),
        ("--split 9,1", "--mock-data"),
        ("--save folder", "--skip-train"),
        ("--log-memory-to-tensorboard --tensorboard-dir folder --device cuda", "--device cpu"),
        ("--vocab-size 9", "--tokenizer-type Llama2Tokenizer"),
        ("--use-megatron-fsdp", "--tensor-model-parallel-size 2"),
        ("--use-megatron-fsdp", "--data-parallel-sharding-strategy no_shard"),
        ("--use-megatron-fsdp", "--num-distributed-optimizer-instances 2"),
        ("--data-parallel-sharding-strategy optim", "--data-parallel-sharding-strategy zero3"),
        ("--num-distributed-optimizer-instances 1 --use-torch-fsdp2", "--num-distributed-optimizer-instances 3"),
        ("--num-distributed-optimizer-instances 1 --use-torch-fsdp2", "--num-distributed-optimizer-instances 0"),
        ("--optimizer-offload-fraction 0 --optimizer-cpu-offload", "--optimizer-offload-fraction 0.5"),
        ("--fixed-validation --eval-iters 1", "--full-validation"),
        ("--fp8-weight-cache --fp8-hybrid", "--offload weights"),
        ("--use-distributed-optimizer", "--tensor-model-parallel-size 2"),
        ("--recompute-modules mlp --recompute-activations", "--recompute-modules mlp layernorm"),
    ],
)
def test_a_flag_is_listed_once_another_voids_it(flag, voids_it):
    assert notes(flag) == ()
    assert f"no effect here: {flag.split()[0]} " in notes(flag, voids_it)[0]


@pytest.mark.parametrize(
    ("flag", "wakes_it"),
    [
        ("--eval-interval 0", "--eval-iters 1"),
        ("--eval-interval -1 --eval-iters -1", "--full-validation"),
        ("--fp8-recipe mxfp8", "--fp8-format e4m3"),
        ("--fp8-amax-history-len 0", "--fp8-hybrid --fp8-recipe delayed"),
        ("--num-query-groups 0", "--group-query-attention"),
        ("--rotary-base 0", "--position-embedding-type rope"),
        ("--recompute-num-layers 0", "--recompute-granularity full"),
        ("--recompute-modules other", "--recompute-activations"),
        ("--num-layers-per-virtual-pipeline-stage 0", "--pipeline-model-parallel-size 2"),
        ("--tiktoken-pattern v3", "--tokenizer-type TikTokenizer"),
        ("--lr-wsd-decay-samples 0", "--lr-decay-style WSD"),
    ],
)
def test_a_flag_without_work_may_have_any_value(flag, wakes_it):
    name = flag.split()[0]
    assert f"no effect here: {name} (" in notes(flag)[0]
    assert config(GPT, flag).flags() == config(GPT).flags()
    with pytest.raises(UserError, match=f"argument {name}"):
        config(GPT, flag, wakes_it)


@pytest.mark.parametrize(
    "flags",
    [
        "--check-weight-hash-across-dp-replicas-interval 0",
        "--grad-reduce-method ring --bf16 --grad-reduce-in-bf16",
        "--rotary-base 0 --model owner/name",
        "--rotary-base 500,000 --use-checkpoint-args --load folder",
        "--rope-scaling-factor 0.5 --position-embedding-type rope --pretrained-checkpoint folder",
    ],
)
def test_a_bad_value_is_refused_if_its_flag_may_yet_have_work(flags):
    with pytest.raises(UserError, match=f"argument {flags.split()[0]}"):
        config(GPT, flags)


@pytest.mark.parametrize(
    ("words", "in_a_file", "wakes_it"),
    [
        ("--muon-nesterov true", "2", "--optimizer muon"),
        ("--muon-momentum", "true", "--optimizer muon"),
        ("--muon-momentum 0.9 0.95", "[0.9, 0.95]", "--optimizer dist_muon"),
        ("--muon-num-ns-steps 5000", "5000", "--optimizer muon"),
        ("--muon-scale-mode=other", "other", "--optimizer muon"),
        ("--yarn-beta-fast 0", "0", "--position-embedding-type yarn"),
        ("--mscale -1", "none", "--position-embedding-type yarn"),
        ("--moe-router-topk", "true", "--num-experts 4"),
        ("--moe-router-topk 99", "99", "--num-experts 4"),
        ("--moe-layer-freq 1 2", "true", "--num-experts 4"),
        ("--recompute-modules other", "other", "--recompute-activations"),
    ],
)
def test_a_flag_that_is_older_than_its_feature_takes_any_words_while_that_is_off(words, in_a_file, wakes_it, tmp_path):
    name, run = words.replace("=", " ").split()[0], "--position-embedding-type rope --load folder"
    (file := tmp_path / "flags.yaml").write_text(f"{name[2:]}: {in_a_file}\n")
    for given, problem in (words, f"{name}|No flag takes"), (f"--config {file}", "flags.yaml, line 1"):
        assert f"no effect here: {name} (" in notes(given, run)[0]
        assert config(GPT, given, run).flags() == config(GPT, run).flags()
        with pytest.raises(UserError, match=problem):
            config(GPT, given, run, wakes_it)


@pytest.mark.parametrize("name", ["--moe-grouped-gemm", "--moe-router-dtype", "--muon-use-syrk"])
@pytest.mark.parametrize("value", ["", "true", "1 2"])
def test_so_does_one_of_its_family_that_never_has_work(name, value, tmp_path):
    (file := tmp_path / "flags.yaml").write_text(f"{name[2:]}: {value or 'true'}\n")
    for given in f"{name} {value}", f"--config {file}":
        assert f"no effect here: {name}" in notes(given)[0]


def test_the_last_use_of_such_a_flag_counts():
    assert config(GPT, "--optimizer muon --muon-momentum 2 --muon-momentum 0.5").muon.muon_momentum == 0.5
    with pytest.raises(UserError, match="argument --muon-momentum: must be below 1"):
        config(GPT, "--optimizer muon --muon-momentum 0.5 --muon-momentum 2")


def test_muons_mode_of_tensor_parallelism_may_have_any_value_without_that():
    assert "--muon-tp-mode (without tensor parallelism)" in notes("--optimizer muon --muon-tp-mode other")[0]


@pytest.mark.parametrize("flag", ["--eval-iters", "--save-interval", "--exit-interval", "--loss-scale"])
@pytest.mark.parametrize("value", [0, -1])
def test_zero_or_less_turns_it_off(flag, value):
    run = f"{GPT} --save folder --fp16"
    assert config(run, flag, 7, flag, value).flags() == config(run).flags() != config(run, flag, 7).flags()


def test_an_idle_length_may_be_in_the_other_unit():
    assert notes("--lr-wsd-decay-samples 8") == ("no effect here: --lr-wsd-decay-samples (without WSD)",)


def test_the_words_that_a_repeated_list_or_path_drops_are_named():
    (note,) = notes("--data-path a b c --load x --data-path b --load y --lr 1")
    assert note == "no effect here: --data-path a c, --load x (the flag is given again, and only the last counts)"
    assert notes("--data-path a --data-path a b --load x --load x") == ()


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("merge --input a --input b --output-prefix c", "--input a (the flag is given again"),
        ("train-tokenizer --input a --input b --output c", "--input a (the flag is given again"),
        ("preprocess --input a --json-keys b --json-keys c --output-prefix d", "--json-keys b (the flag is given"),
        ("generate ./a --temperature 0 --top-k 3", "--top-k (with --temperature 0)"),
        ("generate ./a --tokenizer-model b", "--tokenizer-model (with GPT2BPETokenizer)"),
        ("generate ./a --null-tokenizer-pad-id 0", "--null-tokenizer-pad-id (only training masks padding)"),
        ("audit ./a --data-path b --tokenizer-type NullTokenizer", "--tokenizer-type (without --input)"),
        ("convert ./a b --no-tokenizer --vocab-file c", "--vocab-file (with --no-tokenizer)"),
        (f"{SAMPLES} --manual-gc", "--manual-gc"),
        ("inspect d.idx --tensors --ckpt-step 1", "--tensors, --ckpt-step (for a dataset)"),
        (f"{PLAN} --fsdp-double-buffer", "--fsdp-double-buffer (sharding works in one way"),
        (f"{PLAN} --use-distributed-optimizer --vocab-size 9", "--use-distributed-optimizer (with one copy"),
        (f"{PLAN} --recompute-activations --recompute-modules layernorm", "--recompute-modules layernorm (norms"),
        (f"{PLAN} --moe-router-topk 3", "--moe-router-topk (without --num-experts)"),
        (f"{SAMPLES} --fim-rate 1", "--fim-rate (without --fim-data)"),
        ("doctor --device cpu --timeout-seconds 9", "--timeout-seconds (one process has no network"),
    ],
)
def test_the_other_commands_name_their_idle_flags(command, named, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d.idx").touch()
    with contextlib.suppress(SystemExit):  # The note comes before the files are read.
        main(command.split())
    assert f"No effect here: {named}" in capsys.readouterr().err


def test_the_document_mask_holds_where_megatron_would_drop_it():
    kept, _ = notes("--reset-attention-mask --no-create-attention-mask-in-dataloader")
    assert kept.startswith("--reset-attention-mask holds")


def test_every_case_names_real_fields():
    names = {field.name for section in sections().values() for field in flag_fields(section)}
    assert {name for _, _, fields in cases(config(GPT)) for name in fields.split()} <= names
