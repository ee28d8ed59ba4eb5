"""Why each other field of Megatron's transformer, DDP and optimizer configs is refused under `train.megatron`."""

from fnmatch import fnmatchcase

PATTERNS_BY_REASON = {
    "Set it under `parallel`.": """
        tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size
        context_parallel_size expert_model_parallel_size sequence_parallel
    """,
    "Give each stage's layers under `parallel.layers`.": """
        pipeline_model_parallel_layout num_layers_in_*_pipeline_stage account_for_*_in_pipeline_split
    """,
    "Set `recompute` to true, or to a list of modules.": "recompute_granularity recompute_modules moe_layer_recompute",
    "midtrain sets the learning rate at each step, from `lr`.": "lr min_lr decoupled_lr decoupled_min_lr",
    "Set it under `optimizer`.": "adam_* weight_decay apply_wd_to_qk_layernorm clip_grad grad_norm_skip_threshold",
    "Give `bucket_size`, since only Megatron-LM's training script reads this.": "num_buckets",
    "Set `backend`.": "transformer_impl",
    "Only Transformer Engine's fused norm and linear layer reads it, and the layers here keep the two apart.": """
        tp_comm_bulk_* tp_comm_overlap_rs_dgrad tp_comm_overlap_disable_*
    """,
    "Megatron reads it only with Transformer Engine before 1.5.": "tp_comm_split_* tp_comm_atomic_*",
    "The layers would ignore it: attention, RoPE and the QK-norm are midtrain's own, on packed documents.": """
        attention_backend flash_attention_version attention_softmax_in_fp32 masked_softmax_fusion
        apply_query_key_layer_scaling apply_rope_fusion fused_single_qkv_rope qk_clip* log_max_attention_logit
    """,
    "The family and `backend` decide how the norms and activations are computed.": """
        bias_activation_fusion use_te_activation_func use_fused_weighted_squared_relu persist_layer_norm
        memory_efficient_layer_norm fused_residual_rmsnorm use_transformer_engine_op_fuser
        use_grouped_gemm_for_dense_mlp
    """,
    "The layers would ignore it: context parallelism here is an all-to-all over heads.": """
        cp_comm_type hierarchical_context_parallel_sizes hybrid_context_parallel max_seqlen_per_dp_cp_rank
    """,
    "The head would ignore it: the output layer and the loss are one fused function of midtrain's.": """
        cross_entropy_* defer_embedding_wgrad_compute wgrad_deferral_limit
    """,
    "Attention's kernels would ignore it, so it would not make a run deterministic.": """
        deterministic_mode batch_invariant_mode
    """,
    "CUDA graphs need fixed shapes, and the documents of a packed sequence change with each micro-batch.": """
        *cuda_graph*
    """,
    "It would be ignored, since all weights come from a checkpoint.": """
        *init_method* perform_initialization use_cpu_initialization init_model_with_meta_device
    """,
    "It is for inference, which midtrain leaves to other engines.": """
        inference_* use_inference_* flash_decode mlp_chunks_for_prefill nccl_all_reduce_for_prefill symmetric_ar_type
    """,
    "midtrain trains with Megatron's DDP and distributed optimizer, and not with FSDP.": """
        *fsdp* *_sharding_strategy suggested_communication_unit_size gradient_reduce_div_fusion
        keep_fp8_transpose_cache
    """,
    "Checkpoints hold AdamW's state, so there is no other optimizer.": """
        optimizer decoupled_weight_decay sgd_* *muon_* lion_* soap_* use_layer_wise_distributed_optimizer
    """,
    "Each element's main parameter, gradient and moments are read in place, in fp32 on one rank's device.": """
        use_distributed_optimizer num_distributed_optimizer_instances use_precision_aware_optimizer
        store_param_remainders main_*_dtype exp_avg_*dtype grad_reduce_in_fp32 *fp32*accumulation
        optimizer_*offload* use_torch_optimizer_for_cpu_offload overlap_cpu_optimizer_d2h_h2d pin_cpu_*
    """,
    "midtrain takes the optimizer's step and checks the gradient itself, without making the host wait.": """
        check_for_* log_num_zeros_in_grad overlap_param_gather_with_optimizer_step
    """,
    "It changes the arithmetic, which only `precision` may do, since a stage's record holds that.": """
        *fp8* fp4* *bf16* fp16 *_dtype fp32_residual_connection enable_autocast *loss_scale loss_scale_window
        hysteresis *kitchen* quant_recipe tp_only_amax_red disable_parameter_transpose_cache
    """,
    "The loss is a mean over the global batch's tokens, which depends on how midtrain sets it.": """
        calculate_per_token_loss average_in_collective gradient_accumulation_fusion
    """,
    "The base's config and `router` decide how experts are routed, and midtrain how they are run.": """
        moe_* num_moe_experts *expert* ep_* overlap_moe_* high_priority_a2a_comm_stream
    """,
    "It describes the model, and the base's config decides that.": """
        num_layers *hidden_size num_attention_heads num_query_groups kv_channels softmax_* *_dropout add_*_bias
        add_bias_linear apply_residual_connection_post_layernorm layernorm_* normalization gated_linear_unit
        activation_func* glu_linear_offset rotary_* mrope_section no_rope_freq window_* qk_layernorm qk_l2_norm
        attention_output_gate multi_latent_attention experimental_attention_* dsa_* linear_* *mamba_* mtp_* *mup*
        is_hybrid_model hetero*
    """,
    "Megatron-LM's training script sets it, and it has no use in a recipe.": """
        *_func timers barrier_with_L1_time config_logger_dir test_mode
    """,
    "It has not been tested with midtrain's layers.": """
        *offload* nccl_ub disable_symmetric_registration pipeline_model_parallel_comm_backend use_ring_exchange_p2p
        variable_seq_lengths delay_wgrad_compute *num_weight_shards gtp_* bias_dropout_fusion mlp_chunks_for_training
        use_te_rng_tracker clone_scatter_output_in_embedding num_microbatches_with_partial_activation_checkpoints
        hetereogenous_dist_checkpoint
    """,
}
"""For each reason, the names that it holds for, as shell patterns. A name takes the first reason that matches."""


def why_refused(key: str) -> str | None:
    """Returns why a field of Megatron's is not passed on, or None if the key is not known to be one."""
    for reason, patterns in PATTERNS_BY_REASON.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return reason
    return None
