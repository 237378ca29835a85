import json
import math
import re

import chromium
import pytest
import yaml

from treadle.trainer.report import Doctor, ReportError, as_text, write_report

PPO = {
    "model": {"path": "tiny", "dtype": "auto"},
    "rollout": {"max_tokens": 8},
    "algorithm": {"advantage": "grpo"},
    "correction": {},
    "actor": {"lr": 0.1},
}
HEALTHY = {
    "critic/score/mean": 0.5,
    "critic/score/min": 0,
    "critic/score/max": 1,
    "critic/advantages/max": 1,
    "response_length/mean": 5,
    "response_length/clip_ratio": 0.1,
    "actor/entropy": 1.0,
    "training/zero_variance_groups": 0.5,
    "training/rollout_probs_diff_mean": 0.004,
    "timing_s/step": 10,
    "timing_s/gen": 6,
    "timing_s/update_actor": 3,
}
HOSTILE = (
    "</script><script>window.hit=1</script><!--<img src=http://127.0.0.1:1/x onerror='window.hit=1'>"
    "$data ${1} &amp; \u2028"
)


def sample(group, text, reward=1.0, **more):
    spans = [{"text": text, "tokens": 3, "trained": True, "advantage": reward - 0.5}]
    spans.append({"text": "a tool's answer", "tokens": 2, "trained": False})
    shared = {"group": group, "row": "a.jsonl, row 1", "prompt": f"question {group}", "ground_truth": "4"}
    return shared | {"reward": reward, "advantage": reward - 0.5, "rows": [{"spans": spans}]} | more


def save(path, steps, samples=(), config=PPO):
    def lines(records):
        return "".join(json.dumps(record) + "\n" for record in records)

    (path / "samples").mkdir(parents=True)
    (path / "config.yaml").write_text(yaml.dump(config))
    (path / "metrics.jsonl").write_text(lines({"step": step} | each for step, each in enumerate(steps, 1)))
    for name, records in dict(samples).items():
        (path / "samples" / f"{name}.jsonl").write_text(lines(records))
    return path


def data_of(report):
    return json.loads(re.search(r'id="data">(.*?)</script>', report.path.read_text(), re.DOTALL)[1])["runs"]


def diagnose(steps, config=PPO):
    doctor = Doctor(config)
    for step, metrics in enumerate(steps, 1):
        doctor.examine(step, HEALTHY | metrics)
    return list(doctor.findings.values())


@pytest.mark.parametrize(
    ("symptom", "key"),
    [
        ({"training/zero_variance_groups": 1.0}, "rollout.n"),
        ({"response_length/clip_ratio": 0.8}, "rollout.max_tokens (now 8)"),
        ({"actor/entropy": 0.02}, "actor.lr (now 0.1)"),
        ({"training/rollout_probs_diff_mean": 0.05}, "correction.weights=token"),
    ],
)
def test_an_illness_is_found_once_it_lasts_and_names_its_key(symptom, key):
    assert not diagnose([{}] * 10 + [symptom] + [{}] * 10)
    (finding,) = diagnose([{}] * 10 + [symptom] * 5)
    assert finding.ongoing
    assert key in str(finding)
    (finding,) = diagnose([{}] * 10 + [symptom] * 5 + [{}] * 5)
    assert not finding.ongoing


def test_what_only_looks_like_an_illness_is_none():
    equal = [{"training/zero_variance_groups": 1.0}] * 9
    assert not diagnose(equal, PPO | {"algorithm": {"advantage": "gae"}})
    assert not diagnose(equal, {"teacher": {}})
    assert not diagnose([{"actor/entropy": 0.05}] * 20)  # it was never higher
    assert not diagnose([{"actor/entropy": math.nan}] * 9)


