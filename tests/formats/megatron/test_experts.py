"""Mixtures of experts are written with Megatron's own keys and tensors, and read under each of its names for them."""

import re
from unittest.mock import Mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

import megafp8
from megafp8.config import Config
from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint, open_folder
from megafp8.formats.megatron import reader
from megafp8.parallel import Box
from tests.checkpoint.models import refusal
from tests.formats.megatron.test_args import MODEL, OUTER
from tests.formats.megatron.test_golden import flags
from tests.formats.megatron.test_megatron_export import common_state, exported, read_with_torch
from tests.runs import GPT, LLAMA, assert_identical, config, stored_state, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")  # Torch warns when it works in one process.
FUSED, LONE = "mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."


@pytest.mark.parametrize("name", ["mixtral/torch_dist_ep2", "deepseek/torch_dist", "qwen2/torch_dist", "qwen3/hf"])
def test_the_keys_tensors_and_groups_are_the_goldens(name, golden, tmp_path, capsys, monkeypatch):
    reading = Mock(wraps=reader.saved_progress)  # Torch cannot load the golden's without Megatron's classes.
    monkeypatch.setattr(reader, "saved_progress", reading)
    printed, _ = exported(capsys, golden / "ckpt" / name, tmp_path / "out")
    ours, our_others = read_with_torch(tmp_path / "out")
    theirs, their_others = read_with_torch(golden / "ckpt" / name.replace("hf", "torch_dist"))
    theirs = {key: tensor for key, tensor in theirs.items() if "hf" not in name or "optimizer" not in key}
    of_experts = [key for key in theirs if FUSED in key and "layers.0." not in key]
    assert_identical(ours, theirs | {key.replace(FUSED, LONE): theirs[key] for key in of_experts})
    wanted = {key for key in their_others if not key.startswith(("rng_state", "rerun_state"))}
    assert {key for key in our_others if "layernorm" not in key} == wanted  # Transformer Engine wants the norms' too.
    assert sum(LONE in key for key in our_others) == 2
    assert ("--expert-model-parallel-size 2" in " ".join(printed)) == name.endswith("ep2")
    if name.endswith("ep2"):
        our_chain, their_chain = common_state(tmp_path / "out")["optimizer"], reading.call_args.args[2]["optimizer"]
        assert our_chain.keys() == their_chain.keys()
        for link in our_chain:
            for our, their in zip(our_chain[link]["param_groups"], their_chain[link]["param_groups"], strict=True):
                assert our.items() - their.items() == {("bias_correction", True), ("step", 4)}


RUNS = {
    "biases and a capacity": f"{GPT} --num-experts 3 --moe-expert-capacity-factor 0.8 --moe-aux-loss-coeff 0.1",
    "an expert bias in bf16": f"{LLAMA} --num-experts 4 --moe-layer-freq [0,1] --moe-router-score-function sigmoid "
    "--moe-router-enable-expert-bias --moe-router-bias-update-rate 0.013 --bf16 --use-distributed-optimizer "
    "--moe-router-load-balancing-type seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.1 0.2 --moe-z-loss-coeff 0.1",
    "muon and sinkhorn": f"{LLAMA} --num-experts 4 --moe-layer-freq 2 --moe-shared-expert-intermediate-size 8 "
    "--moe-shared-expert-gate --optimizer muon --moe-router-load-balancing-type sinkhorn",
}


@pytest.mark.parametrize("name", RUNS)
def test_out_and_back_in_a_run_ends_on_the_same_bits(name, corpus, tmp_path, capsys):
    """Under the flags that were printed for Megatron."""
    train(RUNS[name], corpus, "--save-interval 2 --save", tmp_path / "run")
    printed, _ = exported(capsys, tmp_path / "run", tmp_path / "out", "--ckpt-step 2")
    assert open_checkpoint(str(tmp_path / "out")).notes == ()
    megafp8.train(Config.from_args([*printed, "--device", "cpu", "--save", tmp_path / "printed"]))
    assert_identical(stored_state(tmp_path / "printed"), stored_state(tmp_path / "run"))
    again, _ = exported(capsys, tmp_path / "out", tmp_path / "again")
    assert set(again) >= set(printed[:-1])  # The last word is its folder.
    asked = "convert", tmp_path / "run", tmp_path / "other", "--to megatron --expert-model-parallel-size 5"
    assert "--expert-model-parallel-size 5 does not divide" in refusal(capsys, *asked)


def save_without_args(folder, tensors):
    dcp.save(tensors, checkpoint_id=folder, no_dist=True)
    optimizer = {link: {"param_state_sharding_type": "dp_reshardable"} for link in (0, 1)}
    torch.save({"checkpoint_version": 3.0, "iteration": 4, "optimizer": optimizer}, folder / "common.pt")


