import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import tiny_models
import torch

from treadle.engines import Engine, EngineOptions, ModelOptions, TrainOptions
from treadle.trainer import RunConfig, load_config
from treadle.trainer.checking.memory import Role, estimate
from treadle.trainer.data.files import read_rows

ROOT = Path(__file__).parent.parent
PAIR = {"prompt": "2+2=", "chosen": "4", "rejected": "five"}


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def check(app, task, capsys):
    """The model has no weights. Gives what the command prints, and checks that it writes nothing."""
    shutil.copytree(tiny_models.folder(), "bare", ignore=shutil.ignore_patterns("*.safetensors"))

    def check(*words, status=0):
        before = sorted(Path().rglob("*"))
        try:
            app("check").main(words)
            assert not status
        except SystemExit as stop:
            assert stop.code == status, capsys.readouterr().err  # noqa: PT017
        assert sorted(Path().rglob("*")) == before
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    check.ppo = [*task, "model.path=bare"]
    return check


def roles(printed):
    return re.findall(r"^(\w+) +0\.\d\d", printed, re.MULTILINE)


def test_it_takes_a_line_of_verl_s(check):
    line = (
        "--verl actor_rollout_ref.model.path=bare data.train_files=train.jsonl data.max_response_length=8 "
        "trainer.n_gpus_per_node=1 trainer.logger=console rollout.backend=native data.train_batch_size=256"
    )
    assert roles(check(*line.split(), "reward.function=gsm8k"))[:2] == ["critic", "actor"]
    teacher = (
        "distillation.enabled=True distillation.teacher_models.teacher_model.model_path=bare "
        "distillation.distillation_loss.use_task_rewards=False"
    )
    assert "Checking for `treadle distill`" in check(*line.split(), *teacher.split())


def test_it_shows_a_prompt_the_lengths_the_answers_scores_and_each_role(check):
    keys = ["reward.function=gsm8k", "data.val=val.jsonl", "algorithm.advantage=gae"]
    printed = check(*check.ppo, *keys, "algorithm.reward_kl_coef=0.1", "data.system_prompt=hi")
    assert "train.jsonl, row 1, as the model gets it:\ns:hi<end>u:0+10=<end>a:\nIts answer is '0'." in printed
    assert re.search(r"data.train +10 +15 +16 +17 +17 +17\n", printed)
    assert (
        "train: the reward gives 10 reference answers, written as `#### ANSWER`, a mean of 1.000" in printed
    )
    assert "val: the reward gives 5 reference" in printed
    assert "warning" not in printed
    assert roles(printed) == ["reference", "critic", "actor", "sampler", "together"]
    assert roles(check(*check.ppo)) == ["actor", "sampler", "together"]


def test_it_names_the_answers_that_the_reward_does_not_accept(check):
    Path("score.py").write_text("def vowels(solution_str, ground_truth): return solution_str == ground_truth")
    write("train.jsonl", [{"prompt": "x", "answer": answer} for answer in ("1", "007", 3, "4")])
    printed = check(*check.ppo)
    assert "a mean of 0.750" in printed
    assert re.search(r"warning: 1 of them .*train.jsonl, row 3.* as int", printed)


def test_a_reward_that_fails_is_a_warning_and_one_that_always_fails_an_error(check):
    Path("score.py").write_text("def vowels(solution_str, ground_truth): return 1 / (9 - int(ground_truth))")
    assert re.search(r"fails on 1 of 10 rows.*\n.*row 10: ZeroDivisionError", check(*check.ppo))
    Path("score.py").write_text("def vowels(): return 1 / 0")
    assert "all 10 calls failed" in check(*check.ppo, status=2)


@pytest.mark.parametrize(
    ("last", "message"),
    [({"prompt": "x" * 300, "level": 1}, "the prompt has 305 tokens"), ({"prompt": "x"}, "takes 'level'")],
)
def test_a_fault_in_the_last_row_is_the_user_s_error(check, last, message):
    Path("score.py").write_text("def vowels(level): return level")
    write("train.jsonl", [{"prompt": "x", "level": 1}] * 3 + [last])
    assert re.search(f"row 4: .*{message}", check(*check.ppo, status=2))


def test_text_of_the_data_cannot_command_the_terminal(check):
    write("train.jsonl", [{"prompt": "x", "answer": "\x1b[2J[red]"}])
    printed = check(*check.ppo)
    assert "\x1b" not in printed
    assert "[red]" in printed