def test_a_run_that_is_being_written_is_read_as_far_as_it_is_whole(tmp_path):
    run = save(tmp_path, [HEALTHY, HEALTHY | {"actor/entropy": None}], {"train_000001": [sample(0, "é")]})
    with (run / "metrics.jsonl").open("a") as file:
        file.write('\0\0\0\n{"step": 3, "actor/en')
    with (run / "samples/train_000001.jsonl").open("ab") as file:
        file.write('{"group": 1, "response": "é'.encode()[:-1])
    (run / "samples/train_000002.jsonl").touch()
    (read,) = data_of(write_report([run]))
    assert read["curves"]["actor/entropy"] == {"x": [1, 2], "y": [1, None], "n": 2, "last": None}
    assert [(shown["step"], shown["total"]) for shown in read["transcripts"]] == [(1, 1)]
    assert read["left_out"] == ["1 lines of its files are damaged."]


def test_a_long_run_gives_a_small_page_that_keeps_its_spikes_and_says_what_it_lacks(tmp_path):
    steps = [HEALTHY | {"actor/grad_norm": 1000 if step == 1234 else 1} for step in range(1, 3001)]
    long = [sample(index // 8, "<b>" * 3000) for index in range(16)] + [sample(2, "x" * 30_000)]
    run = save(tmp_path, steps, {f"train_{step:06}": long[::-1] for step in range(50, 3001, 50)})
    report = write_report([run])
    (read,) = data_of(report)
    assert report.path.stat().st_size < 9e6
    norm = read["curves"]["actor/grad_norm"]
    assert (len(norm["x"]), norm["x"][norm["high"].index(1000)], max(norm["y"])) == (300, 1240, 100.9)
    assert read["seconds"] == {"step": 30_000, "gen": 18_000, "update_actor": 9000}
    assert [read["transcripts"][end]["step"] for end in (0, -1)] == [50, 3000]
    for words in ("mean of 10 steps", "24 of 60 training steps", "did not fit", "loses its middle"):
        assert any(words in note for note in report.notes)
    (chosen,) = data_of(write_report([run], steps=[100]))[0]["transcripts"]
    assert (chosen["step"], sum(len(group["samples"]) for group in chosen["groups"])) == (100, 17)


def test_it_replaces_only_a_report(tmp_path):
    run = save(tmp_path / "run", [HEALTHY])
    assert write_report([run]).path == write_report([run]).path == run / "report.html"
    (tmp_path / "mine.html").write_text("<!doctype html>\nmine")
    (tmp_path / "link.html").symlink_to(run / "metrics.jsonl")
    for taken in (tmp_path / "mine.html", tmp_path / "link.html", run / "config.yaml", run):
        before = taken.is_file() and taken.read_bytes()
        with pytest.raises(ReportError, match="is not a report"):
            write_report([run], taken)
        assert before == (taken.is_file() and taken.read_bytes())
    with pytest.raises(ReportError, match=f"Name those inside it, such as {run}"):
        write_report([tmp_path])
    with pytest.raises(ReportError, match="no run has samples of step 7"):
        write_report([run], steps=[7])


def test_the_secrets_that_an_older_run_saved_stay_out(tmp_path):
    failed = sample(0, "", failure="opensesame is wrong", row="https://a.test/a.csv?sig=abracadabra, row 1")
    config = PPO | {"judge": {"url": "http://me:opensesame@judge.test"}}
    page = write_report([save(tmp_path, [HEALTHY], {"train_000001": [failed]}, config)]).path.read_text()
    assert "judge.test" in page
    assert not re.search("opensesame|abracadabra", page)


def test_a_terminal_gets_no_control_character():
    assert as_text("\x1b]0;a\x07\r\x9b\u202e\ud800é\t\n") == r"\x1b]0;a\x07\r\x9b\u202e\ud800" + "é\t\n"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    if not chromium.PROGRAM:
        pytest.skip("needs chromium")
    with chromium.browser(tmp_path_factory.mktemp("profile")) as page:
        yield page


def choose(page, name, index):
    page(f"(n => (n.selectedIndex = {index}, n.dispatchEvent(new Event('change'))))({name})")


def test_in_a_browser_hostile_text_stays_text(page, tmp_path):
    call = {"function": {"name": HOSTILE, "arguments": {HOSTILE: 1}}}
    messages = [{"role": HOSTILE, "content": HOSTILE, "tool_calls": [call]}, {"content": [{"type": "image"}]}]
    named = dict.fromkeys(["prompt", "ground_truth", "failure", "stop_reason", "data_source", "row"], HOSTILE)
    hostile = sample(0, HOSTILE + "\0\u202e\ud800", messages=messages, figures={HOSTILE: math.nan}, **named)
    metrics = {f"val-core/{HOSTILE}": 1, f"timing_s/{HOSTILE}": 1, "__proto__": 1, "constructor": 1e308}
    config = PPO | {"model": {"path": HOSTILE}}
    run = save(tmp_path / "<img src=x>", [HEALTHY | metrics], {"train_000001": [hostile]}, config)
    page.open(write_report([run]).path)
    assert page.texts(".sample mark") == [HOSTILE + r"\u0000\u202e" + "\ud800"]
    assert page.texts(".prompt") == page.texts(".failure") == page.texts(".call b") == [HOSTILE]
    choose(page, "view", 1)
    assert page.texts(".message .role")[0] == HOSTILE
    page("document.getElementById('all').click()")
    assert set(page.texts("#curves figcaption")) == {*HEALTHY, *metrics}
    assert page("[window.hit, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert not page.faults


def test_in_a_browser_runs_are_compared_and_transcripts_are_switched(page, tmp_path):
    def samples(run, name):
        return [sample(group, f"{run} {name} {group}", reward) for group in (0, 1) for reward in (0.0, 1.0)]

    names = ("train_000001", "train_000006", "val_000006")
    cut = HEALTHY | {"response_length/clip_ratio": 1}
    runs = [
        save(tmp_path / run / "run", [steps] * 6, {name: samples(run, name) for name in names}, config)
        for run, steps, config in (("a", HEALTHY, PPO), ("b", cut, PPO | {"actor": {"lr": 0.2}}))
    ]
    page.open(write_report(runs, tmp_path / "both.html").path, width=360)
    assert page("document.documentElement.scrollWidth <= innerWidth")
    assert page.texts(".run .title b") == ["a/run", "b/run"]
    assert page.texts(".finding a") == ["Most responses are truncated"]
    assert page.texts("#config > .scroll tr:not(:first-child) > *") == ["actor.lr", "0.1", "0.2"]
    assert page.texts("#time figure:first-child .legend b") == ["60%", "30%", "10%"]
    lines = "#curves figure:first-child g"
    assert len(page.texts(lines)) == 2
    page("document.querySelector('.run input').click()")
    assert len(page.texts(lines)) == 1

    assert page.texts(".sample mark.down") == page.texts(".sample mark.up") == ["a train_000006 0"]
    assert page.texts(".sample .context") == ["a tool's answer"] * 2
    page("earlier.click()")
    page("document.querySelectorAll('.group')[1].click()")
    assert page.texts(".sample mark.up") == ["a train_000001 1"]
    choose(page, "step", 1)
    choose(page, "run", 1)
    assert page.texts(".sample mark.up") == ["b train_000006 0"]
    choose(page, "split", 1)
    assert page.texts(".sample mark.up") == ["b val_000006 0"]
    page("document.querySelector('#curves svg').dispatchEvent(new MouseEvent('click', {clientX: 0}))")
    assert page.texts(".sample mark.up") == ["b train_000001 0"]
    assert not page.faults


def test_in_a_browser_runs_without_samples_or_steps_are_shown(page, tmp_path):
    steps = [
        {"reward_model/loss": 1 / step, "val-core/a/accuracy": 0.5, "timing_s/step": 1} for step in (1, 2)
    ]
    page.open(write_report([save(tmp_path / "pairs", steps, config={})]).path)
    assert page.texts("#curves figcaption b") == ["Validation", "Loss"]
    assert not page.texts("#transcripts")
    assert not page.faults
    page.open(write_report([save(tmp_path / "new", [])]).path)
    assert page.texts("#curves p") == ["No step has ended yet."]
    assert not page.faults
