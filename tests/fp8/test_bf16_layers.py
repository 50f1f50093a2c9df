"""`--bf16-layers` keeps the linear layers that it names out of FP8, and no others."""

import json

import pytest
import torch

from megafp8.engine.layer_statistics import LayerStatistics
from megafp8.engine.memory import cache_bytes
from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from megafp8.training.logs.summary import summary
from tests import engines
from tests.checkpoint.models import assert_same_logits, command, random_model
from tests.formats.huggingface.test_fp8 import DIVISIBLE, decoded_by_transformers, stored_tensors
from tests.planner.plans import SMALL, planned
from tests.ranks import run_ranks
from tests.runs import EVERYTHING, GPT, LLAMA, assert_identical, layout, relative_error, rows, stored_state, train
from tests.strict import strict_transfers

FP8 = "--bf16 --fp8-format hybrid"
SOME = "--bf16-layers 0.qkv 0.down 1.attention_out 1.up"  # Each sublayer has one layer of each kind.
IN_FP8 = ["layers.0.attention_out", "layers.0.mlp_in", "layers.1.qkv", "layers.1.down"]


def gradients(*flags):
    run = engines.build(*flags)
    return engines.gradients(run, engines.step(run, apply=False))


@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["gpt", "llama"])
def test_naming_every_layer_gives_the_bits_of_bf16(model, corpus):
    assert_identical(gradients(model, corpus, FP8, "--bf16-layers layers"), gradients(model, corpus, "--bf16"))


