"""`megatron-core` itself loads an export into its model and its optimizers, and saves it in its own way."""

import argparse
from pathlib import Path

import pytest
import torch

from benchmarks.megatron_peer import pretend_to_be_a_gpu
from megafp8.formats.detect import open_checkpoint
from tests.checkpoint.models import command
from tests.formats.megatron.test_buckets import masters_of
from tests.ranks import run_ranks
from tests.runs import GPT, assert_identical, stored_state, train

MODEL = f"{GPT} --num-layers 4 --swiglu --qk-layernorm --group-query-attention --num-query-groups 2 --vocab-size 68"
OPTIMIZERS = ["adam", "muon", "dist_muon"]
PIPELINED = dict(tensor_model_parallel_size=2, pipeline_model_parallel_size=2, virtual_pipeline_model_parallel_size=2)


def stages(distributed, layout, experts):
    """This rank's part of that model, in BF16."""
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**layout)
    sizes = dict(num_layers=4, hidden_size=32, ffn_hidden_size=48, num_attention_heads=4, num_query_groups=2)
    described = TransformerConfig(
        **sizes,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        qk_layernorm=True,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        use_cpu_initialization=True,
        **layout,
        **experts,
    )
    pp, virtuals = described.pipeline_model_parallel_size, described.virtual_pipeline_model_parallel_size
    for virtual in range(virtuals or 1):
        stage = virtual * pp + parallel_state.get_pipeline_model_parallel_rank()
        ends = dict(pre_process=stage == 0, post_process=stage == pp * (virtuals or 1) - 1)
        ends["vp_stage"] = virtual if virtuals else None
        layers = get_gpt_decoder_block_spec(described, use_transformer_engine=False, vp_stage=ends["vp_stage"])
        model = GPTModel(described, layers, 68, 16, share_embeddings_and_output_weights=True, **ends).bfloat16()
        for module in model.modules():
            if hasattr(module, "expert_bias"):
                module._maintain_float32_expert_bias()  # As a forward pass would.
        buckets = DistributedDataParallelConfig(
            use_distributed_optimizer=distributed, overlap_grad_reduce=True, bucket_size=900
        )
        yield DistributedDataParallel(described, buckets, model)


def muon_and_adam(settings, models, layer_wise):
    """Its Muon needs another package. SGD takes that one's place in the chain, since it keeps the same state."""
    from megatron.core.optimizer import muon

    muon.HAVE_EMERGING_OPTIMIZERS = True
    muon.TensorParallelMuon = lambda groups, **options: torch.optim.SGD(groups, options["lr"], momentum=0.9)
    return muon.get_megatron_muon_optimizer(settings, models, layer_wise_distributed_optimizer=layer_wise)


def load_and_save_each(jobs):
    pretend_to_be_a_gpu()
    torch.Tensor.cuda = lambda tensor, *arguments, **options: tensor
    torch.cuda.synchronize = lambda *arguments: None
    from megatron.core.optimizer import distrib_optimizer

    # It loads only into an Adam that counts its steps by group, as Transformer Engine's does.
    distrib_optimizer.HAVE_APEX_OR_TE = True
    torch.optim.AdamW.__setstate__ = torch.optim.Optimizer.__setstate__
    for job in jobs:
        load_and_save(*job)


def load_and_save(source, dest, kind, layout, experts):
    """With the calls that Megatron-LM's own loading and saving make. Adam is distributed, but for the legacy format."""
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    distributed = kind == "adam"
    models = list(stages(distributed, layout, experts))
    settings = OptimizerConfig(
        lr=3e-3, min_lr=0.0, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=distributed
    )
    if "muon" not in kind:
        optimizer = get_megatron_optimizer(settings, models)
    else:
        optimizer = muon_and_adam(settings, models, layer_wise=kind == "dist_muon")
    scheduler = OptimizerParamScheduler(optimizer, 0.0, 3e-3, 0.0, 0, 16, "linear", 0.01, 0.01, 16, "constant", False)

    def sharded(metadata, is_loading):
        metadata = metadata | {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        state = {f"model{at}": model.module.sharded_state_dict(metadata=metadata) for at, model in enumerate(models)}
        return state | {"optimizer": optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)}

    metadata = dist_checkpointing.load_content_metadata(source)
    loaded = dist_checkpointing.load(sharded(metadata, is_loading=True), source, strict="raise_unexpected")
    for at, model in enumerate(models):
        model.module.load_state_dict(loaded[f"model{at}"])
    optimizer.load_state_dict(loaded["optimizer"])
    scheduler.load_state_dict(loaded["opt_param_scheduler"])

    if distributed:
        metadata |= {"distrib_optim_sharding_type": "dp_reshardable"}
    common = {key: loaded[key] for key in ("iteration", "checkpoint_version")}
    common["args"] = argparse.Namespace(**vars(loaded["args"]) | layout)
    common["opt_param_scheduler"] = scheduler.state_dict()
    if kind != "legacy":
        dist_checkpointing.save(sharded(metadata, is_loading=False) | common, dest, content_metadata=metadata)
    elif parallel_state.get_expert_data_parallel_rank() == 0:
        folder = Path(dest, legacy_folder(parallel_state, layout))
        folder.mkdir()
        weights = {f"model{at}": model.module.state_dict() for at, model in enumerate(models)}
        torch.save(common | weights | {"optimizer": optimizer.state_dict()}, folder / "model_optim_rng.pt")


