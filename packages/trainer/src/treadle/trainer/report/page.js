// The page: the runs, what ails them, their curves, their time, their transcripts and their configs.

const { made, runs } = JSON.parse(document.getElementById("data").textContent);
runs.forEach((run, index) => Object.assign(run, { colour: colour(index), shown: true }));
const shownRuns = () => runs.filter((run) => run.shown);
const curveOf = (run, metric) => (Object.hasOwn(run.curves, metric) ? run.curves[metric] : null);
const metrics = unique(runs.flatMap((run) => Object.keys(run.curves))).sort();

// The charts that are shown first, where a run has them.
const HEADLINES = [
  [/^critic\/score\/mean$/, "Reward"],
  [/^val-core\//, "Validation"],
  [/^(actor|reward_model)\/loss$/, "Loss", (run) => !curveOf(run, "actor/pg_loss")], // a policy gradient's says little
  [/^(?!val-).*accuracy$/, "Accuracy"],
  [/^(?!val-).*margins?$/, "Margin"],
  [/^actor\/teacher_kl$/, "KL to the teacher"],
  [/^response_length\/mean$/, "Response length"],
  [/^actor\/entropy$/, "Entropy"],
  [/^training\/zero_variance_groups$/, "Groups with equal rewards"],
  [/^response_length\/clip_ratio$/, "Truncated responses"],
  [/^(actor|reward_model)\/grad_norm$/, "Gradient norm"],
  [/^training\/rollout_probs_diff_mean$/, "Sampler mismatch"],
  [/^actor\/kl_loss$/, "KL to the reference"],
  [/^critic\/vf_loss$/, "Value loss"],
  [/^num_tool_calls\/mean$/, "Tool calls"],
  [/^perf\/throughput$/, "Tokens a second"],
];

const PHASES = new Map([
  ["gen", "generate and score"],
  ["old_log_prob", "log-probs"],
  ["ref", "reference"],
  ["values", "values"],
  ["update_actor", "update actor"],
  ["update_critic", "update critic"],
  ["update_weights", "send weights"],
  ["testing", "validate"],
  ["data", "read data"],
]);
const BESIDE_STEP = ["testing"]; // timing_s/step does not count it

const transcripts = transcriptsView(runs);
const curves = el("div.charts");
const times = el("div.times");
const longest = Math.max(...runs.map((run) => run.step ?? 0));
const smoothing = el("input", { type: "range", min: 0, max: 0.95, step: 0.05, value: longest > 30 ? 0.6 : 0, oninput: drawCurves });
const search = el("input", { id: "search", type: "search", placeholder: `Find among ${metrics.length} metrics`, "aria-label": "Find a metric", oninput: drawCurves });
const everything = el("input", { id: "all", type: "checkbox", onchange: drawCurves });

function runCard(run) {
  const figure = (label, metric) => {
    const curve = metric && curveOf(run, metric);
    return curve && el("div", { title: text(metric) }, el("small", label), el("b",
      curve.n > 1 && el("span.muted", `${number(curve.y[0])} → `), number(curve.last)));
  };
  const loss = ["actor/loss", "reward_model/loss"].find((metric) => curveOf(run, metric));
  const onchange = (event) => {
    run.shown = event.target.checked;
    drawCurves();
    drawTimes();
  };
  const seconds = sum(["step", ...BESIDE_STEP].map((phase) => run.seconds[phase] ?? 0));
  return el("label.run", { style: { "--run": run.colour } },
    el("div.title", runs.length > 1 && el("input", { type: "checkbox", checked: true, onchange }), el("b", text(run.name)),
      el("span.muted", text(run.config["model.path"] ?? "").split("/").at(-1))),
    el("div.figures",
      figure("reward", "critic/score/mean") ?? figure("loss", loss),
      figure("validation", Object.keys(run.curves).find((metric) => metric.startsWith("val-core/"))),
      el("div", el("small", run.finished ? "steps" : "steps so far"), el("b", number(run.step ?? 0, 9))),
      el("div", el("small", "time"), el("b", duration(seconds)))));
}

function findingView(run, finding) {
  const withKeys = (advice) => text(advice).split(/\b([a-z]+\.[a-z_]+(?:=\w+)?)/).map((part, index) => (index % 2 ? el("code", part) : part));
  const onclick = () => {
    search.value = finding.metric;
    drawCurves();
  };
  return el(finding.ongoing ? "div.finding" : "div.finding.over",
    el("div.title", el("a", { href: "#curves", onclick }, finding.title),
      el("span.muted", runs.length > 1 && [dot(run.colour), `${text(run.name)}, `],
        finding.ongoing ? `first at step ${finding.first}` : `steps ${finding.first} to ${finding.last}, and over since`)),
    el("p", `In the ${finding.ongoing ? "latest" : "last such"} steps, ${finding.evidence}. `, withKeys(finding.advice)));
}

function drawCurves() {
  const having = (metric) => shownRuns().filter((run) => curveOf(run, metric));
  const wanted = search.value.trim().toLowerCase();
  let charts = HEADLINES.flatMap(([pattern, title, suits = () => true]) =>
    metrics.filter((metric) => pattern.test(metric) && having(metric).some(suits)).slice(0, 4).map((metric) => [metric, title]));
  if (wanted || everything.checked || !charts.length) {
    charts = metrics.filter((metric) => metric.toLowerCase().includes(wanted) && having(metric).length).map((metric) => [metric]);
  }
  put(curves, charts.map(([metric, title]) => {
    const lines = having(metric).map((run) => ({ name: text(run.name), colour: run.colour, curve: run.curves[metric] }));
    const validation = metric.startsWith("val-");
    const open = (step) => transcripts?.open(step, validation ? "val" : "train", having(metric));
    return el("figure",
      el("figcaption", { title: text(metric) }, el("b", title ?? text(metric)), title && el("small", text(metric))),
      lineChart(text(metric), lines, validation ? 0 : Number(smoothing.value), open));
  }), !charts.length && el("p.muted", metrics.length ? "No metric matches." : "No step has ended yet."));
}

function timeView(run) {
  const phases = unique([...PHASES.keys(), ...runs.flatMap((each) => Object.keys(each.seconds))]).filter((phase) => phase !== "step");
  const own = phases.filter((phase) => run.seconds[phase] > 0 && curveOf(run, `timing_s/${phase}`));
  const { x: steps, y: wholes } = run.curves["timing_s/step"];
  const layer = (phase) => {
    const { x, y } = run.curves[`timing_s/${phase}`];
    const values = steps.map((step) => y[x.indexOf(step)] ?? 0);
    return { name: PHASES.get(phase) ?? text(phase), colour: colour(phases.indexOf(phase)), values, total: run.seconds[phase] };
  };
  const inside = own.filter((phase) => !BESIDE_STEP.includes(phase)).map(layer);
  inside.push({
    name: "other",
    colour: "var(--faint)",
    values: wholes.map((whole, index) => Math.max(0, whole - sum(inside.map(({ values }) => values[index])))),
    total: Math.max(0, run.seconds.step - sum(inside.map(({ total }) => total))),
  });
  const all = [...inside, ...own.filter((phase) => BESIDE_STEP.includes(phase)).map(layer)];
  const whole = sum(all.map(({ total }) => total));
  return el("figure",
    el("figcaption", el("b", runs.length > 1 && dot(run.colour), text(run.name)),
      el("small", `${duration(run.seconds.step / run.curves["timing_s/step"].n)} a step`)),
    el("div.shares", all.map(({ name, colour, total }) => el("i", { title: name, style: { background: colour, flex: total / whole } }))),
    el("div.legend", all.filter(({ total }) => total >= whole / 200).map(({ name, colour, total }) =>
      el("span", { title: duration(total) }, dot(colour), name, el("b", `${Math.round((100 * total) / whole)}%`)))),
    stackedChart("The seconds of each step", steps, inside));
}

function drawTimes() {
  put(times, shownRuns().filter((run) => run.seconds.step > 0).map(timeView));
}

function configView() {
  const keys = unique(runs.flatMap((run) => Object.keys(run.config)));
  const table = (listed) => el("div.scroll", el("table",
    runs.length > 1 && el("tr", el("th"), runs.map((run) => el("th", dot(run.colour), text(run.name)))),
    listed.map((key) => el("tr", el("th", text(key)), runs.map((run) => el("td", text(run.config[key] ?? "–")))))));
  const differing = keys.filter((key) => key !== "run.dir" && unique(runs.map((run) => run.config[key]).filter((value) => value != null)).length > 1);
  return el("section", { id: "config" },
    el("h2", differing.length ? "Where the configs differ" : "Config"),
    differing.length > 0 && table(differing),
    el("details", el("summary", `All ${keys.length} keys`), table(keys)));
}

const leftOut = runs.flatMap((run) => run.left_out.map((note) => el("li", el("b", `${text(run.name)}: `), note)));
const sections = [["curves", "Curves"], ["time", "Time"], transcripts && ["transcripts", "Transcripts"], ["config", "Config"], leftOut.length && ["left-out", "Left out"]];
document.title = `${runs.map((run) => text(run.name)).join(", ")} · treadle report`;
document.body.append(
  el("header.bar", el("h1", "treadle ", el("span.muted", "report")),
    el("nav", sections.filter(Boolean).map(([id, name]) => el("a", { href: `#${id}` }, name))), el("span.muted.made", made)),
  el("main",
    el("div.runs", runs.map(runCard)),
    el("div.findings", runs.map((run) => run.findings.map((finding) => findingView(run, finding)))),
    el("section", { id: "curves" },
      el("div.controls", el("h2", "Curves"), search, el("label", everything, "all"), el("label", "smoothing", smoothing)), curves),
    el("section", { id: "time" }, el("h2", "Where the time went"), times),
    transcripts?.node,
    configView(),
    leftOut.length > 0 && el("section", { id: "left-out" }, el("h2", "Left out of this page"), el("ul", leftOut))));
drawCurves();
drawTimes();
