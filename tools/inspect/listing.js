// Shows one text, or its diff. Only the lines in view exist as elements, so any length is quick.

const LINE_HEIGHT = 18, CONTEXT_LINES = 3;
const MLIR_TOKENS = new RegExp([
  /(?<comment>\/\/.*)/, /(?<string>"(?:\\.|[^"\\])*")/, /(?<value>[%^][\w.#]+)/, /(?<symbol>@[\w.]+)/,
  /(?<type>\b(?:tensor|memref|vector)<[^>]*>+|![\w.]+|\b(?:[fi]\d+|index)\b)/,
  /(?<op>\b[a-z_]+\.[\w.]+|\b(?:module|return|call)\b)/, /(?<number>\b\d[\w.+-]*)/,
].map((each) => each.source).join("|"), "g");

const unpacked = new Map();

async function unpack(number) {
  if (!unpacked.has(number)) {
    const bytes = Uint8Array.from(atob(byId(`listing-${number}`).textContent), (c) => c.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    const content = await new Response(stream).json();
    unpacked.set(number, { ...content, lines: content.tokens ?? content.text.split("\n") });
  }
  return unpacked.get(number);
}

function mlirTokens(line) {
  const tokens = [];
  let end = 0;
  for (const found of line.matchAll(MLIR_TOKENS)) {
    const [style] = Object.entries(found.groups).find(([, text]) => text !== undefined);
    tokens.push(["", line.slice(end, found.index)], [style, found[0]]);
    end = found.index + found[0].length;
  }
  return [...tokens, ["", line.slice(end)]];
}

// A row is {line, number, kind, followed}.
function plainRows(listing, isFollowed) {
  return listing.lines.map((line, n) => ({ line, number: n + 1, kind: "", followed: isFollowed(listing, n) }));
}

function diffRows(before, listing, isFollowed) {
  const [olds, news] = [before, listing].map((each) => plainRows(each, isFollowed));
  const pieces = [];
  let done = 0;
  for (const [oldStart, oldEnd, start, end] of before === listing ? [] : listing.changes) {
    pieces.push(abridged(news.slice(done, start)));
    pieces.push(olds.slice(oldStart, oldEnd).map((row) => ({ ...row, number: "-", kind: "removed" })));
    pieces.push(news.slice(start, end).map((row) => ({ ...row, number: `+${row.number}`, kind: "added" })));
    done = end;
  }
  return [...pieces, abridged(news.slice(done))].flat();
}

// Unchanged lines are left out, unless they are near a change or belong to the followed node.
function abridged(rows) {
  const kept = [];
  let hidden = 0;
  rows.forEach((row, n) => {
    if (!row.followed && n >= CONTEXT_LINES && n < rows.length - CONTEXT_LINES) return hidden++;
    if (hidden) kept.push({ line: [["", `${grouped(hidden)} unchanged`]], number: "", kind: "skipped" });
    hidden = 0;
    return kept.push(row);
  });
  return kept;
}

class ListingView {
  #rows = [];
  #request = 0;

  constructor() {
    byId("listing").addEventListener("scroll", () => this.#draw());
    new ResizeObserver(() => this.#draw()).observe(byId("listing"));
    byId("next").addEventListener("click", () => this.#scrollToFollowed(this.#firstInView() + CONTEXT_LINES + 1));
  }

  async show(step, asDiff, isFollowed) {
    const request = ++this.#request;
    byId("listing").setAttribute("aria-busy", true);
    const listing = await unpack(step.listing);
    const before = asDiff && step.before !== null ? await unpack(step.before) : null;
    if (request !== this.#request) return;
    this.#rows = before ? diffRows(before, listing, isFollowed) : plainRows(listing, isFollowed);
    const count = this.#rows.filter((row) => row.followed).length;
    Object.assign(byId("next"), { hidden: !count, textContent: `Next of this node's ${count} lines` });
    byId("spacer").style.height = `${this.#rows.length * LINE_HEIGHT}px`;
    this.#scrollToFollowed(0);
    this.#draw();
    byId("listing").setAttribute("aria-busy", false);
  }

  #firstInView() {
    return Math.floor(byId("listing").scrollTop / LINE_HEIGHT);
  }

  // To the start of the next run of followed lines, or back to the first.
  #scrollToFollowed(from) {
    const starts = this.#rows.flatMap((row, n) => (row.followed && !this.#rows[n - 1]?.followed ? [n] : []));
    const target = starts.find((n) => n >= from) ?? starts[0] ?? 0;
    byId("listing").scrollTop = (target - CONTEXT_LINES) * LINE_HEIGHT;
  }

  #draw() {
    const first = this.#firstInView(), count = Math.ceil(byId("listing").clientHeight / LINE_HEIGHT) + 1;
    byId("lines").style.top = `${first * LINE_HEIGHT}px`;
    byId("lines").replaceChildren(...this.#rows.slice(first, first + count).map((row) => {
      const tokens = typeof row.line === "string" ? mlirTokens(row.line) : row.line;
      const spans = tokens.map(([style, text]) => (style ? element("span", style, text) : text));
      return element("div", `${row.kind} ${row.followed ? "followed" : ""}`, element("span", "gutter", `${row.number}`), ...spans);
    }));
  }
}
