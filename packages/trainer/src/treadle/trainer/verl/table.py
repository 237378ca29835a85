"""What becomes of each of verl's keys. The defaults are those of verl 0.9.1.

A key belongs to the first row that matches it. The rows are applied in their order, so a condition may read
any key of treadle's that is set further up.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from treadle.trainer.verl import rules
from treadle.trainer.verl.rows import Only, Part, Row, Skip, Use
from treadle.trainer.verl.rules import (
    ACTOR,
    CORRECTION,
    DISTILL,
    MODEL,
    OVERLONG,
    REF,
    ROLLOUT,
    TEACHERS,
    among,
    is_set,
)
from treadle.trainer.verl.settings import Settings

# Older and other spellings, as patterns and what they become, applied in turn.
SPELLINGS = {
    r"\.(model\.)?(fsdp_config|fsdp|megatron|veomni|torchtitan|automodel|mindspeed)\.": ".engine.",
    r"\.(engine\.turbo_config\.distributed\.|engine\.)?ulysses(_sequence)?_parallel_size$": ".engine.ulysses",
    r"\.engine\.(llm|mcore)_kwargs\.": ".engine.override_transformer_config.",
    r"\.engine\.router_replay\.": ".router_replay.",
    r"\.override_config\.model_config\.": ".override_config.",
    r"\.grad_clip$": ".optim.clip_grad",
    r"\.optim\.(warmup_style|lr_decay_style|decay_type)$": ".optim.lr_scheduler_type",
    r"\.optim\.lr_min$": ".optim.min_lr",
    r"\.optim\.min_lr_factor$": ".optim.min_lr_ratio",
    r"\.policy_loss\.(tau_pos|tau_neg)$": r".\1",
    r"\.actor\.policy_loss\.rollout_correction\.": ".correction.",
    r"^actor_rollout_ref\.correction\.": f"{CORRECTION}.",
    r"^algorithm\.(rollout_(is|rs)\w*)$": rf"{CORRECTION}.\1",
    r"^(reward_model|custom_reward_function)\.overlong_buffer\.": f"{OVERLONG}.",
    r"^(custom_reward_function|sandbox_fusion|reward_manager)\.": r"reward.\1.",
    r"^reward_model\.(reward_kwargs\.|sandbox_fusion\.|num_workers$)": r"reward.\1",
    r"^reward_model\.reward_manager$": "reward.reward_manager.name",
    r"^reward_model\.reward_loop_source$": "reward.reward_manager.source",
    r"^reward_model\.model\.path$": "reward.reward_model.model_path",
    r"^reward_model\.": "reward.reward_model.",
    r"^actor_rollout_ref\.rollout\.(nnodes|n_gpus_per_node)$": r"rollout.\1",
}

MEMORY = "treadle sizes its passes, recomputes and offloads as the free memory requires"
KERNELS = "treadle chooses its own kernels, packing and precision, with float32 master weights"
LAYOUT = "treadle lays the model out by its own keys"
SERVER = "treadle sets up the sampler itself; rollout.server_options passes flags to a server"
PLUMBING = "treadle has no such part, or its own way to do this"
OUTPUTS = "run.dir holds the metrics, samples, checkpoints and final model"
OFF = "they tune what is switched off"
PLUGIN = "treadle cannot load verl's classes"
AGENTS = "verl's tools and agent loops do not load here. Name yours in agent.tools or agent.function"

ROLES = f"{{{ACTOR},{REF},critic}}"
MODELS = f"{{{MODEL},critic.model}}"
TRAINED = f"{{{ACTOR},critic}}"
MEGATRON = f"{ROLES}.engine.override_transformer_config"

on_ray = is_set("cluster.kind", "ray")
validates = is_set("data.val")
samples_validation = is_set("validation.temperature")
has_critic = is_set("algorithm.advantage", "gae")


def has_reference(v: Settings) -> bool:
    return bool(v.ours("algorithm.kl_coef") or v.ours("algorithm.reward_kl_coef"))


def has_agent(v: Settings) -> bool:
    return any(v.ours(f"agent.{name}") for name in ("tools", "mcp", "environment", "function"))


def has_tools(v: Settings) -> bool:
    return bool(v.ours("agent.tools") or v.ours("agent.mcp"))


def splits_server(v: Settings) -> bool:
    return rules.starts_server(v) and on_ray(v)


def compares_top_k(v: Settings) -> bool:
    return rules.distills(v) and v[f"{DISTILL}.loss_mode"] == "forward_kl_topk"


def starts(server: str) -> Callable[[Settings], bool]:
    return lambda v: rules.starts_server(v) and v.ours("rollout.backend") == server


def same_as(key: str) -> Callable[[Settings], tuple[Any, ...]]:
    return lambda v: (v.peek(key),)


def loss_is(*names: str) -> Callable[[Settings], bool]:
    return is_set("algorithm.loss", *names)


def layout(role: str, ours: str, exists: Callable[[Settings], Any]) -> list[Row]:
    """The reference takes the actor's sizes unless it has its own."""

    def size(name: str, to: str, backend: str) -> Row:
        default = f"${{{ACTOR}.engine.{name}}}" if role == REF else 1

        def when(v: Settings) -> bool:
            return exists(v) and on_ray(v) and v.ours(f"{ours}.backend") == backend

        return Use(f"{role}.engine.{name}", default, f"{ours}.{to}", when=when)

    return [
        size("tensor_model_parallel_size", "tensor_parallel", "megatron"),
        size("pipeline_model_parallel_size", "pipeline_parallel", "megatron"),
        size("context_parallel_size", "context_parallel", "megatron"),
        size("expert_model_parallel_size", "expert_parallel", "megatron"),
        size("expert_tensor_parallel_size", "expert_tensor_parallel", "megatron"),
        size("ulysses", "sequence_parallel", "fsdp"),
        Use(
            f"{role}.engine.fsdp_size",
            -1,
            f"{ours}.shard_size",
            rules.shard_size,
            lambda v: exists(v) and on_ray(v) and v.ours(f"{ours}.backend") == "fsdp",
        ),
    ]