def test_naming_a_block_does_what_first_last_layers_does(corpus):
    flags = LLAMA, corpus, FP8, "--no-fp8-activations"
    outer = gradients(*flags, "--first-last-layers-bf16 --num-layers-at-start-in-bf16 0")
    assert_identical(gradients(*flags, r"--bf16-layers ^layers\.1\."), outer)


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed", "blockwise"])
def test_only_the_other_layers_are_cast_and_cached(recipe, corpus):
    run = engines.build(LLAMA, corpus, FP8, SOME, "--fp8-weight-cache --fp8-recipe", recipe)
    model = run.engine.model
    statistics = LayerStatistics(run.engine)
    with run.engine.observed_by(statistics):
        ours = engines.gradients(run, engines.step(run, apply=False))
    assert {cast.layer for cast in statistics.collect().casts} == set(IN_FP8)
    assert cache_bytes(run.engine) == sum(model.linears[name].weight.numel for name in IN_FP8)
    assert "4 of the linear layers kept out of FP8" in summary(run)
    exact, all_fp8 = gradients(LLAMA, corpus, "--bf16"), gradients(LLAMA, corpus, FP8, "--fp8-recipe", recipe)
    assert 0 < relative_error(ours, exact) < 0.9 * relative_error(all_fp8, exact)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("layers.2", r"layers.2 matches no linear layer.*layers.N.qkv, layers.N.attention_out, .*layers.N.up.weight"),
        ("norm", "--bf16-layers norm matches no linear layer"),
        ("*down", r"--bf16-layers \*down is no regular expression"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(pattern, message, corpus):
    for attempt in train, planned:
        with pytest.raises(UserError, match=message):
            attempt(LLAMA, corpus, FP8, "--bf16-layers down", pattern)


def strict_gradients(*flags):
    with strict_transfers():
        return gradients(*flags)


@pytest.mark.slow
def test_layouts_agree(corpus):
    """In FP32 around the casts, so that layouts round alike. A layer cast by mistake would differ by over 0.02."""
    flags = LLAMA, corpus, "--fp8-format hybrid", SOME
    alone = gradients(*flags)
    for sharded in "--use-megatron-fsdp", f"--use-megatron-fsdp {EVERYTHING}", layout(pp=2):
        assert relative_error(run_ranks(2, strict_gradients, *flags, sharded)[0], alone) < 1e-5
    overlapped = f"{layout(tp=2, sp=True)} --tp-comm-overlap"
    ours, exact = run_ranks(2, strict_gradients, *flags, overlapped)[0], gradients(LLAMA, corpus)
    assert relative_error(ours, exact) == pytest.approx(relative_error(alone, exact), rel=0.15)  # Shards' own scales.


def test_delayed_scaling_resumes_exactly_and_with_other_layers_named(corpus, tmp_path):
    flags = LLAMA, corpus, FP8, "--fp8-amax-history-len 3 --fp8-amax-compute-algo max"
    train(*flags, SOME, "--save-interval 2 --save", tmp_path / "whole")
    resume = "--ckpt-step 2 --load", tmp_path / "whole"
    train(*flags, SOME, *resume, "--save", tmp_path / "resumed")
    assert_identical(stored_state(tmp_path / "resumed"), stored_state(tmp_path / "whole"))

    saved = open_checkpoint(str(tmp_path / "whole"), 2)
    history = engines.build(*flags, *resume, "--bf16-layers 1.qkv").engine.model.fp8.history
    assert not history.primed and "layers.1.qkv.input" not in history.sites
    assert torch.equal(history.past[history.sites["layers.1.down.input"]], saved.amax_history("layers.1.down.input"))
    assert not history.past[history.sites["layers.0.qkv.input"]].any()
    assert engines.build(*flags, *resume, SOME, "1.qkv").engine.model.fp8.history.primed


def test_the_planner_counts_their_memory_and_their_time(corpus, tmp_path):
    flags = LLAMA, corpus, FP8, SOME, "--fp8-weight-cache"
    train(*flags, "--metrics-file", tmp_path / "metrics")
    assert planned(*flags, "--gpus 1")["peak_bytes"] == pytest.approx(
        rows(tmp_path / "metrics", "memory")[0]["peak_bytes"], rel=0.01
    )
    wide = SMALL, "--hidden-size 4096 --ffn-hidden-size 11008 --gpus 1"
    bf16, named, half, fp8 = (
        planned(*wide, more)["estimated_tokens_per_second"]
        for more in ("--bf16", f"{FP8} --bf16-layers layers", f"{FP8} --bf16-layers layers.[01]", FP8)
    )
    assert named == pytest.approx(bf16) and 1 / half == pytest.approx((1 / bf16 + 1 / fp8) / 2, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [DIVISIBLE, {}], ids=["blocks", "rows"])
def test_an_fp8_export_leaves_them_in_bf16(sizes, tmp_path):
    original = random_model("Llama", **sizes)
    original.save_pretrained(tmp_path / "source")
    command("convert", tmp_path / "source", tmp_path / "fp8", "--dtype fp8 --bf16-layers layers.0.k layers.0.down")
    stored = stored_tensors(tmp_path / "fp8")
    kept = [key for key, tensor in stored.items() if key.endswith("proj.weight") and tensor.dtype == torch.bfloat16]
    assert sorted(key.split(".")[-2] for key in kept) == ["down_proj", "k_proj", "q_proj", "v_proj"]
    theirs = decoded_by_transformers(tmp_path / "fp8")
    assert all(torch.equal(theirs.state_dict()[key], original.state_dict()[key].bfloat16().float()) for key in kept)
    assert_same_logits(tmp_path / "fp8", theirs)


def test_an_fp8_export_follows_the_run_unless_told_otherwise(corpus, tmp_path):
    train(LLAMA, corpus, FP8, "--bf16-layers 1.down --train-iters 1 --save", tmp_path / "run")

    def ignored(name, *flags):
        command("convert", tmp_path / "run", tmp_path / name, "--dtype fp8 --no-tokenizer", *flags)
        return json.loads((tmp_path / name / "config.json").read_text())["quantization_config"]["ignore"]

    assert ignored("as-run") == ["lm_head", "model.layers.1.mlp.down_proj"]
    assert ignored("none", "--bf16-layers") == ["lm_head"]
    with pytest.raises(SystemExit):
        ignored("all", "--bf16-layers layers")
