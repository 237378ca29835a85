"use strict";
// Builds elements. A string always becomes a text node, so nothing in a run's files is read as markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") for (const pair of Object.entries(value)) node.style.setProperty(...pair);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);
const put = (node, ...children) => node.replaceChildren(...present(children));

// el("p.note", {title: "..."}, "text", child), in which the attributes may be left out.
function el(kind, ...rest) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  return fill(node, rest[0]?.constructor === Object ? rest.shift() : {}, rest);
}

const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Any value as text, with the characters that would hide or reorder others spelled out.
function text(value) {
  const written = typeof value === "string" ? value : (JSON.stringify(value) ?? "");
  return written.replace(
    /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

function number(value, digits = 3) {
  if (!Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return Number(value.toPrecision(digits)).toExponential();
  return (size >= 1000 ? Math.round(value) : value).toLocaleString("en-US", {
    maximumSignificantDigits: size >= 1000 ? 9 : digits,
  });
}

function duration(seconds) {
  if (seconds < 90) return `${number(seconds, 2)} s`;
  return seconds < 5400 ? `${number(seconds / 60, 2)} min` : `${number(seconds / 3600)} h`;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const unique = (values) => [...new Set(values)];
const colour = (index) => (index < 8 ? `var(--c${index})` : `hsl(${(index * 47) % 360} 55% 52%)`);
const dot = (fill) => el("i.dot", { style: { background: fill } });