def optimizer(role: str, ours: str, lr: float, exists: Callable[[Settings], Any]) -> list[Row]:
    def decays(v: Settings) -> bool:
        return v.ours(f"{ours}.schedule") in ("linear", "cosine")

    optim, megatron = f"{role}.optim", f"{role}.engine.override_transformer_config"
    return [
        Use(f"{optim}.lr", lr, f"{ours}.lr", when=exists),
        Use(f"{optim}.betas", [0.9, 0.999], f"{ours}.betas", when=exists),
        Use(f"{optim}.weight_decay", 0.01, f"{ours}.weight_decay", when=exists),
        Use(f"{optim}.clip_grad", 1.0, f"{ours}.grad_clip", rules.positive, exists),
        Use(
            f"{optim}.lr_warmup_steps",
            -1,
            f"{ours}.warmup_steps",
            rules.at_least_zero,
            lambda v: exists(v) and not v.ours(f"{ours}.warmup_ratio"),
        ),
        Use(
            f"{optim}.lr_warmup_steps_ratio",
            0.0,
            f"{ours}.warmup_ratio",
            when=lambda v: exists(v) and not v.ours(f"{ours}.warmup_steps"),
        ),
        Use(f"{optim}.lr_scheduler_type", None, f"{ours}.schedule", rules.schedule(role), exists),
        Part(f"{optim}.lr_decay_steps", None, f"{ours}.schedule"),
        Use(f"{optim}.min_lr_ratio", 0.0, f"{ours}.min_lr_ratio", rules.lowest_rate(role), decays),
        Part(f"{optim}.min_lr", 0.0, f"{ours}.min_lr_ratio"),
        Use(
            f"{megatron}.moe_aux_loss_coeff",
            0.0,
            f"{ours}.router_aux_coef",
            when=lambda v: exists(v) and v.peek(f"{megatron}.moe_router_load_balancing_type") != "none",
        ),
        Only(f"{optim}.{{optimizer,name}}", ("AdamW", "adamw", "adam"), "treadle has AdamW alone", exists),
        Only(f"{optim}.optimizer_impl", ("torch.optim",), "treadle has AdamW alone", exists),
        Only(
            f"{optim}.{{eps,override_optimizer_config.{{eps,adam_eps}}}}", (1e-8,), "it is 1e-8 here", exists
        ),
        Only(f"{optim}.num_cycles", (0.5,), "the rate falls once", decays),
        Only(f"{optim}.lr_decay_ratio", (1,), "the rate falls over the whole run", decays),
        Only(f"{optim}.{{lr_warmup_init,lr_start}}", (0,), "warm-up starts from 0", exists),
        Only(f"{optim}.weight_decay_incr_style", ("constant",), "weight decay is constant", exists),
    ]


def _needing_rewards(row: Use) -> Use:
    """Distillation alone has no reward, and of the loss's keys only those that add up its terms."""
    needs = row.to.startswith(("reward.", "algorithm.", "correction."))
    if not needs or row.to in ("algorithm.aggregation", "algorithm.length_norm"):
        return row
    return replace(row, when=lambda v: rules.learns_rewards(v) and row.when(v))


