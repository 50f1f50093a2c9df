"""The flags of a mixture of experts: what they do with `--num-experts`, and that they do nothing without it."""

import re

import pytest

from megafp8.config.checks import checked
from megafp8.config.layer_patterns import expert_marks, expert_pattern
from megafp8.errors import UserError
from megafp8.training.changes import Reach, reaches
from tests.config.test_megatron_flags import OF_EXPERTS, examples
from tests.runs import LLAMA, config

EXPERTS = "--num-experts 8"
# They change what is computed, and are not built.
REFUSED = """--moe-input-jitter-eps --moe-latent-size --moe-apply-probs-on-input --moe-router-force-load-balancing
    --moe-router-force-biased --moe-expert-rank-capacity-factor --moe-mlp-glu-interleave-size
    --moe-shared-expert-glu-interleave-size --moe-enable-routing-replay"""


def settled(*flags):
    return checked(checked(config(LLAMA, *flags).replace(world_size=1)))


def uses(megatron):
    for name, row in megatron.items():
        if re.match(OF_EXPERTS, name[2:]) and not re.fullmatch(r"--num-experts|--expert-\w+-parallel-size", name):
            yield from ([name, *values] for values in examples(name, row) if values != ["quantile_balancing"])


def test_a_dense_run_is_the_same_whatever_they_say(megatron):
    dense, words = settled(), list(uses(megatron))
    odd = "--moe-router-topk 0", "--moe-router-topk 99", "--moe-layer-freq [1]", "--moe-aux-loss-coeff -1 x"
    assert len(words) > 80
    for flags in *map(" ".join, words), *odd, "--num-experts 0", "--use-checkpoint-args --moe-z-loss-coeff 1":
        found = settled(flags)
        assert found.flags() | {"use_checkpoint_args": False} == dense.flags(), flags
        assert re.findall(r"--[\w-]+", flags)[-1] in found.notes[0], flags


def test_with_experts_each_is_honoured_named_as_idle_or_refused(megatron):
    plain, refused = config(LLAMA, EXPERTS).flags(), []
    for name, *values in uses(megatron):
        given = config(LLAMA, EXPERTS, name, *values)
        if given.idle:
            try:
                assert name in settled(EXPERTS, name, *values).notes[0]
            except UserError as error:
                assert f"Cannot honour {name}:" in str(error)
                refused.append(name)
        else:
            assert given.flags() != plain or values == [megatron[name]["default"]], name
    assert sorted(refused) == sorted(REFUSED.split())


def test_a_jitter_of_zero_is_none(tmp_path):
    (path := tmp_path / "run.yaml").write_text("moe-input-jitter-eps: 0.0")
    for flags in "--moe-input-jitter-eps 0.1 --moe-input-jitter-eps 0", f"--config {path}":
        assert "--moe-input-jitter-eps (the router's input gets no jitter)" in settled(EXPERTS, flags).notes[0]
    with pytest.raises(UserError, match="Cannot honour --moe-input-jitter-eps"):
        settled(EXPERTS, "--config", path, "--moe-input-jitter-eps 0.1")