@pytest.mark.parametrize(
    ("words", "name", "engines", "shown"),
    [
        ("data.train=train.jsonl", "sft", "actor", "u:0+10=<end>a:[[0<end>]]"),
        ("data.train=pairs.jsonl", "dpo", "reference actor together", "[[4<end>]]\n\nu:2+2=<end>a:[[five"),
        ("reward_model data.train=pairs.jsonl", "reward_model", "reward_model", "five<end>]]"),
        ("data.val=val.jsonl rollout.backend=native rollout.max_tokens=8", "generate", "sampler", "u:0+5="),
        (
            "data.val=val.jsonl rollout.backend=native rollout.max_tokens=8 reward.function=exact_match",
            *("eval", "sampler", "a mean of 1.000"),
        ),
        (
            "data.train=train.jsonl rollout.backend=native rollout.max_tokens=8 teacher.path=bare",
            *("distill", "teacher actor sampler together", "u:0+10="),
        ),
    ],
)
def test_it_takes_the_config_of_each_app(check, words, name, engines, shown):
    write("pairs.jsonl", [PAIR])
    printed = check(*words.split(), "model.path=bare")
    assert f"`treadle {name}`" in printed
    assert roles(printed) == engines.split()
    assert shown in printed


def test_it_reads_a_config_file_and_checks_a_file_of_responses(check):
    Path("c.yaml").write_text("data: {val: done.jsonl}\nreward: {function: exact_match}")
    write("done.jsonl", [{"responses": ["1"], "answer": "1"}] * 2)
    assert "`treadle eval`" in check("--config", "c.yaml")
    write("done.jsonl", [{"responses": ["1"], "answer": "1"}, {"answer": "1"}])
    assert "row 2: no value for 'responses'" in check("--config=c.yaml", status=2)
    assert "No such file" in check("--config=absent.yaml", status=2)


@pytest.mark.parametrize(
    "keys", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"dtype": "bfloat16", "lora_rank": 2}]
)
def test_the_estimate_has_the_bytes_that_an_engine_holds(keys):
    model, cpu = ModelOptions(path=tiny_models.folder(), **keys), torch.device("cpu")
    config = load_config(
        RunConfig, None, [f"model.path={model.path}", f"model.dtype={model.dtype}", "data.train=d.csv"]
    )
    found, frozen = estimate(
        config, [Role("actor", TrainOptions(), model), Role("reference", EngineOptions(), model)], 64, cpu
    )
    backend = Engine(model, TrainOptions(), device=cpu).backend
    weights = {each.data_ptr(): each.nbytes for each in backend.network.parameters()}
    masters = [each for each in backend.optimizer.masters.values() if each.data_ptr() not in weights]
    moments = [each for state in backend.optimizer.state().values() for each in state.values() if each.ndim]
    assert found.weights == sum(weights.values())
    assert found.optimizer == sum(each.nbytes for each in masters + moments)
    assert found.gradients == sum(each.nbytes for each in backend.optimizer.masters.values())
    assert (frozen.weights < found.weights / 4) == model.has_adapter


def test_a_run_gives_columns_to_rewards_of_both_kinds_and_resumes_a_weighted_mix(train):
    Path("score.py").write_text(
        "def vowels(extra_info, level): return int(level) + (extra_info['level'] != level)\n"
        "def of_trl(prompts, completions, completion_ids, answer, trainer_state, **rest):\n"
        "    chat = [{'role': 'system', 'content': 's'}, {'role': 'user', 'content': f'{answer[0]}?'}]\n"
        "    assert prompts == [chat] * 4 and all(completion_ids)\n"
        "    assert [message['role'] for (message,) in completions] == ['assistant'] * 4\n"
        "    return [10 * trainer_state.global_step] * 4\n"
    )
    write("a.jsonl", [{"answer": f"a{i}", "level": 0} for i in range(5)])
    Path("b.csv").write_text("answer;level\nb0;4\nb1;4\n")
    keys = ["data.train=[a.jsonl,b.csv]", "data.weights=[1,3]", "data.prompt_template={answer}?"]
    keys += ["data.system_prompt=s", "reward.function=[score.py:vowels,score.py:of_trl]"]
    assert [line["critic/score/mean"] for line in train(*keys, "run.dir=whole")] == [3, 13, 23]
    train(*keys, "run.steps=1")
    train(*keys)
    for step in (2, 3):
        whole, resumed = (
            [row["ground_truth"] for _, row in read_rows(f"{run}/samples/train_{step:06}.jsonl", "train")]
            for run in ("whole", "run")
        )
        assert whole == resumed


def test_gsm8k_is_prepared_for_its_reward(check, monkeypatch):
    Path("raw").mkdir()
    for split in ("train", "test"):
        write(f"raw/{split}.jsonl", [{"question": "500+700?", "answer": "<<500+700=1200>>\n#### 1,200"}])
    monkeypatch.setattr("sys.argv", ["prepare.py", "--source=raw", "--to=ready"])
    runpy.run_path(str(ROOT / "examples/gsm8k/prepare.py"), run_name="__main__")
    printed = check(
        *check.ppo, "data.train=ready/train.parquet", "data.val=ready/test.parquet", "reward.function=auto"
    )
    assert "Its answer is '1200'" in printed
    assert (
        "openai/gsm8k: the reward gives 2 reference answers, written as `#### ANSWER`, a mean of 1.0"
        in printed
    )
