// The kernel graph, and the facts about one call.

const ROW_HEIGHT = 24, DOT_X = 50;

// A row for each call, in the order in which they run. An arc joins a kernel to each that it reads.
function kernelGraph(index, entry, state, choose) {
  const calls = index.calls[entry], chosen = state.entry === entry ? state.call : -1;
  const picture = shape("svg", { width: DOT_X + 10, height: calls.length * ROW_HEIGHT, "aria-hidden": true });
  const y = (position) => (position + 0.5) * ROW_HEIGHT;
  calls.forEach((call, position) => {
    for (const source of call.after) {
      const bend = DOT_X - Math.min(60, 16 * Math.log2(position - source));
      const d = `M${DOT_X} ${y(source)} C${bend} ${y(source)} ${bend} ${y(position)} ${DOT_X} ${y(position)}`;
      picture.append(shape("path", { d, class: [source, position].includes(chosen) ? "near" : "" }));
    }
  });
  calls.forEach((call, position) => {
    picture.append(shape("circle", { cx: DOT_X, cy: y(position), r: 4, class: kindOf(call) }));
  });
  const rows = calls.map((call, position) => button(
    `row ${call.nodes.includes(state.node) ? "followed" : ""}`,
    position === chosen,
    () => choose(entry, position),
    kindOf(call),
    element("span", "name faint", call.nodes.map((n) => index.nodes[n].name).join(", ")),
    arenaTrack(call, index.arenas[entry]),
  ));
  return element("div", "graph", ...rows, picture);
}

function kindOf(call) {
  return call.kernel.replace(/_[^_]*$/, "");
}

function arenaTrack(call, arenaSize) {
  const inArena = call.operands.filter((each) => each.home === "arena");
  const bar = track(inArena.map((each) => [each.offset / arenaSize, each.size / arenaSize, each.written ? "written" : ""]));
  bar.title = "Its slices of the arena: grey is read, blue is written";
  return bar;
}

function callDetails(index, call, follow) {
  const kernel = index.kernels[call.kernel];
  const nodes = call.nodes.map((n) => button("", false, () => follow(n), `${index.nodes[n].name} ${index.nodes[n].operator}`));
  const operands = call.operands.map((each) => element("tr", "", ...[
    each.written ? "writes" : "reads", each.layout, each.home, `${grouped(each.offset)} + ${grouped(each.size)} bytes`,
  ].map((text) => element("td", "", text))));
  const declined = [...new Set([...call.declined, ...kernel.declined])];
  const fallback = kernel.fallback ? ["none: it took the fallback, plain scalar loops"] : [];
  return [element("h2", "", call.kernel), definitions([
    ["ONNX nodes", nodes],
    ["Memory", [element("table", "", ...operands)]],
    ["Work", call.flops ? [`${grouped(call.flops)} FLOP`] : []],
    ["Schedule", kernel.schedule ? [element("code", "", spelled(kernel.schedule))] : fallback],
    ["Declined", declined.map((why) => element("div", "declined", why))],
  ])];
}

function spelled(value) {
  if (Array.isArray(value)) return `[${value.map(spelled).join(", ")}]`;
  if (typeof value !== "object") return `${value}`;
  return `{${Object.entries(value).map(([name, each]) => `${name}=${spelled(each)}`).join(" ")}}`;
}