def test_a_file_s_values_are_judged_only_with_experts(tmp_path):
    (path := tmp_path / "run.yaml").write_text("moe-ffn-hidden-size: 0\nmoe-router-load-balancing-type: [other]")
    assert "--moe-ffn-hidden-size, --moe-router-load-balancing-type (without" in settled("--config", path).notes[0]
    with pytest.raises(UserError, match="line 1: moe-ffn-hidden-size: must be at least 1"):
        settled(EXPERTS, "--config", path)
    path.write_text("num-experts: 4\nmoe-layer-freq: [0, 1]")
    assert settled("--config", path).model.expert_layers == (False, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-experts 2000", "over the limit of 1,024"),
        ("--num-experts 8.5", "not a whole number"),
        ("--moe-router-topk 9", "exceeds --num-experts 8"),
        ("--moe-router-topk 1", "Give --moe-router-pre-softmax"),
        ("--moe-layer-freq [0,0]", "gives no layer experts"),
        ("--moe-layer-freq 0", "gives no layer experts"),
        ("--moe-layer-freq [1]*3", "lists 3 layers"),
        ("--moe-router-enable-expert-bias", "sigmoid or sqrtsoftplus"),
        ("--moe-router-group-topk 2", "needs a --moe-router-num-groups that divides"),
        ("--moe-router-group-topk 2 --moe-router-num-groups 3", "needs a --moe-router-num-groups that divides"),
        ("--moe-router-group-topk 3 --moe-router-num-groups 4", "may exceed neither"),
        ("--moe-router-group-topk 1 --moe-router-num-groups 8", "leaves 1 experts"),
        ("--moe-router-load-balancing-type quantile_balancing", "quantile_balancing is not built"),
        ("--moe-router-load-balancing-type none aux_loss", "none alone"),
        ("--moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 1", "one for each type"),
        ("--moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 1", "Drop --moe-aux-loss-coeff"),
        (
            "--moe-router-load-balancing-type sinkhorn --moe-router-enable-expert-bias",
            "sinkhorn chooses without a bias",
        ),
        ("--moe-expert-capacity-factor 0", "would drop every token"),
        ("--moe-of-a-fork 1", "Cannot honour --moe-of-a-fork"),
        ("--moe-router-top-k 1", "Did you mean --moe-router-topk?"),
    ],
)
def test_what_cannot_be_meant_is_refused(flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        settled(EXPERTS, flags)


@pytest.mark.parametrize(
    ("flag", "wakes_it"),
    [
        ("--moe-router-num-groups 2", "--moe-router-group-topk 1"),
        ("--moe-shared-expert-gate", "--moe-shared-expert-intermediate-size 8"),
        ("--moe-router-bias-update-rate 1", "--moe-router-enable-expert-bias --moe-router-score-function sigmoid"),
        ("--moe-token-drop-policy position", "--moe-expert-capacity-factor 1"),
        ("--moe-per-layer-logging", "--tensorboard-dir board"),
    ],
)
def test_a_flag_is_listed_until_the_one_it_needs_is_given(flag, wakes_it):
    assert f"no effect here: {flag.split()[0]} (" in settled(EXPERTS, flag).notes[0]
    assert settled(EXPERTS, flag, wakes_it).notes == ()


@pytest.mark.parametrize(
    ("text", "marks"), [("1", "11111"), ("2", "10101"), ("(3)", "10010"), ("9", "10000"), ("[0]+[1]*4", "01111")]
)
def test_layers_are_counted_from_the_first(text, marks):
    found = expert_marks(text, 5)
    assert found == tuple(mark == "1" for mark in marks) == expert_marks(expert_pattern(found), 5)


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ("--moe-layer-recompute", ("moe",)),
        ("--moe-layer-recompute --recompute-activations", ("core_attn", "moe")),
        ("--moe-layer-recompute --recompute-activations --recompute-modules moe", ("moe",)),
        ("--moe-layer-recompute --recompute-granularity full", ()),
    ],
)
def test_both_flags_recompute_the_experts(flags, parts):
    assert settled(EXPERTS, flags).compute.recomputed == parts


@pytest.mark.parametrize("module", ["moe_act", "shared_experts", "mla_up_proj", "mlp"])
def test_megatron_s_other_modules_are_listed_as_idle(module):
    (note,) = settled(EXPERTS, "--recompute-granularity selective --recompute-modules moe", module).notes
    assert note.startswith(f"no effect here: --recompute-modules {module} (")


def test_how_far_a_change_goes():
    names = "moe_per_layer_logging", "moe_layer_recompute", "moe_router_bias_update_rate", "moe_aux_loss_coeff"
    assert [reaches()[name] for name in names] == list(Reach)
