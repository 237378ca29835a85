"""`treadle ppo --verl`. The expected values are from verl 0.9.1's configs and source."""

import json
import math
import os
import shlex
from pathlib import Path

import pytest
import tiny_models
import torch
import yaml

from treadle.protocol import UserError
from treadle.trainer import DistillOptions, verl
from treadle.trainer.verl.grammar import parse_value
from treadle.trainer.verl.rows import Part, Use
from treadle.trainer.verl.table import TABLE

A, M, R = "actor_rollout_ref.actor", "actor_rollout_ref.model", "actor_rollout_ref.rollout"
C = "algorithm.rollout_correction"
D, TEACHERS = "distillation.distillation_loss", "distillation.teacher_models"
DISTILL = (
    f"distillation.enabled=True {TEACHERS}.teacher_model.model_path=org/big {D}.loss_mode=k1 "
    f"{D}.use_policy_gradient=True {D}.use_task_rewards=False"
)
GRPO = f"algorithm.adv_estimator=grpo {R}.n=4"


@pytest.fixture
def command(ppo, app, capsys, tmp_path, monkeypatch):
    """Gives the printed config, or None if the line is refused, and what else was said."""
    monkeypatch.chdir(tmp_path)
    app("distill")

    def command(line):
        capsys.readouterr()
        words = shlex.split(line) if isinstance(line, str) else line
        try:
            ppo.main(["--verl", f"{R}.name=vllm", *words, "--print-config"])
        except SystemExit as stop:
            status = stop.code
        else:
            status = 0
        assert status in (0, 2)
        printed = capsys.readouterr()
        return yaml.load(printed.out, yaml.CSafeLoader), printed.err

    return command


def pick(config, expected):
    return {key: config[key.partition(".")[0]][key.partition(".")[2]] for key in expected}


