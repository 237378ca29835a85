// The transcripts of one run, by step and group.

const asList = (value) => (Array.isArray(value) ? value.filter((item) => item && typeof item === "object") : []);
const signed = (value) => (value > 0 ? "+" : "") + number(value);
const direction = (advantage) => (advantage > 0 ? "up" : advantage < 0 ? "down" : "level");
const rewardsOf = (group) => group.samples.map((sample) => sample.reward).filter(Number.isFinite);
const chip = (name, value, kind = "plain") => el(`span.chip.${kind}`, name && el("small", text(name)), text(value));

// A row is what the model saw and wrote after the prompt, in spans that either carry a loss or do not.
function tokensView(rows) {
  const span = ({ text: written, tokens, trained, advantage }) =>
    el(trained ? `mark.${direction(advantage)}` : "span.context", {
      title: `${text(tokens)} tokens, ${trained ? "trained" : "not trained"}` +
        (Number.isFinite(advantage) ? `, mean advantage ${signed(advantage)}` : ""),
    }, text(written));
  return rows.map((row, index) => [
    rows.length > 1 && el("div.role", `row ${index + 1} of ${rows.length}`),
    el("pre", row.after_prompt && el("span.context", "… "), asList(row.spans).map(span)),
  ]);
}

function callView(call) {
  const { name, arguments: given } = call.function ?? call;
  return el("pre.call", el("b", text(name)), " ", text(given));
}

function messagesView(messages) {
  return messages.map((message) => el("div.message",
    el("div.role", text(message.role)),
    el("div",
      message.reasoning_content ? el("pre.context", text(message.reasoning_content)) : null,
      message.content ? el("pre", text(message.content)) : null,
      asList(message.tool_calls).map(callView))));
}

function sampleView(sample, asMessages) {
  const [rows, messages] = [asList(sample.rows), asList(sample.messages)];
  const spans = rows.flatMap((row) => asList(row.spans));
  const trained = sum(spans.filter((span) => span.trained).map((span) => span.tokens));
  const calls = messages.flatMap((message) => asList(message.tool_calls));
  const cut = ["length", "context"].includes(sample.stop_reason);
  let body = el("pre", text(sample.response ?? ""));
  if (messages.length && (asMessages || !rows.length)) body = messagesView(messages);
  else if (rows.length) body = [tokensView(rows), calls.map(callView)];
  return el("article.sample",
    el("header",
      sample.reward != null && chip("reward", number(sample.reward), "strong"),
      Number.isFinite(sample.advantage) && chip("advantage", signed(sample.advantage), direction(sample.advantage)),
      rows.length > 0 && chip("trained", `${number(trained, 9)} of ${number(sum(spans.map((span) => span.tokens)), 9)} tokens`),
      Object.entries(sample.figures ?? {}).map(([name, value]) => chip(name, number(value))),
      sample.stop_reason != null && sample.stop_reason !== "stop" && chip("ended by", sample.stop_reason, cut ? "warn" : "plain")),
    sample.failure ? el("pre.failure", text(sample.failure)) : null,
    body);
}

function groupButton(group, scale, chosen, onclick) {
  const rewards = rewardsOf(group);
  const square = ({ reward, failure }) => failure
    ? el("i.failed", { title: "failed" })
    : el("i", { style: { "--share": `${Math.round(100 * scale(reward ?? 0))}%` }, title: number(reward) });
  return el("button.group", { "aria-pressed": String(chosen), onclick },
    el("span.top", el("b", `group ${text(group.group)}`), el("span", number(sum(rewards) / rewards.length))),
    el("span.squares", group.samples.map(square)),
    rewards.length > 1 && unique(rewards).length === 1 && el("small", "equal rewards"));
}

function transcriptsView(runs) {
  const having = runs.filter((run) => run.transcripts.length);
  if (!having.length) return null;
  const state = { run: having[0], split: null, step: Infinity, group: null, asMessages: false };
  const [controls, groups, detail] = [el("div.controls"), el("nav.groups"), el("div.detail")];
  const node = el("section", { id: "transcripts" }, el("h2", "Transcripts"), controls, el("div.browser", groups, detail));

  function select(id, label, options, chosen, change) {
    const onchange = (event) => show(change(options[event.target.selectedIndex][0]));
    return options.length > 1 && el("select", { id, "aria-label": label, onchange },
      options.map(([value, name]) => el("option", { selected: value === chosen }, name)));
  }

  function show(change) {
    const focused = document.activeElement?.id;
    Object.assign(state, { group: null }, change);
    const splits = unique(state.run.transcripts.map((each) => each.split));
    if (!splits.includes(state.split)) state.split = splits[0];
    const all = state.run.transcripts.filter((each) => each.split === state.split);
    const steps = all.map((each) => each.step);
    state.step = nearest(steps, Math.min(state.step, steps.at(-1)));
    const index = steps.indexOf(state.step);
    const { groups: listed, total } = all[index];
    state.group ??= listed.find((group) => unique(rewardsOf(group)).length > 1) ?? listed[0];
    const { group } = state;
    const count = sum(listed.map((each) => each.samples.length));
    const both = group.samples.some((sample) => sample.rows && sample.messages);
    const move = (id, by, sign, label) =>
      el("button", { id, "aria-label": label, disabled: !all[index + by], onclick: () => show({ step: steps[index + by] }) }, sign);
    put(controls,
      select("run", "Run", having.map((run) => [run, text(run.name)]), state.run, (run) => ({ run })),
      select("split", "Split", splits.map((split) => [split, split === "val" ? "validation" : "training"]), state.split, (split) => ({ split })),
      el("span.stepper",
        move("earlier", -1, "‹", "Earlier step"),
        select("step", "Step", steps.map((step) => [step, `step ${step}`]), state.step, (step) => ({ step })) || el("b", `step ${state.step}`),
        move("later", 1, "›", "Later step")),
      both && select("view", "View", [[false, "as tokens"], [true, "as messages"]], state.asMessages, (asMessages) => ({ asMessages, group })),
      el("span.muted", `${count < total ? `${count} of ${total}` : count} responses`),
      group.samples.some((sample) => sample.rows) && !(both && state.asMessages) && el("span.key",
        el("mark.up", "trained for"), el("mark.down", "trained against"), el("mark.level", "no advantage"), el("span.context", "not trained")));

    const [low, high] = range([0, ...listed.flatMap(rewardsOf)]);
    const scale = (reward) => (high > low ? (reward - low) / (high - low) : 0);
    put(groups, listed.map((each) => groupButton(each, scale, each === group, () => show({ group: each }))));
    const prompt = el("pre.prompt", text(group.prompt ?? ""));
    put(detail,
      el("article.sample",
        el("header", el("b", "Prompt"), group.ground_truth != null && chip("answer", group.ground_truth, "strong"),
          group.data_source != null && chip("source", group.data_source), el("span.muted", text(group.row ?? "").split("/").at(-1))),
        prompt),
      group.samples.map((sample) => sampleView(sample, state.asMessages)));
    requestAnimationFrame(() => prompt.scrollTo(0, prompt.scrollHeight)); // the question is at its end
    document.getElementById(focused)?.focus();
  }

  show({});
  return {
    node,
    open(step, split, among) {
      const run = [state.run, ...having].find((each) => among.includes(each));
      if (!run) return;
      show({ run, step, split });
      node.scrollIntoView();
    },
  };
}
