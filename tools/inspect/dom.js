"use strict";
// Builds elements. Strings become text nodes, so no name from a model is ever read as markup.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function button(className, pressed, action, ...children) {
  const made = element("button", className, ...children);
  made.setAttribute("aria-pressed", pressed);
  made.addEventListener("click", action);
  return made;
}

// A bar with a span for each [start, length, class], as shares of its width.
function track(parts) {
  return element("span", "track", ...parts.map(([start, length, className]) => {
    const span = element("span", className);
    Object.assign(span.style, { left: `${100 * start}%`, width: `${100 * length}%` });
    return span;
  }));
}

// Pairs of a term and what it stands for. Those with nothing to say are left out.
function definitions(pairs) {
  const said = pairs.filter(([, parts]) => parts.length);
  return element("dl", "", ...said.flatMap(([term, parts]) => [element("dt", "", term), element("dd", "", ...parts)]));
}

const milliseconds = (seconds) => `${(seconds * 1e3).toFixed(seconds < 0.1 ? 1 : 0)} ms`;
const grouped = (number) => number.toLocaleString("en-US");