TRANSLATED = {
    "": {
        "algorithm.advantage": "gae",
        "algorithm.advantage_options": {"gamma": 1, "lam": 1},
        "algorithm.loss_options": {"clip_low": 0.2, "clip_high": 0.2, "ratio_cap": 3},
        "algorithm.kl_coef": 0,
        "algorithm.reward_kl_coef": 0,
        "actor.weight_decay": 0.01,
        "actor.minibatch": 256,
        "critic.weight_decay": 0.01,
        "data.epochs": 30,
        "data.max_prompt_tokens": 512,
        "reward.function": "auto",
        "rollout.n": 1,
        "rollout.tensor_parallel": 2,
        "run.prompts_per_step": 1024,
        "run.save_every": 0,
        "cluster.workers": 8,
        "tracking.to": ["wandb"],
    },
    f"{GRPO} {A}.use_kl_loss=True {A}.kl_loss_type=mse algorithm.norm_adv_by_std_in_grpo=false": {
        "algorithm.kl_coef": 0.001,
        "algorithm.kl_estimator": "k2",
        "algorithm.advantage_options": {"divide_by_std": False},
    },
    "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive algorithm.kl_penalty=low_var_kl+": {
        "algorithm.reward_kl_coef": 0.001,
        "algorithm.reward_kl_target": 0.1,
        "algorithm.reward_kl_estimator": "k3+",
    },
    "algorithm.adv_estimator=rloo algorithm.gamma=0.5": {  # one response has no baseline
        "algorithm.advantage": "reinforce_plus_plus",
        "algorithm.advantage_options": {"whiten": False},
    },
    f"algorithm.adv_estimator=gpg {R}.n=2 {A}.policy_loss.loss_mode=gpg": {
        "algorithm.advantage_options": {"count": "rewards"},
        "algorithm.loss_options": {},
    },
    f"algorithm.adv_estimator=gdpo {R}.n=2 +algorithm.gdpo_reward_keys=[a,b] "
    "+algorithm.gdpo_reward_weights=[1,2]": {
        "algorithm.reward_parts": ["a", "b"],
        "algorithm.advantage_options": {"weights": [1, 2]},
    },
    f"{A}.policy_loss.loss_mode=gspo": {
        "algorithm.loss_options": {"clip_low": 0.2, "clip_high": 0.2},
        "algorithm.aggregation": "token-mean",
    },
    f"{A}.policy_loss.loss_mode=sapo +{A}.policy_loss.tau_neg=2": {
        "algorithm.loss_options": {"tau_pos": 1, "tau_neg": 2},
        "algorithm.aggregation": "seq-mean-token-mean",
    },
    f"{A}.policy_loss.loss_mode=sapo {A}.use_kl_loss=True": {
        "algorithm.aggregation": "seq-mean-token-mean",
        "algorithm.other_aggregation": "token-mean",
    },
    f"{A}.policy_loss.loss_mode=kl_cov {A}.policy_loss.kl_cov_ratio=2e-3 {A}.policy_loss.ppo_kl_coef=1": {
        "algorithm.loss_options": {"fraction": 0.002, "kl_coef": 1}
    },
    f"{A}.clip_ratio=0.3 {A}.clip_ratio_high=null": {
        "algorithm.loss_options": {"clip_low": 0.2, "clip_high": 0.3, "ratio_cap": 3}
    },
    f"{GRPO} --config-name=dapo_trainer.yaml data.train_batch_size=8 data.gen_batch_size=24 "
    "algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc "
    "algorithm.filter_groups.max_num_gen_batches=4 reward_model.overlong_buffer.enable=True "
    "reward_model.overlong_buffer.len=64 reward_model.overlong_buffer.penalty_factor=0.5": {
        "algorithm.filter_groups": "score",
        "algorithm.filter_rounds": 12,
        "algorithm.overlong_buffer": 64,
        "algorithm.overlong_factor": 0.5,
    },
    "+reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:9}": {"algorithm.overlong_buffer": None},
    f"{C}.rollout_is=token {C}.rollout_is_threshold=0.5_5.0 \"{C}.rollout_rs='token_k1,seq_max_k2'\" "
    f"\"{C}.rollout_rs_threshold='2,2.5'\"": {
        "correction.keep_between": [0.5, 5],
        "correction.reject": {"token_k1": [0.5, 2], "seq_max_k2": 2.5},
    },
    f"{C}.bypass_mode=true {C}.rollout_is=token": {"correction.mode": "bypass", "correction.weights": None},
    f"{C}.bypass_mode=true {C}.rollout_is=token {C}.loss_type=reinforce": {
        "correction.weights": "token",
        "algorithm.loss": "gpg",
    },
    f"{A}.optim.warmup_style=cosine {A}.optim.lr_warmup_steps_ratio=0.1 trainer.total_training_steps=55 "
    f"{A}.optim.min_lr_ratio=.2 {A}.grad_clip=3 critic.optim.lr=2e-5 trainer.critic_warmup=5": {
        "actor.schedule": "cosine",
        "actor.warmup_ratio": 0.1,
        "actor.min_lr_ratio": 0.2,
        "actor.grad_clip": 3,
        "critic.lr": 2e-5,
        "algorithm.critic_warmup": 4,  # verl updates the actor in step 5
    },
    f"{DISTILL} data.train_batch_size=256 {A}.use_kl_loss=True distillation.nnodes=1": {
        "teacher.path": "org/big",
        "distill.estimator": "k1+",
        "reward.function": None,
        "cluster.reference_workers": 8,
    },
    f"{GRPO} distillation.enabled=True {D}.loss_mode=forward_kl_topk {D}.distillation_loss_coef=0.5 "
    f"+{TEACHERS}.a={{key:x/y.z,model_path:org/a}} +{TEACHERS}.b={{key:w,model_path:org/b}}": {
        "teacher.by_source": {"x/y.z": "org/a", "w": "org/b"},
        "distill.top_k": 32,
        "distill.floor": True,
        "distill.tail": "drop",
        "distill.coef": 0.5,
        "reward.function": "auto",
    },
    f"{A}.optim.lr_warmup_steps=3 {A}.optim.lr_warmup_steps_ratio=.1 critic.optim.lr_warmup_steps_ratio=.2": {
        "actor.warmup_steps": 3,
        "actor.warmup_ratio": 0,
        "critic.warmup_ratio": 0.2,
    },
    f"model_engine=mindspeed {A}.mindspeed.llm_kwargs={{spec:[a,b],seq_length:9,moe_aux_loss_coeff:0.1}}": {
        "actor.backend": "megatron",
        "actor.router_aux_coef": 0.1,
    },
    "model_engine=veomni": {"actor.backend": "fsdp", "actor.schedule": "cosine"},
    f"-cn ppo_megatron_trainer trainer.nnodes=2 {A}.megatron.tensor_model_parallel_size=4 {A}.use_kl_loss=1 "
    f"critic.megatron.pipeline_model_parallel_size=2 {A}.optim.lr_decay_style=linear {A}.optim.min_lr=5e-7 "
    f"{A}.megatron.router_replay.mode=R3 {R}.data_parallel_size=2 {R}.expert_parallel_size=2": {
        "cluster.workers": 16,
        "cluster.nodes": 2,
        "actor.backend": "megatron",
        "actor.min_lr_ratio": 0.5,
        "reference.tensor_parallel": 4,
        "critic.pipeline_parallel": 2,
        "rollout.router_replay": True,
        "rollout.expert_parallel": 4,
    },
    f"actor@{A}=megatron_actor": {"actor.backend": "megatron"},
    f"model_engine=megatron {A}.megatron.tensor_model_parallel_size=4 actor.backend=fsdp": {
        "actor.tensor_parallel": 1,
        "critic.backend": "fsdp",
    },
    f"{A}.ulysses_sequence_parallel_size=2 {A}.fsdp_config.fsdp_size=4 "
    "critic.model.fsdp_config.fsdp_size=2": {
        "actor.sequence_parallel": 2,
        "actor.shard_size": 4,
        "critic.shard_size": 2,
    },
    f"trainer.n_gpus_per_node=1 rollout.backend=native {R}.gpu_memory_utilization=0.7 actor.lr=3": {
        "cluster.kind": "local",
        "rollout.backend": "native",
        "actor.lr": 3,
    },
    "--config-name one_step_off_ppo_trainer trainer.n_gpus_per_node=2 rollout.n_gpus_per_node=6": {
        "cluster.samplers": 3,
        "rollout.max_staleness": 1,
        "correction.mode": "bypass",
    },
    f"{M}.lora_rank=64 {M}.exclude_modules=.*visual.* +{M}.override_config.model_config.rope_theta=1e6": {
        "model.lora_alpha": 16,
        "model.lora_targets": [],
        "model.overrides": {"rope_theta": 1e6},
    },
    f"+{R}.engine_kwargs.vllm.compilation_config={{sizes:[1,2]}} +{R}.engine_kwargs.sglang.page_size=2": {
        "rollout.server_options": {"compilation_config": {"sizes": [1, 2]}}
    },
    "custom_reward_function.path=pkg://my.rewards +custom_reward_function.reward_kwargs.strict=True": {
        "reward.function": "my.rewards:compute_score",
        "reward.options": {"strict": True},
    },
    "reward_model.enable=True reward_model.model.path=org/judge": {
        "reward.function": "classifier",
        "classifier.path": "org/judge",
    },
    f"{R}.multi_turn.enable=True {R}.multi_turn.max_assistant_turns=5 agent.tools=python": {
        "agent.max_turns": 5,
        "agent.output_chars": 256,
    },
    f"data.val_files=org/val {R}.val_kwargs.temperature=0.6 {R}.val_kwargs.n=4 {R}.val_kwargs.top_k=-1": {
        "validation.temperature": 0.6,
        "validation.n": 4,
    },
    "data.val_files=org/val trainer.val_before_train=False": {"data.val": None},
    f"{R}.seed=7 trainer.logger=[console,swanlab,mlflow]": {"run.seed": 7, "tracking.to": ["mlflow"]},
    f"data.train_batch_size=64 '{A}.ppo_mini_batch_size=${{data.train_batch_size}}' {R}.n=3 ~{R}.n "
    "'trainer.experiment_name=b${data.train_batch_size}_${oc.env:NO_SUCH_VARIABLE,x}'": {
        "actor.minibatch": 64,
        "rollout.n": 1,
        "tracking.name": "b64_x",
    },
}


