"""The rules of the table that take more than a line."""

import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle import algos
from treadle.trainer.verl.settings import Refused, Settings

ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
ROLLOUT, REF = "actor_rollout_ref.rollout", "actor_rollout_ref.ref"
CORRECTION = "algorithm.rollout_correction"
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
DISTILL, TEACHERS = "distillation.distillation_loss", "distillation.teacher_models"
SEEDS = (f"{ROLLOUT}.seed", f"{ACTOR}.data_loader_seed", f"{ACTOR}.engine.seed")

Rule = Callable[[Any, Settings], Any]

_ESTIMATORS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
_OWN_AGGREGATION = ("sapo", "geo_mean")
_TRACKERS = ("tensorboard", "wandb", "mlflow")
_ENGINES = ("dp", "fsdp", "fsdp2", "fsdp_turbo", "veomni", "torchtitan", "automodel", "megatron", "mindspeed")


def among(*allowed: Any, **renamed: Any) -> Rule:
    def rule(value: Any, _: Settings) -> Any:
        if value not in (*allowed, *renamed):
            raise Refused(f"treadle has {', '.join(map(str, (*allowed, *renamed)))}")
        return renamed.get(value, value)

    return rule


def is_set(key: str, *values: Any) -> Callable[[Settings], bool]:
    """Whether treadle's `key` is one of `values`, or with none of them is anything."""
    return lambda v: v.ours(key) in values if values else bool(v.ours(key))


def positive(value: Any, _: Settings) -> Any:
    return value if value > 0 else None


def at_least_zero(value: Any, _: Settings) -> Any:
    return max(value, 0)


def listed(value: Any, _: Settings) -> Any:
    return value if isinstance(value, list) else [value]


def sampler(name: str | None, v: Settings) -> str:
    if name is None:
        raise Refused("this key is required. Set it to vllm or sglang, or set rollout.backend=native")
    return among("vllm", "sglang", "native", hf="native")(name, v)


def starts_server(v: Settings) -> bool:
    return v.ours("rollout.backend") != "native" and not v.ours("rollout.urls")


def devices(per_node: int, v: Settings) -> int:
    return per_node * v["trainer.nnodes"]


def cluster_kind(_: int, v: Settings) -> str:
    """One device needs no cluster. It is this machine's accelerator, or else its CPU."""
    count = v.own.get("cluster.workers") or devices(v["trainer.n_gpus_per_node"], v)
    return "ray" if count > 1 or v["rollout.nnodes"] else "local"