def describe(folder, **changes):
    """The `deepseek` goldens' model, as Megatron-Bridge saves it."""
    experts = dict(num_moe_experts=12, moe_layer_freq=[0, 1, 1], moe_ffn_hidden_size=8, moe_router_topk=4)
    experts |= dict(moe_shared_expert_intermediate_size=16, moe_router_score_function="sigmoid", num_layers=3)
    experts |= dict(moe_router_enable_expert_bias=True, moe_router_topk_scaling_factor=2.5, rotary_base=10000)
    experts |= dict(moe_router_num_groups=4, moe_router_group_topk=2, _target_="bridge.GLM45ModelProvider355B")
    experts |= dict(kv_channels=8)
    (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": MODEL | OUTER | experts | changes}))


def whole_tensors(checkpoint):
    return {name: tensor.read(Box.whole(tensor.shape)).clone() for name, tensor in checkpoint.tensors.items()}


@pytest.mark.parametrize("described_by", ["run_config.yaml", "flags"])
def test_transformer_engine_s_norm_and_the_buckets_of_grouped_gemm(described_by, golden, tmp_path):
    """Nothing says at which sizes they were saved."""
    name = "deepseek_distopt/torch_dist"
    tensors = {}
    for key, tensor in read_with_torch(golden / "ckpt" / name)[0].items():
        if key.startswith("chained_1"):  # Last first: for each of two layers, six experts' second and first matrices.
            second, first = tensor.view(2, 6, -1).split([8 * 32, 16 * 32], dim=2)
            tensor = torch.cat([second.flatten(1), first.flatten(1)], dim=1).flatten()
        tensors[re.sub(rf"(?<=[12]\.){FUSED}", LONE, key)] = tensor
    save_without_args(tmp_path / "saved", tensors)
    if described_by != "flags":
        describe(tmp_path / "saved")
    ours = open_folder(tmp_path / "saved", flags=config(*flags(golden, name, tmp_path)))
    theirs = open_checkpoint(str(golden / "ckpt" / name))
    assert (ours.model, ours.notes, ours.has_state) == (theirs.model, (), True)
    assert_identical(whole_tensors(ours), whole_tensors(theirs))

    tensors[next(key for key in tensors if re.match(r"chained_1.*idx_1.*param$", key))][1000] += 1
    save_without_args(tmp_path / "altered", tensors)
    describe(tmp_path / "altered")
    with pytest.raises(UserError, match=r"masters of .*experts\.8\.linear_fc2"):
        open_checkpoint(str(tmp_path / "altered")).verify()


def test_the_legacy_names_of_grouped_gemm(golden, tmp_path, capsys):
    exported(capsys, golden / "ckpt/mixtral/hf", tmp_path / "out")
    (tensors, _), common = read_with_torch(tmp_path / "out"), common_state(tmp_path / "out")
    common["args"].expert_model_parallel_size = 2
    for rank in range(2):
        model = {key: tensor for key, tensor in tensors.items() if "layers" not in key}
        for key in tensors.keys() - model.keys() - {f"decoder.layers.{FUSED}weight"}:
            for layer, tensor in enumerate(tensors[key]):
                own = key.replace("layers.", f"layers.{layer}.").replace("experts.experts", "experts")
                model |= {f"{own}{n}": tensor[2 * rank + n] for n in range(2)} if "experts" in key else {own: tensor}
        (tmp_path / f"legacy/mp_rank_00_00{rank}").mkdir(parents=True)
        torch.save(common | {"model": model}, tmp_path / f"legacy/mp_rank_00_00{rank}/model_optim_rng.pt")
    assert_identical(stored_state(tmp_path / "legacy"), stored_state(golden / "ckpt/mixtral/hf"))


def test_what_would_change_the_model_is_refused_or_named(golden, tmp_path):
    tensors = read_with_torch(golden / "ckpt/deepseek/torch_dist")[0]
    save_without_args(tmp_path, tensors)
    for changes, named in [
        (dict(moe_apply_probs_on_input=True), "moe_apply_probs_on_input"),
        (dict(moe_mlp_glu_interleave_size=4), "moe_mlp_glu_interleave_size"),
        (dict(moe_router_load_balancing_type=["quantile_balancing"]), "quantile_balancing"),
        (dict(moe_router_num_groups=5), "divides --num-experts 12"),
        (dict(moe_router_enable_expert_bias=False), "holds .*expert_bias"),
        (dict(moe_layer_freq=1), "lacks decoder.layers.0.mlp.router.weight"),
        (dict(num_moe_experts=10**9), "at most"),
    ]:
        describe(tmp_path, **changes)
        with pytest.raises(UserError, match=named):
            open_checkpoint(str(tmp_path))
    describe(tmp_path, moe_input_jitter_eps=0.1, moe_of_a_fork=2, moe_grouped_gemm=True)
    assert "sets moe_input_jitter_eps to 0.1, moe_of_a_fork to 2, which" in open_checkpoint(str(tmp_path)).notes[0]

    save_without_args(tmp_path / "two", tensors | {f"decoder.layers.1.{LONE}weight": torch.zeros(32)})
    describe(tmp_path / "two")
    with pytest.raises(UserError, match=f"holds decoder.layers.1.{LONE}weight"):
        open_checkpoint(str(tmp_path / "two"))
