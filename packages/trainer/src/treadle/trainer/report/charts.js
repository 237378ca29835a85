// Line charts and stacked bars, drawn at the size that they have on the screen.

const MARGIN = { left: 46, right: 10, top: 8, bottom: 20 };

function ticks(low, high, count, smallest = 0) {
  const rough = (high - low) / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(smallest, unit * ([1, 2, 5].find((factor) => factor * unit >= rough) ?? 10));
  const first = Math.ceil(low / gap - 1e-9);
  const length = Math.floor(high / gap + 1e-9) - first + 1;
  return Array.from({ length: Math.min(length, 20) }, (_, index) => (first + index) * gap + 0);
}

function range(values) {
  const finite = values.filter(Number.isFinite);
  return finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 1];
}

// `draw(x, y)` gives the marks, and `describe(step)` the nearest step with the rows of its tooltip.
function plot({ label, steps, values, draw, describe, onpick }) {
  const box = el("div.plot");
  const tip = el("div.tip", { hidden: true });
  const [first, last] = steps[0] < steps[1] ? steps : [Math.max(0, steps[0] - 1), steps[0] + 1];
  const flat = values[1] - values[0] <= 1e-5 * Math.abs(values[0]);
  const pad = flat ? Math.abs(values[0]) / 10 || 1 : (values[1] - values[0]) / 16;
  const [low, high] = [values[0] >= 0 ? Math.max(0, values[0] - pad) : values[0] - pad, values[1] + pad];

  new ResizeObserver(() => {
    const [width, height] = [box.clientWidth, box.clientHeight];
    if (!width) return;
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const x = (step) => MARGIN.left + ((step - first) / (last - first)) * (right - MARGIN.left);
    const y = (value) => bottom - ((value - low) / (high - low)) * (bottom - MARGIN.top);
    const at = (event) => {
      const along = (event.clientX - box.getBoundingClientRect().left - MARGIN.left) / (right - MARGIN.left);
      return describe(first + along * (last - first));
    };
    const cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: bottom, visibility: "hidden" });
    const onpointermove = (event) => {
      const { step, rows } = at(event);
      fill(cursor, { x1: x(step), x2: x(step), visibility: "visible" }, []);
      put(tip, el("b", `step ${number(step, 9)}`), rows.map(([fill, name, value]) =>
        el("div", dot(fill), el("span", name), el("b", value))));
      tip.hidden = false;
      const beside = x(step) > width / 2 ? x(step) - tip.offsetWidth - 10 : x(step) + 10;
      tip.style.left = `${Math.max(0, beside)}px`;
    };
    const onpointerleave = () => {
      tip.hidden = true;
      cursor.setAttribute("visibility", "hidden");
    };
    const onclick = (event) => onpick?.(at(event).step);
    const short = (value) => (Math.abs(value) >= 1e4 && Math.abs(value) < 1e9 ? `${number(value / 1e3)}k` : number(value, 4));
    put(box, svg("svg", { width, height, role: "img", "aria-label": label, onpointermove, onpointerleave, onclick },
      ticks(low, high, 5).map((value) => [
        svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
        svg("text", { x: MARGIN.left - 6, y: y(value) + 3.5, "text-anchor": "end" }, short(value)),
      ]),
      ticks(first, last, width / 64, 1).map((step) =>
        svg("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, short(step))),
      draw(x, y), cursor), tip);
  }).observe(box);
  return box;
}

function nearest(steps, step) {
  return steps.reduce((best, other) => (Math.abs(other - step) < Math.abs(best - step) ? other : best));
}

// An exponential mean without the bias towards its start.
function smoothed(values, weight) {
  let [total, count] = [0, 0];
  return values.map((value) => {
    if (value === null) return null;
    [total, count] = [total * weight + value, count * weight + 1];
    return total / count;
  });
}

// A value that was not finite leaves a gap.
function trace(steps, values, x, y) {
  const move = (value, index) =>
    `${index && values[index - 1] !== null ? "L" : "M"}${x(steps[index]).toFixed(1)} ${y(value).toFixed(1)}h0`;
  return values.map((value, index) => (value === null ? "" : move(value, index))).join("");
}

// `lines` are {name, colour, curve}.
function lineChart(label, lines, smoothing, onpick) {
  const steps = unique(lines.flatMap(({ curve }) => curve.x));
  const marks = ({ colour, curve }, x, y) => {
    const weight = curve.x.length > 12 ? smoothing : 0;
    const known = [...curve.x.keys()].filter((index) => curve.y[index] !== null);
    const edge = (values) => known.map((index) => `${x(curve.x[index])},${y(values[index])}`);
    return svg("g", { style: { color: colour } },
      curve.low && svg("polygon", { class: "band", points: [...edge(curve.low), ...edge(curve.high).reverse()].join(" ") }),
      weight > 0 && svg("path", { class: "raw", d: trace(curve.x, curve.y, x, y) }),
      svg("path", { d: trace(curve.x, smoothed(curve.y, weight), x, y) }),
      curve.x.length <= 12 && known.map((index) => svg("circle", { cx: x(curve.x[index]), cy: y(curve.y[index]), r: 2.5 })));
  };
  return plot({
    label,
    onpick,
    steps: range(steps),
    values: range(lines.flatMap(({ curve }) => [...curve.y, ...(curve.low ?? []), ...(curve.high ?? [])])),
    draw: (x, y) => lines.map((line) => marks(line, x, y)),
    describe(near) {
      const step = nearest(steps, near);
      const there = lines.filter(({ curve }) => curve.x.includes(step));
      const rows = there.map(({ name, colour, curve }) => [colour, name, number(curve.y[curve.x.indexOf(step)], 4)]);
      return { step, rows };
    },
  });
}

// `layers` are {name, colour, values}, with a value for each of `steps`.
function stackedChart(label, steps, layers) {
  const width = steps.length > 1 ? steps[1] - steps[0] : 1;
  const tops = (count) => steps.map((_, index) => sum(layers.slice(0, count).map(({ values }) => values[index])));
  const share = steps.length > 60 ? 0.52 : 0.4;
  return plot({
    label,
    steps: [steps[0] - width * 0.6, steps.at(-1) + width * 0.6],
    values: [0, Math.max(...tops(layers.length))],
    draw: (x, y) => layers.map(({ colour }, count) => {
      const [below, above] = [tops(count), tops(count + 1)];
      const bar = (step, index) =>
        `M${x(step - width * share)} ${y(below[index])}V${y(above[index])}H${x(step + width * share)}V${y(below[index])}z`;
      return svg("path", { class: "bars", style: { color: colour }, d: steps.map(bar).join("") });
    }),
    describe(near) {
      const step = nearest(steps, near);
      return { step, rows: layers.map(({ name, colour, values }) => [colour, name, duration(values[steps.indexOf(step)])]) };
    },
  });
}