@pytest.mark.parametrize("line", TRANSLATED, ids=range(len(TRANSLATED)))
def test_a_line_means_what_it_means_in_verl(command, line):
    config, said = command(line)
    assert config, said
    assert pick(config, TRANSLATED[line]) == TRANSLATED[line]


def test_paths_start_at_home_or_where_the_user_stands_and_nothing_is_touched(command, tmp_path):
    config, _ = command(["data.train_files=['~/a.parquet', \"b c.parquet\"]", "trainer.experiment_name=one"])
    assert config["data"]["train"] == [str(Path.home() / "a.parquet"), str(tmp_path / "b c.parquet")]
    assert config["run"]["dir"] == str(tmp_path / "checkpoints/verl_examples/one")
    assert not list(tmp_path.iterdir())


def test_each_key_that_is_not_needed_is_listed_as_it_was_typed(command):
    idle = [f"{A}.fsdp_config.param_offload", f"{A}.kl_loss_coef", "critic.optim.lr", f"{A}.tau_pos"]
    config, said = command([*GRPO.split(), f"{A}.optim.lr=1", *(f"{key}=1" for key in idle)])
    assert config == command(f"{GRPO} {A}.optim.lr=1")[0]
    assert set(idle) == {
        word for word in said.split() if word.startswith(("actor_", "critic.", "algorithm."))
    }


