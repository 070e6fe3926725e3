// What is chosen, and the three columns that show it.

const index = JSON.parse(byId("index").textContent);
const view = new ListingView();
const ENTRIES = { main: "Each run", prepare: "Once, on the weights" };
const state = { tab: "passes", pass: 0, entry: "main", call: 0, step: "planned", node: -1 };

function update(changes) {
  Object.assign(state, changes);
  const focused = [...document.querySelectorAll("nav button")].indexOf(document.activeElement);
  drawNodes();
  byId("tabs").replaceChildren(...["passes", "kernels"].map((tab) =>
    button("", state.tab === tab, () => update({ tab }), tab[0].toUpperCase() + tab.slice(1))));
  byId("items").replaceChildren(...(state.tab === "passes" ? passRows() : kernelRows()));
  document.querySelectorAll("nav button")[focused]?.focus({ preventScroll: true });
  const step = state.tab === "kernels" && chosenCall() ? drawKernel() : drawPass();
  byId("diff-switch").hidden = step.before === null;
  view.show(step, byId("diff").checked, isFollowed);
}

function chosenCall() {
  return index.calls[state.entry][state.call];
}

function callsOf(node) {
  return Object.keys(ENTRIES).flatMap((entry) =>
    index.calls[entry].flatMap((call, position) => (call.nodes.includes(node) ? [{ entry, call: position }] : [])));
}

// Choosing a node also chooses the kernel that does most of its work.
function follow(node) {
  if (node === state.node) return update({ node: -1 });
  const work = ({ entry, call }) => (entry === "main" ? 1 + index.calls[entry][call].flops : 0);
  update({ node, ...callsOf(node).sort((a, b) => work(b) - work(a))[0] });
  byId("items").querySelector('[aria-pressed="true"]')?.scrollIntoView({ block: "nearest" });
}

function isFollowed(listing, line) {
  return listing.marks?.[state.node]?.includes(line) ?? false;
}

function drawNodes() {
  const wanted = byId("filter").value.toLowerCase();
  byId("nodes").replaceChildren(...index.nodes.flatMap((node, n) => {
    if (!`${node.name} ${node.operator}`.toLowerCase().includes(wanted)) return [];
    const row = button("row", n === state.node, () => follow(n), element("span", "name", node.name), element("span", "faint", node.operator));
    return [Object.assign(row, { title: node.name })];
  }));
}

function changes(step) {
  if (!step.added && !step.removed) return [];
  return [element("span", "plus", `+${step.added}`), element("span", "minus", `-${step.removed}`)];
}

// The passes that run on each kernel, with their times added up.
const kernelPasses = new Map();
for (const step of Object.values(index.kernels).flatMap((kernel) => kernel.steps)) {
  if (step.pass) kernelPasses.set(step.name, (kernelPasses.get(step.name) ?? 0) + step.seconds);
}

function passRows() {
  const longest = Math.max(...index.passes.map((step) => step.seconds ?? 0), ...kernelPasses.values());
  const timing = (seconds) => (seconds === undefined ? [] : [
    element("span", "time faint", milliseconds(seconds)), track([[0, seconds / longest, "written"]]),
  ]);
  return [
    element("h3", "", "On the whole model"),
    ...index.passes.map((step, pass) => button("row", pass === state.pass, () => update({ pass }),
      element("span", "name", step.name), ...changes(step), ...timing(step.seconds))),
    element("h3", "", "On each kernel"),
    ...[...kernelPasses].map(([name, seconds]) => button("row", false, () => update({ tab: "kernels", step: name }),
      element("span", "name", name), ...timing(seconds))),
  ];
}

function kernelRows() {
  return Object.entries(ENTRIES).filter(([entry]) => index.calls[entry].length).flatMap(([entry, heading]) => [
    element("h3", "", `${heading}: ${grouped(index.arenas[entry])} bytes of arena`),
    kernelGraph(index, entry, state, (entry, call) => update({ entry, call })),
  ]);
}

function drawPass() {
  const step = index.passes[state.pass], calls = callsOf(state.node);
  const kernels = calls.map((at) => button("", false, () => update({ tab: "kernels", ...at }), index.calls[at.entry][at.call].kernel));
  const declined = new Set(calls.flatMap((at) => index.calls[at.entry][at.call].declined));
  byId("details").replaceChildren(element("h2", "", step.pass ?? step.name), definitions([
    ["Following", state.node < 0 ? [] : [index.nodes[state.node].name]],
    ["Ends up in", kernels.length || state.node < 0 ? kernels : ["no kernel: it was folded, or became a view"]],
    ["Declined", [...declined].map((why) => element("div", "declined", why))],
  ]));
  byId("steps").replaceChildren(step.pass ? `The IR after ${step.name}` : "The IR before any pass");
  return step;
}

function drawKernel() {
  const call = chosenCall();
  // The passes on the entry points belong to no kernel, so they are offered with every one.
  const steps = [...index.kernels[call.kernel].steps, ...index.kernels["entry points"]?.steps.filter((each) => each.pass) ?? []];
  const step = steps.find((each) => each.name === state.step) ?? steps[0];
  const menu = element("select", "", ...steps.map((each) =>
    new Option(each.pass ? `after ${each.name} (${milliseconds(each.seconds)})` : each.name, each.name, false, each === step)));
  menu.setAttribute("aria-label", "Step");
  menu.addEventListener("change", () => {
    update({ step: menu.value });
    byId("steps").firstChild.focus();
  });
  byId("details").replaceChildren(...callDetails(index, call, follow));
  byId("steps").replaceChildren(menu, " ", ...changes(step).flatMap((each) => [each, " "]));
  return step;
}

byId("summary").textContent = [
  index.target, `-O${index.level}`, `${index.nodes.length} ONNX nodes`, `${index.calls.main.length} kernel calls`,
  ...Object.entries(index.typical).map(([name, size]) => `typical ${name}=${size}`),
].join(" \u00b7 ");
byId("filter").addEventListener("input", drawNodes);
byId("diff").addEventListener("change", () => update({}));
update({});
