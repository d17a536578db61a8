// What all tabs share: the data, the lines of source, and rows of coloured code.

const $ = (selector, within = document) => within.querySelector(selector);
const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
const data = JSON.parse($("#data").textContent);
const bulk = new Blob([Uint8Array.from(atob(data.bulk), (each) => each.charCodeAt(0))]).stream();
const inflated = new Response(bulk.pipeThrough(new DecompressionStream("deflate")));
const { timeline, origins, pictures } = await inflated.json();

const sectionsOf = (view) => data.views[view] ?? [];
const rowsOf = (view) => sectionsOf(view).flatMap((section) => section.rows);
/** A line of source is its row, and goes by its key. */
const lineAt = new Map(rowsOf("lines").map((row) => [row.line, row]));
const momentAt = new Map(timeline.map((moment) => [moment.name, moment]));
const rowAt = new Map();
for (const section of Object.values(data.views).flat()) {
  for (const row of section.rows) {
    Object.assign(row, { id: String(rowAt.size), section });
    rowAt.set(row.id, row);
    row.origins = (row.from ?? []).map((number) => {
      const [lines, modules, step] = origins[number];
      return { lines, modules, moment: momentAt.get(String(step)) };
    });
  }
}

const keysOf = (lines) => [...new Set(lines)].join("/");
const selectedLines = () => state.line.split("/").filter(Boolean);
const VERTICAL = { ArrowUp: -1, ArrowDown: 1 };

/** An element such as "p.note". Strings among the children become text, never markup. */
function make(name, children = [], properties = {}) {
  const [tag, ...classes] = name.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes.filter(Boolean));
  return fill(element, children);
}

function fill(element, children) {
  element.replaceChildren();
  for (const child of [children].flat(2)) if (child) element.append(child);
  return element;
}

/** A button that sets one part of the state. page.js shows it pressed while that holds. */
function choice(name, value, children = value, properties = {}) {
  const onclick = () => go({ [name]: value });
  return make("button", children, { name, value, onclick, ...properties });
}

const number = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const empty = (text) => make("p.empty", text);

const KEYWORDS = `and as assert async await break class const continue def del elif else except
  False finally for from global if import in is lambda None nonlocal not or pass raise return
  static True try void while with yield`.split(/\s+/);
const TOKEN = new RegExp(
  [
    /(?<string>"""[^]*?(?:"""|$)|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')/.source,
    /(?<comment>#.*|^\s*\/\/ .*)/.source,
    /(?<type>\b(?:b?float|u?int|complex|bool)\d*\[[^\]]*\])/.source,
    /(?<number>\b\d[\d.]*(?:e[-+]?\d+)?)/.source,
    `(?<keyword>\\b(?:${KEYWORDS.join("|")})\\b)`,
  ].join("|"),
  "g",
);

/** A long path wraps before a dot, and a long name after an underscore: not inside a word. */
const JOINT = /(?<=[\])]|\S{14})(?=\.\w\w)|(?<=\w{12}_)(?=[a-z]\w{5})/;
const breakable = (text) => text.split(JOINT).flatMap((it) => [make("wbr"), it]).slice(1);

/** One line of Python or C, as plain text and coloured spans. */
function coloured(text) {
  const parts = [];
  let end = 0;
  for (const token of text.matchAll(TOKEN)) {
    const kind = Object.keys(token.groups).find((name) => token.groups[name] !== undefined);
    parts.push(...breakable(text.slice(end, token.index)), make(`span.${kind}`, token[0]));
    end = token.index + token[0].length;
  }
  return [...parts, ...breakable(text.slice(end))];
}

function codeRow({ text, kind = "" }, gutter = "") {
  const code = make("code", kind ? breakable(text) : coloured(text));
  const indent = text.search(/\S/);
  if (indent > 0) code.style.setProperty("--indent", Math.min(indent, 16)); // For wrapped lines.
  return make(`div.row.${kind}`, [make("span.gutter", String(gutter)), code]);
}

/** Scroll the pane of a row, unless the row is in sight with a few below it. */
function reveal(row) {
  const pane = row?.closest(".pane > div, #tree");
  if (!pane) return;
  const top = row.getBoundingClientRect().top - pane.getBoundingClientRect().top;
  const [least, most] = [$("h3", pane) ? 24 : 0, pane.clientHeight * 0.85 - row.offsetHeight];
  const before = pane.scrollTop;
  if (top < least || top > most) pane.scrollTop += top - Math.max(least, most / 4);
  // Rows get their true height only when they come in sight, which may push this one out again.
  if (pane.scrollTop !== before) requestAnimationFrame(() => setTimeout(reveal, 0, row));
}

/** The overview tells of everything, so no filter may hide a line that it leads to. */
function showLine(line) {
  const filters = state.tab === "overview" ? { entry: "", module: "" } : {};
  go({ ...filters, tab: "stages", line, row: lineAt.get(line).id, search: "" });
}

/** A line of source that leads to the Stages tab. */
function lineLink(line) {
  const parts = [make("span.place", line), make("code", coloured(lineAt.get(line).text.trim()))];
  return make("button.line-link", parts, { onclick: () => showLine(line) });
}