def test_all_refused_keys_are_named_at_once(command):
    refused = [
        f"+{A}.optim.lr_warmup_step=3",
        f"+{A}.megatron.override_transformer_config.moe_z_loss_coeff=0.1",
        f"+{A}.megatron.override_transformer_config.fp8=e4m3",
        "+critic.megatron.novel=1",
        f"{A}.optim.optimizer=muon",
        f"{A}.use_kl_loss=yes",
        f"{A}.ppo_epochs=two",
        f"{A}.router_replay.mode=R2",
        f"{A}.policy_loss.loss_mode=mine",
        f"{M}.mtp.enable=True",
        f"{M}.lora.rank=8",
        f"+{M}.override_config.attention_dropout=0.1",
        f"{R}.name=trtllm",
        f"{R}.max_model_len=600",
        f"{R}.multi_turn.tool_config_path=tools.yaml",
        f"{R}.temperature=${{no.such}}",
        f"{R}.top_p=${{{R}.top_p}}",
        "critic.model.path=org/other",
        "critic.ppo_mini_batch_size=7",
        "data.custom_cls.path=mine.py",
        "data.train_max_samples=10",
        "data.train_files=['a",
        "trainer.resume_mode=resume_path",
        "trainer.val_only=True",
        "reward_model.reward_manager=mine",
        "async_training.staleness_threshold=0.5",
        "data@data=mine",
    ]
    config, said = command([*refused, f"{R}.n=4"])
    assert config is None
    named = [line.split(":")[0].strip() for line in said.splitlines()[1:]]
    assert sorted(named) == sorted(key.lstrip("+").partition("=")[0] for key in refused)


def test_a_fault_that_our_own_checks_find_names_verl_s_key(command):
    config, said = command(f"{R}.top_p=2")
    assert config is None
    assert f"rollout.top_p comes from {R}.top_p." in said


