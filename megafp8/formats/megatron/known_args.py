"""Tell Megatron's own saved arguments from those of a fork or a later release, whose meaning nothing here knows."""

import functools

from megafp8.config import Config
from megafp8.config.balancing import WITHOUT_EXPERTS
from megafp8.config.flags import spelling
from megafp8.config.megatron import MegatronParser, Rule, table
from megafp8.formats.megatron.expert_args import has_experts
from megafp8.formats.settings import Settings

# Most arguments are named after their flags. These are not, and none of them needs a word.
_WORKED_OUT = """rank world_size data_parallel_size batch_parallel_size model_parallel_size params_dtype model_type
    state iteration curr_iteration consumed_train_samples consumed_valid_samples skipped_train_samples do_train do_valid
    do_test num_floating_point_operations_so_far transformer_pipeline_model_parallel_size variable_seq_lengths
    virtual_pipeline_model_parallel_size tensor_parallel_num_sequence_shards gtp_weight_remat_size use_dist_ckpt
    gtp_remat_num_sequence_shards expert_gtp_weight_remat_size _is_global_batch_size_explicitly_specified
    use_layer_wise_distributed_optimizer"""
_RENAMED_FLAGS = """add_bias_linear add_position_embedding layernorm_zero_centered_gamma perform_initialization fp8 fp4
    overlap_p2p_comm overlap_p2p_comm_warmup_flush barrier_with_L1_time apply_rope_fusion enable_one_logger nccl_ub
    microbatch_group_size_per_vp_stage enable_gloo_process_groups use_gloo_process_groups use_mamba_mem_eff_path
    torch_fsdp2_reshard_after_forward deprecated_use_mcore_models use_dist_ckpt_deprecated dist_ckpt_format_deprecated
    ckpt_fully_parallel_save_deprecated disable_msc_deprecated logit_dtype metadata_path special_tokens
    offset_sampling_seed_by_dp_rank"""
_OF_RUN_CONFIG = """activation_func gated_linear_unit bias_activation_fusion share_embeddings_and_output_weights
    softmax_scale init_method output_layer_init_method embedding_init_method autocast_dtype pipeline_dtype _builder_
    parallel_output should_pad_vocab scatter_embedding_sequence_parallel deallocate_pipeline_outputs batch_p2p_comm
    batch_p2p_sync cpu_offloading cpu_offloading_activations cpu_offloading_weights cuda_graph_use_single_mempool
    hash_moe_vocab_size num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage use_te_rng_tracker
    max_seq_length_per_sample hetereogenous_dist_checkpoint hf_model_id hf_model_revision generation_config
    extra_checkpoint_metadata yarn_rotary_scaling_factor yarn_mscale yarn_mscale_all_dim"""
_NEW_IN_0_21 = """async_write_results_mp_mode check_optimizer_step_success disagg_kv_transport_backend pin_memory
    kv_cache_management_mode layer_wise_param_layout megatron_fsdp_padded_shards min_dynamic_context_parallel_size
    persistent_workers rmsnorm_impl spiky_loss_factor"""
_WITHOUT_A_FLAG = frozenset(f"{_WORKED_OUT} {_RENAMED_FLAGS} {_OF_RUN_CONFIG} {_NEW_IN_0_21}".split())


def is_known(key: str) -> bool:
    flags = table("train")
    name = key.replace("_", "-")
    spellings = f"--{name}", f"--no-{name}", f"--disable-{name}"
    return key in _WITHOUT_A_FLAG or any(
        flag in _our_flags() or flag in flags.renamed or flags.rule(flag) for flag in spellings
    )


def notes_on_unknown(args: Settings) -> tuple[str, ...]:
    """Also on switches that are on, though their flags are refused here. What is off, zero or empty does nothing."""
    values = {str(key): value for key, value in args.values.items() if value}
    named = {key: value for key, value in values.items() if not is_known(key) or (value is True and _is_refused(key))}
    if has_experts(args):
        named |= {key: value for key, value in values.items() if _needs_dense_model(key, value)}
    return tuple(Settings(args.source, named).notes_on_unread(neutral={}))


def _is_refused(key: str) -> bool:
    return (rule := _rule(key)) is not None and rule.refused


def _needs_dense_model(key: str, value: object) -> bool:
    """Whether its flag, with this value, is passed over only because a dense model has no use for it."""
    rule = _rule(key)
    is_listed = rule and isinstance(value, int | float | str) and rule.accepts(str(value))
    if rule and rule.names_values and not (rule.refused or is_listed):  # Its family then decides, as for a flag.
        rule = table("train").family_rule(spelling(key))
    return rule is not None and rule.reason == WITHOUT_EXPERTS


def _rule(key: str) -> Rule | None:
    return None if spelling(key) in _our_flags() else table("train").rule(spelling(key))


@functools.cache
def _our_flags() -> frozenset[str]:
    parser = Config.parser()
    assert isinstance(parser, MegatronParser)
    return frozenset(parser.defined)