_ROWS: list[Row] = [
    # Where it runs
    Use("trainer.nnodes", 1, "cluster.kind", rules.cluster_kind),
    Use("trainer.n_gpus_per_node", 8, "cluster.workers", rules.devices, on_ray),
    Use("trainer.nnodes", 1, "cluster.nodes", when=on_ray),
    Use("ray_kwargs.ray_init.address", None, "cluster.address", when=on_ray),
    Use("model_engine", "dp", "actor.backend", rules.engine),
    Part(f"{ACTOR}.strategy", "fsdp", "actor.backend"),
    # How long it runs, and what it writes
    Use("data.train_batch_size", 1024, "run.prompts_per_step"),
    Use("trainer.total_epochs", 30, "data.epochs"),
    Use("trainer.total_training_steps", None, "run.steps"),
    Use("trainer.default_local_dir", "", "run.dir", rules.run_folder),
    Part("trainer.resume_mode", "auto", "run.dir"),
    Use("trainer.save_freq", -1, "run.save_every", rules.at_least_zero),
    Use("trainer.max_actor_ckpt_to_keep", None, "run.keep_checkpoints", lambda count, _: count or 1_000_000),
    Use("trainer.logger", ["console", "wandb"], "tracking.to", rules.trackers),
    Use("trainer.project_name", "verl_examples", "tracking.project", when=is_set("tracking.to")),
    Use("trainer.experiment_name", "gsm8k", "tracking.name", when=is_set("tracking.to")),
    Use("data.seed", None, "run.seed", rules.seed),
    *(Part(key, None, "run.seed") for key in rules.SEEDS),
    Only("trainer.val_only", (False,), "treadle validates only as part of training"),
    Only("trainer.default_hdfs_dir", ("",), "set run.checkpoints to a URL instead"),
    Only("trainer.checkpoint_callback_class", (), PLUGIN),
    Only(
        f"{{skip.*.enable,{ROLLOUT}.{{skip_rollout,skip.enable}}}}",
        (False,),
        "treadle replays no saved responses",
    ),
    # The model
    Use(f"{MODEL}.path", "~/models/deepseek-llm-7b-chat", "model.path"),
    Use(
        f"{MODEL}.trust_remote_code",
        False,
        "model.trust_remote_code",
        lambda on, v: on or v["data.trust_remote_code"],
    ),
    Part("data.trust_remote_code", False, "model.trust_remote_code"),
    Use(
        f"{ACTOR}.engine.dtype",
        "auto",
        "model.dtype",
        among("auto", "bfloat16", "float32", bf16="bfloat16", fp32="float32"),
    ),
    Only(
        f"{{{ROLLOUT},{REF}.engine,critic.engine}}.dtype",
        ("auto", "bfloat16", "bf16", "float32", "fp32"),
        "treadle computes in bfloat16 or float32",
    ),
    Skip(f"{MODELS}.override_config.{{,_}}attn_implementation", KERNELS),
    Only(f"{MODELS}.override_config.{{*dropout,*pdrop}}", (0,), "treadle trains without dropout"),
    Only(f"{MODELS}.override_config.moe_config.freeze_moe_router", (False,), "treadle trains the routers"),
    Use(f"{MODEL}.override_config.*", None, "model.overrides.*"),
    Use(f"{MODEL}.lora_adapter_path", None, "model.lora_adapter"),
    Use(
        f"{MODEL}.lora_rank", 0, "model.lora_rank", rules.positive, lambda v: not v.ours("model.lora_adapter")
    ),
    Use(f"{MODEL}.lora_alpha", 16, "model.lora_alpha", when=is_set("model.lora_rank")),
    Use(
        f"{MODEL}.target_modules",
        "all-linear",
        "model.lora_targets",
        rules.lora_targets,
        is_set("model.lora_rank"),
    ),
    Part(f"{MODEL}.exclude_modules", None, "model.lora_targets"),
    Use(
        f"{ACTOR}.freeze_vision_tower",
        False,
        "model.freeze_vision",
        when=lambda v: not (v.ours("model.lora_rank") or v.ours("model.lora_adapter")),
    ),
    Only(
        f"{MODELS}.lora.{{rank,adapter_path}}",
        (0,),
        f"LoRA runs on FSDP here. Set {MODEL}.lora_rank and actor.backend=fsdp",
    ),
    Only(f"{MODEL}.target_parameters", (), "an adapter here covers linear layers alone"),
    Only(
        f"{{{MODELS}.{{hf_config_path,tokenizer_path}},data.tokenizer}}",
        same_as(f"{MODEL}.path"),
        "the config and tokenizer are those in the model's folder",
    ),
    Only(f"{REF}.model.path", same_as(f"{MODEL}.path"), "the reference is the starting model", has_reference),
    Only(
        f"{{{MODELS},reward.reward_model.model}}.external_lib",
        (),
        "set model.trust_remote_code for a model with its own code",
    ),
    Only(f"{MODELS}.mtp.enable{{,_train,_rollout}}", (False,), "treadle has no multi-token prediction"),
    Only(
        "{*.qat.enable,*.qat_implementation}", (False, "none"), "treadle has no quantisation-aware training"
    ),
    Only(f"{ROLLOUT}.quantization", (), "the sampler here has the trained model's precision"),
    # The data
    Use("data.train_files", "~/data/rlhf/gsm8k/train.parquet", "data.train"),
    Use("data.val_files", None, "data.val", rules.validation_files, rules.ever_validates),
    Part("trainer.val_before_train", True, "data.val"),
    Use("data.prompt_key", "prompt", "data.prompt_key"),
    Use("data.shuffle", True, "data.shuffle"),
    Use("data.max_prompt_length", 512, "data.max_prompt_tokens", rules.longest_prompt),
    Part(f"{ROLLOUT}.prompt_length", "${data.max_prompt_length}", "data.max_prompt_tokens"),
    Use("data.filter_overlong_prompts", False, "data.overlong", rules.overlong_prompts),
    Part("data.truncation", "error", "data.overlong"),
    Use(f"{MODEL}.custom_chat_template", None, "data.chat_template"),
    Use("data.apply_chat_template_kwargs.*", None, "data.chat_template_kwargs.*"),
    Use("data.mm_processor_kwargs.*", None, "model.image_options.*"),
    Only("data.train_max_samples", (-1,), "treadle trains on all rows. Write the subset to a file"),
    Skip("data.val_max_samples", "treadle validates on all rows"),
    Only("data.reward_fn_key", ("data_source",), "the column is data_source here"),
    Only("data.image_key", ("images",), "the column is images here"),
    Only("data.{video_key,audio_key}", ("videos", "audios"), "treadle reads no video or sound"),
    Only("data.{custom_cls.path,sampler.class_path,datagen.path}", (), f"{PLUGIN}. Write the rows to a file"),
    # Sampling
    Use(f"{ROLLOUT}.name", None, "rollout.backend", rules.sampler),
    Use(f"{ROLLOUT}.n", 1, "rollout.n"),
    Use("data.max_response_length", 512, "rollout.max_tokens", rules.longest_response),
    Part(f"{ROLLOUT}.response_length", "${data.max_response_length}", "rollout.max_tokens"),
    Part(f"{ROLLOUT}.max_model_len", None, "rollout.max_tokens"),
    Use(f"{ROLLOUT}.temperature", 1.0, "rollout.temperature"),
    Use(f"{ROLLOUT}.top_p", 1.0, "rollout.top_p"),
    Use(f"{ROLLOUT}.top_k", -1, "rollout.top_k", rules.positive),
    Use(f"{ROLLOUT}.max_num_seqs", 256, "rollout.max_sequences", when=lambda v: not v.ours("rollout.urls")),
    Use(f"{ROLLOUT}.gpu_memory_utilization", 0.5, "rollout.memory_share", when=rules.starts_server),
    Use(
        f"{ROLLOUT}.free_cache_engine",
        True,
        "rollout.sleep",
        lambda on, _: None if on else False,
        rules.starts_server,
    ),
    Use(f"{ROLLOUT}.tensor_model_parallel_size", 2, "rollout.tensor_parallel", when=splits_server),
    Use(f"{ROLLOUT}.data_parallel_size", 1, "rollout.data_parallel", when=splits_server),
    Use(
        f"{ROLLOUT}.expert_parallel_size", 1, "rollout.expert_parallel", rules.sampler_experts, splits_server
    ),
    *(
        Use(
            f"{ROLLOUT}.engine_kwargs.{name}.*",
            None,
            "rollout.server_options.*",
            when=starts(name),
        )
        for name in ("vllm", "sglang")
    ),
    Use(
        "rollout.nnodes",
        0,
        "cluster.samplers",
        rules.own_samplers,
        lambda v: v["rollout.nnodes"] and on_ray(v),
    ),
    Use("rollout.nnodes", 0, "rollout.max_staleness", lambda nodes, _: min(nodes, 1)),
    Part("rollout.n_gpus_per_node", 8, "cluster.samplers"),
    Use(f"{ACTOR}.router_replay.mode", "disabled", "rollout.router_replay", rules.replays_routes),
    Only(f"{ROLLOUT}.do_sample", (True,), "greedy responses leave nothing to learn from"),
    Only(
        f"{ROLLOUT}.{{ignore_eos,use_fire_sampling,over_sample_rate}}",
        (False,),
        "treadle's samplers do not do this",
    ),
    Only(f"{ROLLOUT}.repetition_penalty", (1,), "treadle's samplers do not do this"),
    Only(f"{ROLLOUT}.logprobs_mode", ("processed_logprobs",), "log-probs here are taken after temperature"),
    Only(
        "trainer.v1.trainer_mode",
        ("sync",),
        "steps overlap by another rule here. Set rollout.max_staleness instead",
    ),
    Only(
        "{async_training.*,rollout.total_{rollout_steps,epochs}}",
        (),
        "steps overlap by another rule here. Set rollout.max_staleness instead",
    ),
    Only("trainer.v1.sampler.custom_sampler.path", (), PLUGIN),
    Only(
        "trainer.v1.sampler.sync_refill_failed_groups",
        (False,),
        "a failed response is left out, and not replaced",
    ),
    # Agents, once one of treadle's keys names the tools
    Only(f"{ROLLOUT}.multi_turn.enable", (False,), AGENTS, lambda v: not has_agent(v)),
    Only(f"{ROLLOUT}.agent.default_agent_loop", ("single_turn_agent",), AGENTS, lambda v: not has_agent(v)),
    Only(
        f"{{{ROLLOUT}.{{multi_turn,agent}},data}}.{{*_config_path,function_tool_path,completion_callback,"
        f"custom_async_server.path}}",
        (),
        AGENTS,
    ),
    Use(
        f"{ROLLOUT}.multi_turn.max_assistant_turns",
        1000,
        "agent.max_turns",
        lambda turns, v: min(turns, v[f"{ROLLOUT}.multi_turn.max_user_turns"] + 1),
        has_agent,
    ),
    Part(f"{ROLLOUT}.multi_turn.max_user_turns", 1000, "agent.max_turns"),
    Use(f"{ROLLOUT}.multi_turn.max_parallel_calls", 1, "agent.max_calls", when=has_tools),
    Use(f"{ROLLOUT}.multi_turn.max_tool_response_length", 256, "agent.output_chars", when=has_tools),
    Use(
        f"{ROLLOUT}.multi_turn.format",
        "auto",
        "agent.call_format",
        lambda name, _: {"gpt-oss": "harmony"}.get(name, name),
        has_tools,
    ),
    Only(
        f"{ROLLOUT}.multi_turn.tool_response_truncate_side",
        ("middle",),
        "a long answer loses its middle",
        has_tools,
    ),
    # Validation
    Use("trainer.test_freq", -1, "run.eval_every", rules.at_least_zero),
    Use(
        f"{ROLLOUT}.val_kwargs.temperature",
        0.0,
        "validation.temperature",
        rules.validation_temperature,
        validates,
    ),
    Part(f"{ROLLOUT}.val_kwargs.do_sample", None, "validation.temperature"),
    Use(f"{ROLLOUT}.val_kwargs.n", 1, "validation.n", when=samples_validation),
    Use(f"{ROLLOUT}.val_kwargs.top_p", 1.0, "validation.top_p", when=samples_validation),
    Use(f"{ROLLOUT}.val_kwargs.top_k", -1, "validation.top_k", rules.positive, samples_validation),
    # Rewards
    Use("reward.custom_reward_function.path", None, "reward.function", rules.reward),
    Part("reward.custom_reward_function.name", "compute_score", "reward.function"),
    Part("reward.reward_model.enable", False, "reward.function"),
    Use("reward.custom_reward_function.reward_kwargs.*", None, "reward.options.*"),
    Use("reward.num_workers", 8, "reward.workers"),
    Use(
        "reward.reward_model.model_path",
        None,
        "classifier.path",
        when=is_set("reward.function", "classifier"),
    ),
    Use(
        "reward.reward_model.model.trust_remote_code",
        False,
        "classifier.trust_remote_code",
        when=is_set("classifier.path"),
    ),
    Use("reward.sandbox_fusion.url", None, "sandbox.url", when=is_set("reward.function", "auto")),
    Use("reward.sandbox_fusion.max_concurrent", 64, "sandbox.concurrency", when=is_set("sandbox.url")),
    Use("reward.sandbox_fusion.memory_limit_mb", 1024, "sandbox.memory_mb", when=is_set("sandbox.url")),
    Only("reward.reward_manager.name", ("naive", "dapo", "gdpo", "prime", "batch", "remote"), PLUGIN),
    Only("reward.reward_manager.source", ("register",), PLUGIN),
    # Advantages
    Use("algorithm.adv_estimator", "gae", "algorithm.advantage", rules.advantage),
    Use("algorithm.gamma", 1.0, "algorithm.advantage_options.gamma", when=rules.discounts),
    Use("algorithm.lam", 1.0, "algorithm.advantage_options.lam", when=has_critic),
    Use(
        "algorithm.norm_adv_by_std_in_grpo",
        True,
        "algorithm.advantage_options.divide_by_std",
        when=is_set("algorithm.advantage", "grpo", "grpo_passk"),
    ),
    Use(
        "algorithm.gdpo_reward_keys", [], "algorithm.reward_parts", when=is_set("algorithm.advantage", "gdpo")
    ),
    Use(
        "algorithm.gdpo_reward_weights",
        None,
        "algorithm.advantage_options.weights",
        when=is_set("algorithm.advantage", "gdpo"),
    ),
    Use(f"{OVERLONG}.len", 0, "algorithm.overlong_buffer", rules.overlong_buffer, rules.penalises_length),
    Use(
        f"{OVERLONG}.penalty_factor",
        1.0,
        "algorithm.overlong_factor",
        when=is_set("algorithm.overlong_buffer"),
    ),
    Part(f"{OVERLONG}.enable", False, "algorithm.overlong_buffer"),
    Part("reward.reward_kwargs.max_resp_len", None, "algorithm.overlong_buffer"),
    Use(
        "algorithm.filter_groups.metric",
        "reward",
        "algorithm.filter_groups",
        rules.filter_metric,
        lambda v: v["algorithm.filter_groups.enable"],
    ),
    Part("algorithm.filter_groups.enable", False, "algorithm.filter_groups"),
    Use(
        "algorithm.filter_groups.max_num_gen_batches",
        0,
        "algorithm.filter_rounds",
        rules.filter_rounds,
        is_set("algorithm.filter_groups"),
    ),
    Part("data.gen_batch_size", None, "algorithm.filter_rounds"),
    Use(
        "algorithm.pf_ppo.reweight_method",
        "pow",
        "algorithm.resample",
        when=lambda v: has_critic(v) and v["algorithm.use_pf_ppo"],
    ),
    Part("algorithm.use_pf_ppo", False, "algorithm.resample"),
    Use(
        "algorithm.pf_ppo.weight_pow",
        2.0,
        "algorithm.resample_power",
        when=is_set("algorithm.resample", "pow"),
    ),
    # KL terms
    Use(f"{ACTOR}.kl_loss_coef", 0.001, "algorithm.kl_coef", when=lambda v: v[f"{ACTOR}.use_kl_loss"]),
    Part(f"{ACTOR}.use_kl_loss", False, "algorithm.kl_coef"),
    Use(
        f"{ACTOR}.kl_loss_type",
        "low_var_kl",
        "algorithm.kl_estimator",
        rules.kl_estimator,
        is_set("algorithm.kl_coef"),
    ),
    Use(
        "algorithm.kl_ctrl.kl_coef",
        0.001,
        "algorithm.reward_kl_coef",
        when=lambda v: v.ours("algorithm.advantage") != "gdpo" and v["algorithm.use_kl_in_reward"],
    ),
    Part("algorithm.use_kl_in_reward", False, "algorithm.reward_kl_coef"),
    Use(
        "algorithm.kl_penalty",
        "kl",
        "algorithm.reward_kl_estimator",
        rules.kl_estimator,
        is_set("algorithm.reward_kl_coef"),
    ),
    Use("algorithm.kl_ctrl.target_kl", 0.1, "algorithm.reward_kl_target", when=rules.adapts_kl),
    Part("algorithm.kl_ctrl.type", "fixed", "algorithm.reward_kl_target"),
    Use(
        "algorithm.kl_ctrl.horizon",
        10_000,
        "algorithm.reward_kl_horizon",
        when=is_set("algorithm.reward_kl_target"),
    ),
    # The loss
    Use(f"{ACTOR}.policy_loss.loss_mode", "vanilla", "algorithm.loss", rules.loss),
    Part(f"{CORRECTION}.loss_type", "ppo_clip", "algorithm.loss"),
    *(
        Use(
            f"{ACTOR}.clip_ratio_{side}",
            0.2,
            f"algorithm.loss_options.clip_{side}",
            rules.clip(side),
            loss_is("vanilla", "cispo", "gspo", "geo_mean", "dppo_tv", "dppo_kl", "clip_cov"),
        )
        for side in ("low", "high")
    ),
    Part(f"{ACTOR}.clip_ratio", 0.2, "algorithm.loss_options"),
    Use(
        f"{ACTOR}.clip_ratio_c",
        3.0,
        "algorithm.loss_options.ratio_cap",
        when=loss_is("vanilla", "dppo_tv", "dppo_kl"),
    ),
    Use(f"{ACTOR}.tau_pos", 1.0, "algorithm.loss_options.tau_pos", when=loss_is("sapo")),
    Use(f"{ACTOR}.tau_neg", 1.05, "algorithm.loss_options.tau_neg", when=loss_is("sapo")),
    Use(
        f"{ACTOR}.policy_loss.clip_cov_ratio",
        2e-4,
        "algorithm.loss_options.fraction",
        when=loss_is("clip_cov"),
    ),
    Use(f"{ACTOR}.policy_loss.clip_cov_lb", 1.0, "algorithm.loss_options.cov_low", when=loss_is("clip_cov")),
    Use(f"{ACTOR}.policy_loss.clip_cov_ub", 5.0, "algorithm.loss_options.cov_high", when=loss_is("clip_cov")),
    Use(f"{ACTOR}.policy_loss.kl_cov_ratio", 2e-4, "algorithm.loss_options.fraction", when=loss_is("kl_cov")),
    Use(f"{ACTOR}.policy_loss.ppo_kl_coef", 0.1, "algorithm.loss_options.kl_coef", when=loss_is("kl_cov")),
    Use(
        f"{ACTOR}.policy_loss.dro_beta",
        None,
        "algorithm.loss_options.beta",
        lambda beta, _: float(beta),
        loss_is("dro"),
    ),
    Use(f"{ACTOR}.loss_agg_mode", "token-mean", "algorithm.aggregation", rules.aggregation),
    Use(f"{ACTOR}.loss_agg_mode", "token-mean", "algorithm.other_aggregation", when=rules.adds_others_apart),
    Part(f"{ACTOR}.use_token_level_loss", None, "algorithm.aggregation"),
    Use(
        f"{ACTOR}.loss_scale_factor",
        None,
        "algorithm.length_norm",
        when=lambda v: (
            "seq-mean-token-sum-norm"
            in (v.ours("algorithm.aggregation"), v.ours("algorithm.other_aggregation"))
        ),
    ),
    Use(f"{ACTOR}.entropy_coeff", 0.0, "algorithm.entropy_coef"),
    Use(f"{ACTOR}.ppo_mini_batch_size", 256, "actor.minibatch"),
    Use(f"{ACTOR}.ppo_epochs", 1, "actor.epochs"),
    # Corrections for the sampler
    Use(
        f"{CORRECTION}.bypass_mode",
        False,
        "correction.mode",
        lambda _, v: "bypass" if rules.bypasses(v) else "decoupled",
        lambda v: rules.bypasses(v) or v.ours("rollout.max_staleness"),
    ),
    Use(f"{CORRECTION}.rollout_is", None, "correction.weights", lambda level, _: level or None, rules.weighs),
    Use(
        f"{CORRECTION}.rollout_is_threshold",
        "2.0",
        "correction.cap",
        rules.weight_cap,
        is_set("correction.weights"),
    ),
    Use(
        f"{CORRECTION}.rollout_is_batch_normalize",
        False,
        "correction.normalize",
        when=is_set("correction.weights"),
    ),
    Use(
        f"{CORRECTION}.rollout_rs",
        None,
        "correction.reject",
        rules.rejection,
        lambda v: v[f"{CORRECTION}.rollout_rs"],
    ),
    Part(f"{CORRECTION}.rollout_rs_threshold", None, "correction.reject"),
    Part(f"{CORRECTION}.rollout_rs_threshold_lower", None, "correction.reject"),
    Only(f"{CORRECTION}.rollout_token_veto_threshold", (), "treadle has no veto. See rollout_rs=seq_max_k2"),
    Only(f"{CORRECTION}.use_policy_gradient", (False,), f"write {CORRECTION}.loss_type=reinforce"),
    Only(
        f"{ACTOR}.tis_imp_ratio_cap", (-1,), f"write {CORRECTION}.rollout_is=token and rollout_is_threshold"
    ),
    # The actor, the reference and the critic
    *optimizer(ACTOR, "actor", 1e-6, lambda _: True),
    *layout(ACTOR, "actor", lambda _: True),
    Use(f"{REF}.strategy", None, "reference.backend", lambda _, v: v.ours("actor.backend"), has_reference),
    *layout(REF, "reference", has_reference),
    Use("critic.strategy", None, "critic.backend", lambda _, v: v.ours("actor.backend"), has_critic),
    *optimizer("critic", "critic", 1e-5, has_critic),
    *layout("critic", "critic", has_critic),
    Use("critic.cliprange_value", 0.5, "critic.clip", when=has_critic),
    Use("trainer.critic_warmup", 0, "algorithm.critic_warmup", rules.critic_warmup),
    Only("critic.enable", (True,), "gae needs a critic", has_critic),
    Only(
        "critic.model.path", same_as(f"{MODEL}.path"), "the critic starts from the actor's model", has_critic
    ),
    *(
        Only(
            f"critic.{name}", same_as(f"{ACTOR}.{name}"), "the critic shares this with the actor", has_critic
        )
        for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode", "loss_scale_factor")
    ),
    *(
        Only(
            f"critic.model.{name}",
            same_as(f"{MODEL}.{name}"),
            "the critic shares this with the actor",
            has_critic,
        )
        for name in (
            "lora_rank",
            "lora_alpha",
            "target_modules",
            "exclude_modules",
            "lora_adapter_path",
            "custom_chat_template",
        )
    ),
    Only("critic.model.override_config.*", (), "the critic shares its config with the actor", has_critic),
    Only(f"{MEGATRON}.moe_z_loss_coeff", (0,), "treadle has no z-loss for routers"),
    Only(
        f"{MEGATRON}.moe_router_load_balancing_type",
        ("none", "seq_aux_loss"),
        "treadle balances the experts within each row",
    ),
    Only(
        f"{MEGATRON}.{{moe_router_bias_update_rate,mtp_num_layers,*_dropout}}",
        (0,),
        "treadle's Megatron back end does not do this",
    ),
    Only(
        f"{ROLES}.{{router_replay.{{record,replay}}_file,engine.load_checkpoint_path}}",
        (),
        "treadle reads no such file",
    ),
    Only(f"{{{ACTOR},{REF},critic}}.load_weight", (True,), "treadle starts from the model's weights"),
    # What cannot change what is learned
    Skip(
        f"{{{ROLES},{ROLLOUT}}}.{{ppo_,log_prob_,forward_}}{{micro_batch_size,micro_batch_size_per_gpu,"
        f"max_token_len_per_gpu}}",
        MEMORY,
    ),
    Skip(f"{{{ROLES},{ROLLOUT}}}.{{,log_prob_}}use_dynamic_bsz", MEMORY),
    Skip(
        f"{ROLES}.engine.{{*_offload,offload_policy,activation_*,enable_reentrant,turbo_config.memory.*}}",
        MEMORY,
    ),
    Skip(f"{{{REF},reward.reward_model}}.param_offload", MEMORY),
    Skip(f"{MODELS}.{{enable_gradient_checkpointing,enable_activation_offload,tiled_mlp.*}}", MEMORY),
    Skip(f"{MEGATRON}.{{recompute_*,deallocate_pipeline_outputs,*offload*}}", MEMORY),
    Skip(
        f"{TRAINED}.optim.override_optimizer_config.{{optimizer_cpu_offload,optimizer_offload_fraction,"
        f"overlap_*,pin_cpu_*}}",
        MEMORY,
    ),
    Skip(
        f"{TRAINED}.optim.{{,override_optimizer_config.}}{{use_precision_aware_optimizer,*_dtype,fused,"
        f"foreach,use_torch_optimizer_for_cpu_offload}}",
        KERNELS,
    ),
    Skip(
        f"{{{ROLES}{{,.engine}},{MODELS}}}.{{use_remove_padding,use_fused_kernels,fused_kernel_options.*,"
        "use_liger,use_torch_compile,use_prefix_grouper,entropy_from_logits_*,entropy_checkpointing,"
        f"pad_*}}",
        KERNELS,
    ),
    Skip(
        f"{ROLES}.engine.{{model_dtype,mixed_precision,mixed_precision.*,full_determinism,"
        f"*_implementation,attn_type,force_use_huggingface,spmd_backend}}",
        KERNELS,
    ),
    Skip(
        f"{MEGATRON}.{{*_fusion,*fused*,attention_backend,use_flash_attn,persist_layer_norm,"
        "moe_grouped_gemm,moe_router_dtype,moe_enable_deepep,moe_token_dispatcher_type,"
        "moe_flex_dispatcher_backend,moe_deepep_num_sms,moe_hybridep_num_sms,*overlap*,"
        f"cross_entropy_fusion_impl,use_triton_gdn,use_naive_l2norm,deterministic_mode}}",
        KERNELS,
    ),
    Skip(
        f"{MEGATRON}.{{num_layers_in_*,account_for_*,pipeline_model_parallel_layout}}",
        "the stages have equal layers, unless actor.stage_layers lists them",
    ),
    Skip(f"{MEGATRON}.{{spec,num_query_groups}}", "the model's own config gives its layers"),
    Skip(f"{MEGATRON}.{{seq_length,micro_batch_size}}", MEMORY),
    Skip(
        f"{MEGATRON}.{{context_parallel_{{size,algo}},cp_comm_type,sequence_parallel,variable_seq_lengths}}",
        LAYOUT,
    ),
    Skip(
        f"{ROLES}.engine.{{wrap_policy.*,reshard_after_forward,forward_prefetch,forward_only,"
        "use_orig_params,use_no_sync_*,enable_full_shard,init_device,basic_modules,strategy,max_seq*,"
        f"turbo_config.distributed.*,override_ddp_config.*}}",
        LAYOUT,
    ),
    Skip(
        f"{ROLES}.engine.{{virtual_pipeline_model_parallel_size,{{data,tensor,expert,"
        f"pipeline}}_parallel_*size,sequence_parallel,dynamic_context_parallel,use_distributed_optimizer,"
        f"use_megatron_fsdp}}",
        LAYOUT,
    ),
    Skip(
        f"{ROLES}.engine.{{use_mbridge,vanilla_mbridge,use_dist_checkpointing,dist_checkpointing_*}}",
        "every back end reads its weights from the model's own folder, and not from a converted copy",
    ),
    Skip(f"{ROLES}.{{checkpoint.*,engine.{{ckpt_manager,dist_ckpt_*,distrib_optim_*}}}}", OUTPUTS),
    Skip(f"{TRAINED}.shuffle", "the prompts of a step always reach its updates in a random order"),
    Skip(
        f"{{{REF},critic}}.{{engine.{{seed,override_{{transformer,ddp}}_config}},data_loader_seed,"
        f"router_replay.mode,kl_ctrl.*}}",
        PLUMBING,
    ),
    Skip(
        f"{ROLES}.{{rollout_n,model_engine,nccl_timeout,calculate_entropy,calculate_sum_pi_squared,"
        f"sum_pi_squared_checkpointing,use_rollout_log_probs}}",
        PLUMBING,
    ),
    Skip(
        f"{TRAINED}.optim.{{total_training_steps,zero_indexed_step,use_checkpoint_opt_param_scheduler}}",
        "the schedule spans the run, and spends no step at a rate of 0",
    ),
    Skip(
        f"{{{TRAINED}.optim.{{muon_*,lr_wsd_*,use_layer_wise_*,override_optimizer_config}},{REF}.optim.*}}",
        OFF,
    ),
    Skip(
        f"{{{MODELS}.{{lora,mtp}}.*,*.qat{{,.*}},{ROLLOUT}.{{mtp,quantization_config_file,skip_dump_dir,"
        f"skip.*,multi_turn.{{use_inference_chat_template,tokenization_sanity_check_mode,"
        f"num_repeat_rollouts}}}},skip.*}}",
        OFF,
    ),
    Skip(
        "{data.{custom_cls.name,sampler.class_name,datagen.name},trainer.{resume_from_path,v1.*},"
        "reward.{reward_manager.module.*,reward_model.reward_loop_*}}",
        OFF,
    ),
    Skip(
        f"{ROLLOUT}.{{mode,enforce_eager,cudagraph_capture_sizes,max_num_batched_tokens,"
        f"enable_{{chunked_prefill,prefix_caching,sleep_mode,rollout_routing_replay}},load_format,"
        "layered_summon,layer_name_map.*,limit_images,disable_log_stats,scheduling_policy,"
        f"full_determinism,multi_stage_wake_up}}",
        SERVER,
    ),
    Skip(
        f"{ROLLOUT}.{{calculate_log_probs,skip_tokenizer_init,pipeline_model_parallel_size,"
        "moe_tensor_parallel_size,router_config_path,standalone_*,checkpoint_engine.*,"
        "update_weights_bucket_megabytes,disaggregation.*,server.*,engine_kwargs.trtllm.*,"
        f"agent.{{num_workers,custom_async_server.name}}}}",
        SERVER,
    ),
    Skip(
        "reward.reward_model.{rollout.*,engine.*,model.{use_*,input_tokenizer},strategy,"
        "enable_resource_pool,n_gpus_per_node,nnodes,*micro_batch_size*,*max_token_len_per_gpu,"
        "use_dynamic_bsz,use_reward_loop,launch_reward_fn_async,nccl_timeout,load_weight}",
        "each sampler's worker scores with its own copy of a reward model",
    ),
    Skip(
        f"{{trainer.{{log_val_generations,val_generations_to_log_to_wandb,rollout_data_dir,"
        f"validation_data_dir,max_critic_ckpt_to_keep,*_ckpt_after_load,remove_previous_ckpt_in_save}},"
        f"{OVERLONG}.log}}",
        OUTPUTS,
    ),
    Skip(
        f"{{*profile*,*nsight*,{ROLLOUT}.{{trace.*,prometheus.*,moe_load_balance_metrics_interval}}}}",
        "treadle reports its timings as metrics, and has none of these tools",
    ),
    Skip(
        "data.{val_batch_size,validation_shuffle,dataloader_num_workers,filter_overlong_prompts_workers,"
        "return_*,image_patch_size,cache_dir}",
        PLUMBING,
    ),
    Skip(
        f"{{trainer.{{balance_batch,device,use_v1,use_legacy_worker_impl,esi_redundant_time,ray_*}},"
        f"actor_rollout_ref.{{hybrid_engine,nccl_timeout}},{{data,{MODELS}}}.use_shm,"
        f"critic.model.trust_remote_code}}",
        PLUMBING,
    ),
    Skip(
        "{ray_kwargs.*,ray_init.*,transfer_queue.*,hydra.*,algorithm.filter_groups.max_inflight_gen_batches}",
        PLUMBING,
    ),
    # On-policy distillation, which treadle distill runs
    Use("distillation.enabled", False, "teacher.by_source", rules.teachers, rules.distills),
    *(Part(f"{TEACHERS}.*.{name}", None, "teacher.by_source") for name in ("model_path", "key")),
    Use(
        "distillation.nnodes",
        0,
        "cluster.reference_workers",
        lambda nodes, v: nodes * v["distillation.n_gpus_per_node"],
        lambda v: rules.distills(v) and on_ray(v),
    ),
    Part("distillation.n_gpus_per_node", 8, "cluster.reference_workers"),
    Use(f"{DISTILL}.topk", 32, "distill.top_k", when=compares_top_k),
    Use(f"{DISTILL}.loss_mode", "k3", "distill.tail", lambda *_: "drop", compares_top_k),
    Use(f"{DISTILL}.loss_mode", "k3", "distill.floor", lambda *_: True, compares_top_k),
    Use(f"{DISTILL}.loss_mode", "k3", "distill.estimator", rules.teacher_estimator, rules.distills),
    Part(f"{DISTILL}.use_policy_gradient", False, "distill.estimator"),
    Use(
        f"{DISTILL}.distillation_loss_coef",
        1.0,
        "distill.coef",
        when=lambda v: rules.distills(v) and v[f"{DISTILL}.use_task_rewards"],
    ),
    Part(f"{DISTILL}.use_task_rewards", True, "distill.coef"),
    Use(f"{DISTILL}.loss_max_clamp", None, "distill.clamp", when=rules.distills),
    Only(f"{DISTILL}.log_prob_min_clamp", (), "treadle distill does not clamp log-probs", compares_top_k),
    Only(
        f"{DISTILL}.policy_loss_mode", ("vanilla",), "treadle distill has one policy gradient", rules.distills
    ),
    Only("distillation.teacher_key", ("data_source",), "data_source chooses the teacher", rules.distills),
    Only(
        f"{TEACHERS}.*.inference.temperature",
        same_as(f"{ROLLOUT}.temperature"),
        "set teacher.temperature instead",
        rules.distills,
    ),
    Skip(f"{DISTILL}.clip_ratio{{,_low,_high}}", "no clip binds in the one update of a step"),
    Skip(
        f"{TEACHERS}.*.{{inference.*,num_replicas}}", "teachers run on treadle's engine, and not on servers"
    ),
]

TABLE = [_needing_rewards(row) if isinstance(row, Use) else row for row in _ROWS]