def legacy_folder(state, layout):
    name = f"mp_rank_{state.get_tensor_model_parallel_rank():02d}"
    if "pipeline_model_parallel_size" in layout:
        name += f"_{state.get_pipeline_model_parallel_rank():03d}"
    if "expert_model_parallel_size" in layout:
        name += f"_{state.get_expert_model_parallel_rank():03d}"
    return name


def assert_unchanged(run, back):
    assert_identical(stored_state(back) | masters_of(back), stored_state(run))
    ours, theirs = (open_checkpoint(str(path)).progress for path in (run, back))
    for counter in "iteration", "consumed_samples", "trained_samples", "adam_steps":
        assert getattr(theirs, counter) == getattr(ours, counter) > 0


@pytest.fixture(scope="module")
def round_trips(corpus, tmp_path_factory):
    """A folder for each optimizer. They share one launch, since each rank takes seconds to import Megatron."""
    folders, jobs = {kind: tmp_path_factory.mktemp(kind) for kind in OPTIMIZERS}, []
    for kind, folder in folders.items():
        train(MODEL, corpus, "--bf16 --use-distributed-optimizer --optimizer", kind, "--save", folder / "run")
        command("convert", folder / "run", folder / "out", "--to megatron")
        (folder / "back").mkdir()
        jobs.append((str(folder / "out/iter_0000004"), str(folder / "back"), kind, PIPELINED, {}))
    run_ranks(4, load_and_save_each, jobs)
    return folders


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_through_megatron_at_another_layout_no_bit_changes(kind, round_trips):
    folder = round_trips[kind]
    assert (b"bucket_idx_2" if kind == "adam" else b"momentum_buffer") in (folder / "back/.metadata").read_bytes()
    assert_unchanged(folder / "run", folder / "back")


# Our flags, and the same in Megatron's terms. The first has its layers numbered, and the others stacked.
MIXTURES = {
    "shared": (
        "--moe-layer-freq [0,1,1,1] --moe-router-score-function sigmoid --moe-router-enable-expert-bias "
        "--disable-bias-linear --moe-shared-expert-intermediate-size 24 --moe-shared-expert-gate",
        dict(
            moe_layer_freq=[0, 1, 1, 1],
            moe_router_score_function="sigmoid",
            moe_router_enable_expert_bias=True,
            add_bias_linear=False,
            moe_shared_expert_intermediate_size=24,
            moe_shared_expert_gate=True,
        ),
    ),
    "biased": ("", {}),
    "muon": ("--optimizer muon --disable-bias-linear", dict(add_bias_linear=False)),
    "biased muon": ("--optimizer muon", {}),
}
WHOLE_EXPERTS = dict(tensor_model_parallel_size=2, expert_tensor_parallel_size=1)
CUT_EXPERTS = dict(tensor_model_parallel_size=2, expert_tensor_parallel_size=2)
EP = dict(expert_model_parallel_size=2)


@pytest.mark.slow
def test_nor_does_any_of_a_mixture_of_experts(corpus, tmp_path):
    for name, (own, _) in MIXTURES.items():
        train(MODEL, corpus, "--bf16 --num-experts 4 --moe-ffn-hidden-size 12", own, "--save", tmp_path / name)
    cases = [
        ("shared", "adam", PIPELINED | WHOLE_EXPERTS | EP),
        ("shared", "adam", CUT_EXPERTS | EP),
        ("biased", "adam", WHOLE_EXPERTS | EP),
        ("biased", "adam", WHOLE_EXPERTS),
        ("shared", "legacy", CUT_EXPERTS | EP),
        ("biased", "legacy", PIPELINED | WHOLE_EXPERTS | EP),
        ("shared", "legacy", PIPELINED | CUT_EXPERTS),
        ("muon", "muon", PIPELINED | CUT_EXPERTS),
        ("muon", "muon", WHOLE_EXPERTS | EP),
        ("biased muon", "muon", WHOLE_EXPERTS | EP),
    ]
    jobs = []
    for number, (name, kind, layout) in enumerate(cases):
        out, back = tmp_path / f"out{number}", tmp_path / f"back{number}"
        form = "--expert-model-parallel-size 2" * (EP.items() <= layout.items())
        command(
            "convert", tmp_path / name, out, "--to megatron", form, "--use-distributed-optimizer" * (kind == "adam")
        )
        back.mkdir()
        experts = dict(num_moe_experts=4, moe_ffn_hidden_size=12) | MIXTURES[name][1]
        jobs.append((str(out / "iter_0000004"), str(back), kind, layout, experts))
    run_ranks(4, load_and_save_each, jobs)
    for number, (name, *_) in enumerate(cases):
        assert_unchanged(tmp_path / name, tmp_path / f"back{number}")
