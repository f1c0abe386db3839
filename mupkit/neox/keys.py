"""The keys of GPT-NeoX's schema (commit ea7aefd8) that are no field of mupkit's settings."""

from typing import Any, NamedTuple


class Unused(NamedTuple):
    """Keys that change a run in NeoX, and not here."""

    instead: str
    """What mupkit does."""
    defaults: dict[str, Any]
    """Each key's value that asks for nothing."""


def _keys(names: str, default: Any = None) -> dict[str, Any]:
    return dict.fromkeys(names.split(), default)


REFUSED = {
    "attention_config", "moe_num_experts", "num_experts", "num_unique_layers",
    "opt_pos_emb_offset",
}  # fmt: skip
"""The built-in model refuses the values that it cannot follow."""

MODEL = [
    Unused("the built-in model has the exact GELU, not the tanh one", {"bias_gelu_fusion": False}),
    Unused("the whole model trains, with no soft prompt", _keys("soft_prompt_tuning")),
    Unused("attention is dense", _keys("sparse_attention")),
    Unused(
        "the layers are PyTorch's, not Transformer Engine's",
        _keys("te_columnparallel te_rowparallel te_layernorm_mlp te_mha te_fp8_mha", False),
    ),
    Unused("NeoX overwrites it too; set optimizer.params.lr", _keys("lr")),
    Unused("NeoX overwrites it too; set optimizer.type", _keys("optimizer_type")),
    Unused("NeoX overwrites it too; set zero_optimization.stage", _keys("zero_stage")),
]
"""Announced by every command."""

_LABELS = """
    train_label_data_paths valid_label_data_paths train_reward_data_paths valid_reward_data_paths
    pos_train_data_paths neg_train_data_paths pos_valid_data_paths neg_valid_data_paths
    pos_train_label_data_paths neg_train_label_data_paths pos_valid_label_data_paths
    neg_valid_label_data_paths precompute_model_name
"""
_TESTS = """
    test_data_paths test_data_weights test_label_data_paths test_reward_data_paths
    pos_test_data_paths neg_test_data_paths pos_test_label_data_paths neg_test_label_data_paths
"""
TRAINING = [
    Unused(
        "training starts from new weights, or resumes mupkit's own checkpoint in --out",
        _keys("load iteration")
        | _keys("finetune no_load_optim no_load_rng use_checkpoint_lr_scheduler", False),
    ),
    Unused(
        "the latest checkpoint is kept in --out, and made every checkpoint_factor steps",
        _keys("save s3_path extra_save_iters keep_last_n_checkpoints")
        | _keys("no_save_optim no_save_rng", False)
        | {"checkpoint_scale": "linear"},
    ),
    Unused("a run lasts train_iters steps, or --steps", _keys("train_epochs exit_interval")),
    Unused("the decay lasts lr_decay_iters steps, or the whole run", _keys("lr_decay_fraction")),
    Unused("the schedule is set by lr_decay_style, warmup and min_lr", _keys("scheduler")),
    Unused(
        "the loss is the cross-entropy of every next token",
        _keys(_LABELS)
        | _keys("eod_mask_loss fp16_lm_cross_entropy", False)
        | {"train_impl": "normal", "dataset_impl": "gpt2", "z_loss": 0},
    ),
    Unused("the last 5% of the corpus validates, or valid_data_paths does", _keys("split")),
    Unused("there is no test set", _keys(_TESTS)),
    Unused(
        "batches are random windows of one length, drawn by train_data_weights",
        _keys("curriculum_learning data_efficiency")
        | {"pack_impl": "packed", "weight_by_num_documents": False},
    ),
    Unused("no layer is split, and no vocabulary padded for that", {"model_parallel_size": 1}),
    Unused("the optimizer is PyTorch's, with full-size states", {"use_bnb_optimizer": False}),
    Unused(
        "precision, fp16, bf16 and --deepspeed-config set up the engine",
        _keys("amp compression_training data_types communication_data_type deepspeed_extra_args")
        | _keys("elasticity autotuning loss_scale")
        | {"fp32_allreduce": False},
    ),
    Unused("NeoX overwrites it too; set train_micro_batch_size_per_gpu", _keys("batch_size")),
    Unused("NeoX overwrites it too; set gradient_clipping", _keys("clip_grad")),
    Unused(
        "mupkit check and mupkit plan --out do that", _keys("coord_check save_base_shapes", False)
    ),
]
"""Announced by `train` and `sweep`."""

