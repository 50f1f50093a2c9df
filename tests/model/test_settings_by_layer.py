"""YaRN, and windows and RoPE in only some layers: under layouts, in the planner, and as a long-context stage."""

import json

import pytest
import torch

from megafp8.formats.detect import open_checkpoint
from megafp8.hardware import GPUS
from megafp8.model.outline import flops_per_token
from megafp8.model.rope import rope_table
from megafp8.planner.dry_run.step import dry_run
from megafp8.planner.estimate import estimate
from megafp8.planner.parts import Parts
from tests import engines
from tests.checkpoint.models import (
    NULL,
    RUN,
    assert_same_logits,
    command,
    load_with_transformers,
    random_model,
    refusal,
)
from tests.extension import zoo
from tests.parallel.test_layouts import assert_same_numbers, strict_trajectories
from tests.planner.plans import SMALL, settled
from tests.ranks import run_ranks
from tests.runs import LLAMA, assert_identical, config, layout, rows, stored_state, train

YARN = "--position-embedding-type yarn --rotary-scaling-factor 4 --yarn-original-max-position-embeddings 8"
BY_LAYER = "--num-layers 4 --window-size 3,0 --window-attn-skip-freq [0,1,1,1] --no-rope-freq 3"
LONG_TOKENS = torch.randint(67, (2, 64), generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [layout(pp=2, virtual=2, cp=2), f"{layout(tp=2, sp=True)} --use-megatron-fsdp"])
def test_each_layer_keeps_its_settings_in_any_layout(flags, corpus):
    runs = [(LLAMA, YARN, BY_LAYER, corpus, "--reset-attention-mask --adam-eps 1e-4", each) for each in ("", zoo.FLAG)]
    found = run_ranks(4, strict_trajectories, *((*run, flags, "--recompute-granularity full") for run in runs))[0]
    for ours, run in zip(found, runs, strict=True):
        assert_same_numbers(ours, engines.trajectory(*run))


def megatron_s_table():
    from benchmarks.megatron_peer import pretend_to_be_a_gpu

    pretend_to_be_a_gpu()
    from megatron.core.models.common.embeddings import YarnRotaryEmbedding

    settings = dict(scaling_factor=4.0, original_max_position_embeddings=8, mscale=0.0, mscale_all_dim=2.0)
    angles, magnitude = YarnRotaryEmbedding(32, use_cpu_initialization=True, beta_slow=0.1, **settings).get_emb(32)
    return magnitude * torch.cat([angles[:, 0, 0, :16].cos(), angles[:, 0, 0, :16].sin()], dim=1)


@pytest.mark.slow
def test_yarn_is_megatron_s_where_transformers_has_no_such_setting():
    model = config(LLAMA, YARN, "--kv-channels 32 --mscale 0 --mscale-all-dim 2 --yarn-beta-slow 0.1").model
    (theirs,) = run_ranks(1, megatron_s_table)
    torch.testing.assert_close(rope_table(model, range(32), torch.device("cpu")), theirs, rtol=0, atol=1e-5)


def test_flops_count_only_the_scores_in_each_layer_s_window():
    length, q_width = 1024, 32
    full, mixed = (config(LLAMA, BY_LAYER, "--seq-length", length, f"--window-size={left},0") for left in (-1, 99))
    hidden = torch.ones(length, length).tril(-100).sum().item()  # Scores that one window leaves out.
    # Two products, of two FLOPs a channel, and twice that again backwards. The diagonals count half on both sides.
    saved = 3 * 12 * q_width * (hidden - (length - 100) / 2) / length
    assert flops_per_token(full) - flops_per_token(mixed) == pytest.approx(saved)


def test_the_planner_prices_each_layer_as_it_is():
    def planned(flags):
        return settled(SMALL, "--seq-length 16384 --global-batch-size 1", flags)

    window, gpu = "--window-size 255,0", GPUS["h100"]
    full, windowed = (estimate(planned(flags), Parts(gpu)).compute for flags in ("", window))
    mixed = planned(f"{window} --window-attn-skip-freq [1,0,1,1]")
    assert windowed < 0.8 * full
    assert estimate(mixed, Parts(gpu)).compute == pytest.approx((3 * windowed + full) / 4)
    plain, some = (dry_run(planned(flags), gpu, 0, 1).forward.work for flags in ("", "--no-rope-freq 2"))
    assert plain.launches - some.launches == 2


@pytest.fixture
def pretrained(tmp_path):
    random_model("Qwen3", head_dim=16, max_position_embeddings=16).save_pretrained(tmp_path / "short")
    return tmp_path / "short"


STAGE = """--position-embedding-type yarn --rotary-scaling-factor 4 --seq-length 64 --max-position-embeddings 64
    --global-batch-size 2"""


def test_a_long_context_stage_from_start_to_export(pretrained, corpus, tmp_path, capsys):
    flags = RUN, NULL, corpus, STAGE, "--yarn-original-max-position-embeddings 16 --pretrained-checkpoint", pretrained
    run = engines.build(*flags)
    assert not any("warning" in note for note in run.config.notes)
    (microbatch,) = engines.next_batch(run)
    yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)
    theirs = random_model("Qwen3", head_dim=16, max_position_embeddings=64, rope_parameters=dict(yarn))
    logits = theirs(torch.tensor(microbatch.tokens)).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(microbatch.labels).flatten())

    train(*flags, "--save-interval 1 --save", tmp_path / "long", "--metrics-file", tmp_path / "metrics")
    assert "positions yarn (4 x 16)" in capsys.readouterr().out
    assert rows(tmp_path / "metrics")[0]["lm_loss"] == pytest.approx(expected.item(), rel=1e-5)
    # A script from before the stage still says rope.
    resumed = RUN, NULL, corpus, "--seq-length 64 --global-batch-size 2 --position-embedding-type rope --ckpt-step 1"
    train(*resumed, "--load", tmp_path / "long", "--save", tmp_path / "again")
    assert "--position-embedding-type is yarn, as in the checkpoint" in capsys.readouterr().out
    assert_identical(stored_state(tmp_path / "again"), stored_state(tmp_path / "long"))

    command("convert", tmp_path / "long", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_scaling"] == yarn
    assert_same_logits(tmp_path / "long", load_with_transformers(tmp_path / "out"), LONG_TOKENS)
    command("average", tmp_path / "long", tmp_path / "out", "--output", tmp_path / "mean")
    assert open_checkpoint(str(tmp_path / "mean")).model.rotary_scaling_factor == 4
    assert "--rotary-scaling-factor" in refusal(
        capsys, "average", pretrained, tmp_path / "long", "--output", tmp_path / "no"
    )


def test_a_stage_warns_of_what_is_easily_missed(corpus, tmp_path):
    train(LLAMA, corpus, "--use-rope-scaling --train-iters 1 --save", tmp_path)
    notes = "\n".join(engines.build(LLAMA, corpus, STAGE, "--pretrained-checkpoint", tmp_path).config.notes)
    assert "is 4096 by default, but the checkpoint has 16 positions" in notes
    assert "YaRN takes the place of the checkpoint's own RoPE scaling" in notes
