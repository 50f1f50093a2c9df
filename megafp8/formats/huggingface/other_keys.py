"""The keys of `config.json` that are not read, and need no warning. Any other might change the model."""

_OF_THE_FILE = """
    _name_or_path name_or_path _commit_hash _from_model_config transformers_version transformers.js_config
    unsloth_version unsloth_fixed is_llama_config dtype torch_dtype"""
# How a program runs the model, or would start a new one.
_OF_RUNNING = """
    use_cache cache_implementation gradient_checkpointing pretraining_tp attn_implementation _attn_implementation
    _attn_implementation_autoset _flash_attn_2_enabled use_flash_attention_2 reorder_and_upcast_attn
    chunk_size_feed_forward output_attentions output_hidden_states output_past return_dict torchscript use_bfloat16
    tf_legacy_loss is_decoder tie_encoder_decoder initializer_range n_ctx max_sequence_length"""
# Of heads for other tasks. If a checkpoint holds one, its tensors are refused.
_OF_OTHER_HEADS = """
    id2label label2id num_labels _num_labels problem_type finetuning_task classifier_dropout summary_type
    summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout"""
_OF_TEXT = """
    tokenizer_class bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id prefix
    task_specific_params max_length min_length max_new_tokens do_sample temperature top_k top_p typical_p num_beams
    num_beam_groups early_stopping diversity_penalty repetition_penalty length_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size num_return_sequences bad_words_ids suppress_tokens begin_suppress_tokens
    forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty remove_invalid_values output_scores
    return_dict_in_generate"""

HARMLESS = frozenset(f"{_OF_THE_FILE} {_OF_RUNNING} {_OF_OTHER_HEADS} {_OF_TEXT}".split())

# Published models have these, at the values that change nothing.
NEUTRAL = {
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "use_mrope": False,
    "use_sliding_window": False,
    "router_jitter_noise": 0,
    "n_special": 0,
    "predict_special_tokens": True,
}