def test_a_folder_that_would_not_be_resumed_as_in_verl_is_refused(command):
    Path("ours/checkpoints/step_000001").mkdir(parents=True)
    assert command("trainer.default_local_dir=ours")[0]
    assert "trainer.resume_mode: " in command("trainer.default_local_dir=ours trainer.resume_mode=disable")[1]
    Path("ours/latest_checkpointed_iteration.txt").write_text("3")
    assert "holds a run of verl's" in command("trainer.default_local_dir=ours")[1]


def test_a_hydra_file_is_read_under_the_overrides(command):
    Path("conf/size").mkdir(parents=True)
    Path("conf/size/small.yaml").write_text("train_batch_size: 8\nmax_response_length: 9")
    Path("conf/mine.yaml").write_text(
        "hydra: {searchpath: [x]}\ndefaults: [ppo_trainer, size@data: small, _self_]\n"
        "data: {max_response_length: 10}\ncritic: {optim: {lr: 3e-4, weight_decay: 0.5}}"
    )
    config, _ = command("--config-path=conf --config-name=mine critic.optim.weight_decay=0")
    expected = {
        "run.prompts_per_step": 8,
        "rollout.max_tokens": 10,
        "critic.lr": 3e-4,
        "critic.weight_decay": 0,
    }
    assert pick(config, expected) == expected
    assert "--config-name: other is no file in conf" in command("--config-path=conf --config-name=other")[1]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-6", 1e-6),
        ("0.", 0.0),
        ("1_000", 1000),
        ("007", "007"),
        ("'3'", "3"),
        ("TRUE", True),
        ("no", "no"),
        ("Null", None),
        ("", ""),
        ("uv -v run", "uv -v run"),
        ("[a, 'b, c', [1], ~/d]", ["a", "b, c", [1], "~/d"]),
        (r"{a.\{*\}:{},b:[${c.d}]}", {"a.{*}": {}, "b": ["${c.d}"]}),
        (r"'it\'s \n'", r"it's \n"),
    ],
)
def test_values_are_read_as_hydra_reads_them(text, value):
    assert repr(parse_value(text)) == repr(value)


def test_help_lists_the_table(ppo, capsys):
    with pytest.raises(SystemExit):
        ppo.main(["--verl", "--help"])
    printed = capsys.readouterr().out
    assert all(row.keys in printed for row in TABLE if isinstance(row, Use | Part))


def small(model):
    return [
        *(f"{M}.path={model} data.train_files=train.jsonl data.val_files=val.jsonl".split()),
        *(f"data.train_batch_size=4 {A}.ppo_mini_batch_size=2 trainer.total_training_steps=2".split()),
        *(["data.max_prompt_length=32", "data.max_response_length=8", "trainer.logger=console"]),
        *(["trainer.n_gpus_per_node=1", "trainer.default_local_dir=run", "rollout.backend=native"]),
        *(["custom_reward_function.path=score.py", "custom_reward_function.name=vowels"]),
    ]


def steps():
    return [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]


def test_verl_s_defaults_train_an_actor_and_a_critic_on_the_cpu(ppo, task):
    ppo.main(["--verl", *small(tiny_models.folder()), "algorithm.use_kl_in_reward=True"])
    assert [step["step"] for step in steps()] == [0, 1, 2]
    assert all(step["actor/grad_norm"] > 0 and step["critic/vf_loss"] > 0 for step in steps()[1:])


def test_a_clamp_bounds_the_advantage_of_the_policy_gradient():
    logp = torch.tensor([[-1.0, -2.0, -9.0, -3.0]], requires_grad=True)
    teacher, ones = torch.tensor([[-9.0, -3.0, -1.0, -3.0]]), torch.ones(1, 4)
    given = {"logp": logp, "rollout_logp": logp.detach(), "teacher_logp": teacher, "mask": ones.bool()}
    loss = DistillOptions(clamp=2).as_loss(None)
    loss.function(given | {"entropy": ones, "loss_weight": ones})[0].backward()
    assert logp.grad.tolist() == [[2, 1, -2, 0]]