def own_samplers(nodes: int, v: Settings) -> int:
    each = (v.ours("rollout.tensor_parallel") or 1) * (v.ours("rollout.data_parallel") or 1)
    return max(1, nodes * v["rollout.n_gpus_per_node"] // each)


def sampler_experts(size: int, v: Settings) -> int:
    """The nearest layout that the server has: vLLM spreads them over all its devices or none."""
    if v.ours("rollout.backend") == "sglang":
        return math.gcd(size, v.ours("rollout.tensor_parallel"))
    return v.ours("rollout.tensor_parallel") * v.ours("rollout.data_parallel") if size > 1 else 1


def engine(name: str, v: Settings) -> str:
    name = v[f"{ACTOR}.strategy"] if name == "dp" else among(*_ENGINES)(name, v)
    if name not in _ENGINES:
        raise Refused(f"treadle has {', '.join(_ENGINES)}", f"{ACTOR}.strategy")
    if name in ("veomni", "torchtitan", "automodel", "fsdp_turbo"):
        v.notes.append(f"FSDP2 runs the model, in place of {name}.")
    return "megatron" if name in ("megatron", "mindspeed") else "fsdp"


def shard_size(size: int, v: Settings) -> int | None:
    return size if 0 < size < v.ours("cluster.workers") else None


def overlong_prompts(drop: bool, v: Settings) -> str:
    if not drop and v["data.truncation"] != "error":
        v.notes.append(
            "Prompts are never cut: one that is too long stops the run, unless data.overlong=drop."
        )
    return "drop" if drop else "error"


def longest_prompt(limit: int, v: Settings) -> int:
    if v[f"{ROLLOUT}.prompt_length"] < limit:
        raise Refused("this cuts prompts, and treadle does not", f"{ROLLOUT}.prompt_length")
    return limit


def longest_response(limit: int, v: Settings) -> int:
    limit = v[f"{ROLLOUT}.response_length"]
    context = v[f"{ROLLOUT}.max_model_len"]
    if context and context < limit + v["data.max_prompt_length"]:
        why = "this shortens the responses to long prompts. Lower data.max_response_length instead"
        raise Refused(why, f"{ROLLOUT}.max_model_len")
    return limit


def seed(first: int | None, v: Settings) -> int:
    """treadle has one seed, which a change to any of verl's changes."""
    seeds = list(dict.fromkeys(value for value in (first, *(v[key] for key in SEEDS)) if value is not None))
    return zlib.crc32(repr(seeds).encode()) if len(seeds) > 1 else sum(seeds)


def run_folder(folder: str, v: Settings) -> str:
    folder = folder or f"checkpoints/{v['trainer.project_name']}/{v['trainer.experiment_name']}"
    path, mode = Path(v.own.get("run.dir", folder)).expanduser(), v["trainer.resume_mode"]
    if mode not in ("auto", "disable"):
        why = "treadle cannot resume verl's checkpoints. Merge one, and start from it as the model"
        raise Refused(why, "trainer.resume_mode")
    if (path / "latest_checkpointed_iteration.txt").exists():
        raise Refused(f"{path} holds a run of verl's, which treadle cannot resume. Name another folder")
    if mode == "disable" and any(path.glob("checkpoints/step_*")):
        raise Refused(f"treadle would resume the run in {path}. Name another folder", "trainer.resume_mode")
    return folder


def trackers(names: Any, v: Settings) -> list[str]:
    names = ["wandb" if name == "tracking" else name for name in listed(names, v)]
    if others := [name for name in names if name not in (*_TRACKERS, "console", "file")]:
        v.notes.append(f"Nothing is sent to {' or '.join(others)}. The metrics are in metrics.jsonl.")
    return [name for name in names if name in _TRACKERS]


def ever_validates(v: Settings) -> bool:
    return v["trainer.val_before_train"] or v["trainer.test_freq"] > 0


def validation_files(files: Any, v: Settings) -> Any:
    if files and not v["trainer.val_before_train"]:
        v.notes.append("There is a validation before the first step all the same; data.val=null has none.")
    return files or None


def validation_temperature(temperature: float, v: Settings) -> float:
    return 0.0 if v[f"{ROLLOUT}.val_kwargs.do_sample"] is False else temperature


def reward(file: str | None, v: Settings) -> str:
    if v["reward.reward_model.enable"]:
        if file:
            raise Refused("a function cannot call the reward model here. See the reward named judge")
        return "classifier"
    if not file:
        v.notes.append("data_source chooses one of treadle's checkers, which score from 0 to 1.")
        return "auto"
    return f"{file.removeprefix('file://')}:{v['reward.custom_reward_function.name']}".removeprefix("pkg://")


def penalises_length(v: Settings) -> bool:
    managed = v["reward.reward_manager.name"] == "dapo" and v.ours("algorithm.advantage") != "gdpo"
    return managed and v[f"{OVERLONG}.enable"] and v[f"{OVERLONG}.penalty_factor"] > 0


def overlong_buffer(tokens: int, v: Settings) -> int:
    if v[key := "reward.reward_kwargs.max_resp_len"] not in (None, v.ours("rollout.max_tokens")):
        raise Refused("here the penalty ends at data.max_response_length, so the two must be equal", key)
    return tokens


def advantage(name: str, v: Settings) -> str:
    name = among(*algos.ADVANTAGES, grpo_vectorized="grpo", rloo_vectorized="rloo")(name, v)
    if name in ("grpo", "rloo") and v.ours("rollout.n") == 1:
        v.notes.append(f"With one response to a prompt, verl's {name} has no baseline, so this has none.")
        v.translated["algorithm.advantage_options.whiten"] = False
        return "reinforce_plus_plus"
    if name == "gpg":
        v.translated["algorithm.advantage_options.count"] = "rewards"
    if name.endswith("token_baseline"):
        v.translated["algorithm.advantage_options.zero_tail"] = True
    return name


def discounts(v: Settings) -> bool:
    names = ("gae", "reinforce_plus_plus")
    return v.ours("algorithm.advantage") in names and v.peek("algorithm.adv_estimator") in names


def bypasses(v: Settings) -> bool:
    return v[f"{CORRECTION}.bypass_mode"] or v[f"{ACTOR}.policy_loss.loss_mode"] == "bypass_mode"


def loss(name: str, v: Settings) -> str:
    name = among(*algos.POLICY_LOSSES, bypass_mode="vanilla")(name, v)
    if not bypasses(v) or (kind := v[f"{CORRECTION}.loss_type"]) == "ppo_clip":
        return name
    if kind != "reinforce" or name not in ("vanilla", "gpg"):
        raise Refused(
            f"this is ppo_clip or reinforce, and reinforce excludes {name}", f"{CORRECTION}.loss_type"
        )
    return "gpg"


def aggregation(mode: str, v: Settings) -> str:
    """With verl's SAPO and GMPO, only the other terms of the loss read the key."""
    if v.ours("algorithm.loss") in _OWN_AGGREGATION:
        return "seq-mean-token-mean"
    if v[f"{ACTOR}.use_token_level_loss"] is False:
        return "seq-mean-token-mean"
    return mode


def adds_others_apart(v: Settings) -> bool:
    others = v.ours("algorithm.kl_coef") or v.peek(f"{ACTOR}.entropy_coeff") or v.ours("critic.backend")
    return v.ours("algorithm.loss") in _OWN_AGGREGATION and bool(others)


def clip(side: str) -> Rule:
    """A side that is set to null, and only that, takes `clip_ratio`."""

    def rule(value: float, v: Settings) -> float:
        if v.given.get(f"{ACTOR}.clip_ratio_{side}", 0) is None:
            return v[f"{ACTOR}.clip_ratio"]
        if f"{ACTOR}.clip_ratio_{side}" not in v.given and v.peek(f"{ACTOR}.clip_ratio") != value:
            v.notes.append(f"As in verl, clip_ratio does not change clip_ratio_{side}, which is {value}.")
        return value

    return rule


def kl_estimator(name: str, v: Settings) -> str:
    plain = among("k1", "k2", "k3", "abs", **_ESTIMATORS)(name.removesuffix("+"), v)
    return f"{plain}+" if name.endswith("+") and plain != "k2" else plain


def adapts_kl(v: Settings) -> bool:
    if not v.ours("algorithm.reward_kl_coef"):
        return False
    if (kind := v["algorithm.kl_ctrl.type"]) not in ("fixed", "adaptive"):
        raise Refused("treadle has fixed, adaptive", "algorithm.kl_ctrl.type")
    return kind == "adaptive"


def filter_metric(name: str, v: Settings) -> str:
    """verl calls a reward that is a bare number `acc`, and treadle's checkers are such."""
    bare = name == "acc" and v.ours("reward.function") in ("auto", "classifier")
    return "score" if bare or name in ("reward", "seq_reward", "seq_final_reward") else name


def filter_rounds(batches: int, v: Settings) -> int:
    if batches <= 0:
        return 1000  # verl has no limit
    prompts = v["data.train_batch_size"]
    return math.ceil(batches * (v["data.gen_batch_size"] or prompts) / prompts)


def weighs(v: Settings) -> bool:
    """With bypass and a ratio in the loss, verl computes the weights for its metrics alone."""
    return v.ours("correction.mode") != "bypass" or v.ours("algorithm.loss") == "gpg"


def bounds(text: Any) -> list[float]:
    """verl writes two as `low_high`."""
    return [float(part) for part in str(text).split("_")]


def weight_cap(threshold: Any, v: Settings) -> float:
    if len(found := bounds(threshold)) == 1:
        return found[0]
    v.translated["correction.keep_between"] = found
    return 2.0


def rejection(names: str, v: Settings) -> dict[str, Any]:
    rules = [name.strip() for name in names.split(",")]
    if (threshold := v[key := f"{CORRECTION}.rollout_rs_threshold"]) is None:
        raise Refused("rollout_rs needs this", key)
    limits = [bounds(part) for part in str(threshold).split(",")]
    chosen: dict[str, Any] = {}
    for rule, limit in zip(rules, limits * len(rules) if len(limits) == 1 else limits, strict=True):
        rule = {"token": "token_k1", "sequence": "seq_sum_k1", "geometric": "seq_mean_k1"}.get(rule, rule)
        if len(limit) == 1 and rule.endswith("k1"):
            limit = [v[f"{key}_lower"] or 1 / limit[0], *limit]
        chosen[rule] = limit if len(limit) > 1 else limit[0]
    return chosen


def replays_routes(mode: str, v: Settings) -> bool:
    return among(disabled=False, R3=True)(mode, v)


def lora_targets(names: Any, v: Settings) -> list[str]:
    left_out = listed(v[f"{MODEL}.exclude_modules"] or [], v)
    if not all(re.fullmatch(r"[.*^$]*(model\\?\.)?(visual|vision\w*)[.*$\\]*", name) for name in left_out):
        why = "an adapter here leaves out the vision tower alone. List the layers in target_modules"
        raise Refused(why, f"{MODEL}.exclude_modules")
    return [] if names == "all-linear" else listed(names, v)


def schedule(role: str) -> Rule:
    def rule(name: str | None, v: Settings) -> str:
        usual = {"veomni": "cosine", "torchtitan": "linear"}.get(v["model_engine"], "constant")
        name = among("constant", "linear", "cosine")(name or usual, v)
        if name != "constant" and (span := v[key := f"{role}.optim.lr_decay_steps"]) not in (
            None,
            v.ours("run.steps"),
        ):
            raise Refused(f"the rate falls over the whole run, and not over {span} steps", key)
        return name

    return rule


def lowest_rate(role: str) -> Rule:
    return lambda share, v: share or v[f"{role}.optim.min_lr"] / (v[f"{role}.optim.lr"] or 1)


def critic_warmup(first: int, v: Settings) -> int:
    """verl names the first step that updates the actor, and holds it back even with no critic."""
    if first > 1 and v.ours("algorithm.advantage") != "gae":
        raise Refused("without a critic, these steps would train nothing")
    return max(first - 1, 0)


def distills(v: Settings) -> bool:
    return v["distillation.enabled"]


def learns_rewards(v: Settings) -> bool:
    return not v.peek("distillation.enabled") or v.peek(f"{DISTILL}.use_task_rewards")


def teachers(_: bool, v: Settings) -> dict[str, str]:
    """A lone teacher reads every row, whatever its key."""
    if v.ours("reference.backend") or v.ours("critic.backend"):
        raise Refused("treadle distill has no critic and no KL term to the starting model")
    if not learns_rewards(v):
        for key in filter(v.peek, (f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_rs")):
            raise Refused("without a reward, treadle distill weighs its tokens in its own way", key)
        v.notes.append("Nothing is scored, so a validation measures the KL to the teacher.")
    v.notes.append("This runs as treadle distill, which is also the command for the printed config.")
    keys = [key for key in v.given if key.startswith(TEACHERS) and key.endswith(".model_path") and v[key]]
    if len(keys) == 1:
        v.translated["teacher.path"] = v[keys[0]]
        return {}
    return {v[key.removesuffix("model_path") + "key"]: v[key] for key in keys}


def teacher_estimator(name: str, v: Settings) -> str:
    """`k1+` has the gradient of verl's policy loss on k1, as long as no clip binds."""
    if not v[key := f"{DISTILL}.use_policy_gradient"]:
        return among("k2", "k3", "abs", mse="k2", low_var_kl="k3", forward_kl_topk="k1+")(name, v)
    if v.ours("actor.epochs") > 1 or v.ours("actor.minibatch") < v.ours("run.prompts_per_step"):
        raise Refused("treadle distill has no clip, so a step must be one update", key)
    return among(k1="k1+", kl="k1+")(name, v)
