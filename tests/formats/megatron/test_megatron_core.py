"""`megatron-core` itself loads an export into its model and its optimizers, and saves it in its own way."""

import argparse

import pytest
import torch

from benchmarks.megatron_peer import pretend_to_be_a_gpu
from megafp8.formats.detect import open_checkpoint
from tests.checkpoint.models import command
from tests.formats.megatron.test_buckets import masters_of
from tests.ranks import run_ranks
from tests.runs import GPT, assert_identical, stored_state, train

MODEL = f"{GPT} --num-layers 4 --swiglu --qk-layernorm --group-query-attention --num-query-groups 2 --vocab-size 68"
TP, PP, VIRTUAL = 2, 2, 2


def stages(distributed):
    """This rank's part of that model, in BF16."""
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(TP, PP, VIRTUAL)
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
        tensor_model_parallel_size=TP,
        pipeline_model_parallel_size=PP,
        virtual_pipeline_model_parallel_size=VIRTUAL,
    )
    for virtual in range(VIRTUAL):
        stage = virtual * PP + parallel_state.get_pipeline_model_parallel_rank()
        ends = dict(pre_process=stage == 0, post_process=stage == PP * VIRTUAL - 1, vp_stage=virtual)
        layers = get_gpt_layer_local_spec(qk_layernorm=True)
        model = GPTModel(described, layers, 68, 16, share_embeddings_and_output_weights=True, **ends).bfloat16()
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


def load_and_save(source, dest, kind):
    """With the calls that Megatron-LM's own loading and saving make."""
    pretend_to_be_a_gpu()
    torch.Tensor.cuda = lambda tensor, *arguments, **options: tensor
    torch.cuda.synchronize = lambda *arguments: None
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.optimizer import OptimizerConfig, distrib_optimizer, get_megatron_optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    # It loads only into an Adam that counts its steps by group, as Transformer Engine's does.
    distrib_optimizer.HAVE_APEX_OR_TE = True
    torch.optim.AdamW.__setstate__ = torch.optim.Optimizer.__setstate__

    distributed = kind == "adam"
    models = list(stages(distributed))
    settings = OptimizerConfig(
        lr=3e-3, min_lr=0.0, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=distributed
    )
    if distributed:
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
    common["args"] = argparse.Namespace(**vars(loaded["args"]) | {"tensor_model_parallel_size": TP})
    common["opt_param_scheduler"] = scheduler.state_dict()
    dist_checkpointing.save(sharded(metadata, is_loading=False) | common, dest, content_metadata=metadata)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["adam", "muon", "dist_muon"])
def test_through_megatron_at_another_layout_no_bit_changes(kind, corpus, tmp_path):
    train(MODEL, corpus, "--bf16 --use-distributed-optimizer --optimizer", kind, "--save", tmp_path / "run")
    command("convert", tmp_path / "run", tmp_path / "out", "--to megatron")
    (tmp_path / "back").mkdir()
    run_ranks(TP * PP, load_and_save, str(tmp_path / "out/iter_0000004"), str(tmp_path / "back"), kind)

    before, after = stored_state(tmp_path / "run"), stored_state(tmp_path / "back")
    assert (b"bucket_idx_2" if kind == "adam" else b"momentum_buffer") in (tmp_path / "back/.metadata").read_bytes()
    assert_identical(after | masters_of(tmp_path / "back"), before)
    ours, theirs = (open_checkpoint(str(tmp_path / name)).progress for name in ("run", "back"))
    for counter in "iteration", "consumed_samples", "trained_samples", "adam_steps":
        assert getattr(theirs, counter) == getattr(ours, counter) > 0