def test_a_floor_leaves_out_the_tokens_whose_sum_over_the_top_k_is_negative():
    own, ones = torch.tensor([[[-0.5], [-2.0]]], requires_grad=True), torch.ones(1, 2)
    given = dict.fromkeys(["logp", "teacher_logp", "entropy", "loss_weight"], ones) | {"mask": ones.bool()}
    loss = DistillOptions(top_k=1, tail="drop", floor=True).as_loss(None)
    loss.function(given | {"topk_logp": own, "teacher_topk_logp": -ones[..., None]})[0].backward()
    assert own.grad.flatten().tolist() == pytest.approx([0, -math.exp(-1)])


def test_a_line_that_asks_for_distillation_runs_it(ppo, app, task):
    app("distill")
    teacher = f"{TEACHERS}.teacher_model.model_path={tiny_models.folder(seed=1)}"
    ppo.main(
        ["--verl", *DISTILL.split(), *small(tiny_models.folder()), teacher, f"{A}.ppo_mini_batch_size=4"]
    )
    assert [step["actor/grad_norm"] > 0 and "actor/teacher_kl" in step for step in steps()[1:]] == [True] * 2


@pytest.mark.parametrize(
    ("files", "named", "advice"),
    [
        (["model_world_size_2_rank_0.pt"], "", "--backend fsdp --local_dir {} "),
        (["model_world_size_2_rank_0.pt"], "global_step_5", "--backend fsdp --local_dir {} "),
        (
            ["model_world_size_2_rank_0.pt"],
            "global_step_5/actor/huggingface",
            "--backend fsdp --local_dir {} ",
        ),
        (["dist_ckpt/.metadata"], "global_step_5/actor", "--backend megatron --local_dir {} "),
        (["extra/dist_ckpt/.metadata", "model/huggingface/model.safetensors"], "", "{}/model/huggingface:"),
    ],
)
def test_a_checkpoint_of_verl_s_gets_advice(ppo, task, files, named, advice, capsys):
    actor = Path("old/global_step_5/actor").absolute()
    for file in [*files, "huggingface/config.json"]:
        (actor / file).parent.mkdir(parents=True, exist_ok=True)
        (actor / file).touch()
    Path("old/latest_checkpointed_iteration.txt").write_text("5")
    with pytest.raises(SystemExit):
        ppo.main([*task, f"model.path=old/{named}"])
    assert advice.format(actor) in capsys.readouterr().err
    (actor / "huggingface/model.safetensors").touch()
    verl.refuse_checkpoint(str(actor / "huggingface"))
    with pytest.raises(UserError, match="name that folder"):
        verl.refuse_checkpoint(str(actor))


@pytest.fixture
def examples():
    """The overrides of verl's example scripts: JSON Lines with `example` and `overrides`."""
    if not (file := os.environ.get("VERL_COMMANDS")):
        pytest.skip("VERL_COMMANDS names no file")
    return {row["example"]: row["overrides"] for row in map(json.loads, Path(file).read_text().splitlines())}


def test_verl_s_examples_translate_unless_they_need_what_we_lack(examples, command):
    lacking = (
        "custom_cls.path",
        "moe_z_loss_coeff",
        "mtp.enable",
        "rollout_is_batch_normalize",
    )
    results = [command(line) for line in examples.values()]
    assert [said for config, said in results if not config and not any(key in said for key in lacking)] == []
    assert sum(bool(config) for config, _ in results) >= 28


def test_one_of_verl_s_examples_trains_on_the_cpu(examples, ppo, task):
    ppo.main(["--verl", *examples["cispo_trainer/run_qwen3_8b_fsdp"], *small(tiny_models.folder())])
    assert all(step["actor/grad_norm"] > 0 and "actor/kl_loss" in step for step in steps()[1:3])