UNREAD_BY_NEOX = {"use_bias_in_norms": True, "mup_attn_temp": 1, "mup_output_temp": 1}
"""mupkit does what NeoX documents for these, and NeoX does not. With their defaults."""

_LAUNCHING = """
    hostfile include exclude num_nodes num_gpus master_port master_addr launcher force_multi
    no_ssh_check comment account autotuning_run distributed_backend local_rank rank world_size
    global_num_gpus lazy_mpu_init deepspeed deepscale deepscale_config deepspeed_mpi
    deepspeed_slurm user_script adlr_autoresume adlr_autoresume_interval adlr_autoresume_object
    config_files is_pipe_parallel do_train do_valid do_test curriculum_seqlen tokenizer
"""
_LOGGING = """
    use_wandb wandb wandb_group wandb_run_name wandb_team wandb_project wandb_host
    wandb_init_all_ranks git_hash log_dir tensorboard tensorboard_dir tensorboard_writer use_comet
    comet_workspace comet_project comet_experiment_name comet_tags comet_others comet_experiment
    peak_theoretical_tflops log_interval log_grad_pct_zeros log_param_norm log_grad_norm
    log_optimizer_states log_gradient_noise_scale gradient_noise_scale_n_batches
    gradient_noise_scale_cpu_offload memory_profiling memory_profiling_path profile
    profile_step_start profile_step_stop profile_backward steps_per_print wall_clock_breakdown
    dump_state flops_profiler csv_monitor comms_logger char_level_ppl
    checkpoint_validation_with_forward_pass
"""
_SPEED = """
    pipe_partition_method sequence_parallel output_layer_parallelism layernorm_fusion
    rmsnorm_fusion use_flashattn_swiglu scaled_upper_triang_masked_softmax_fusion
    scaled_masked_softmax_fusion bias_dropout_fusion rope_fusion fused_kernels_build_path
    apply_query_key_layer_scaling attention_softmax_in_fp32 use_cpu_initialization onnx_safe
    rotary_save_freqs_buffer zero_reduce_scatter zero_contiguous_gradients zero_reduce_bucket_size
    zero_allgather_bucket_size prescale_gradients gradient_predivide_factor sparse_gradients
    activation_checkpointing checkpoint_num_layers deepspeed_activation_checkpointing
    contiguous_checkpointing checkpoint_in_cpu synchronize_each_layer partition_activations
    checkpoint use_shared_fs data_impl mmap_warmup num_workers hysteresis dynamic_loss_scale
    loss_scale_window min_scale override_lr_scheduler short_seq_prob
"""
_GENERATION = """
    text_gen_type temperature top_p top_k return_logits maximum_tokens prompt_end
    sample_input_file sample_output_file num_samples recompute eval_results_prefix eval_tasks
    serve_model_weights weight_server_port
"""
_DETAILS = """
    scalenorm_epsilon rpe_num_buckets rpe_max_distance sparsity_config param_sharing_style
    gmlp_attn_dim mamba_selective_scan_fusion mamba_causal_conv_fusion mamba_inner_func_fusion
    mamba_selective_fp32_params mamba_use_bias_in_conv mamba_use_bias_in_linears dim_att head_size
    ffn_dim moe_expert_interval moe_top_k moe_router_type moe_lbl_in_fp32 moe_jitter_eps
    te_fp8_format te_fp8_wgrad te_fp8_amax_history_len te_fp8_amax_compute_algo te_fp8_margin
    dpo_fp32 dpo_reference_free dpo_beta kto_fp32 kto_desirable_weight kto_undesirable_weight
    kto_beta fp32_reinforce kl_impl kl_div_beta reinforce_leave_one_out online_dataserver_ips
    online_dataserver_ports allow_chopped weighted_sampler_alpha s3_chunk_size merge_file
    mup_width_scale
"""
INERT = {*_keys(_LAUNCHING + _LOGGING + _SPEED + _GENERATION + _DETAILS)}
"""They change no result beyond rounding, or only refine a key that is refused or announced."""

KNOWN = {*REFUSED, *INERT, *(key for group in MODEL + TRAINING for key in group.defaults)}
