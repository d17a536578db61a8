// What all tabs share: the data, the lines of source, and rows of coloured code.

const $ = (selector, within = document) => within.querySelector(selector);
const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
const data = JSON.parse($("#data").textContent);

/** Each line of source: by the id that rows refer to it with, and by its key in the address. */
const [lines, lineAt] = [[], new Map()];
const placeOf = (line) => `${line.file.name}:${line.number}`;
for (const file of data.sources) {
  for (const line of file.lines) {
    lines[line.id] = Object.assign(line, { file });
    const isTaken = lineAt.has(placeOf(line)); // By a file of that name in another folder.
    line.key = placeOf(line) + (isTaken ? `-${line.id}` : "");
    lineAt.set(line.key, line);
  }
}
const keysOf = (ids) => [...new Set(ids)].map((id) => lines[id].key).join("/");
const selectedLines = () => state.line.split("/").flatMap((key) => lineAt.get(key)?.id ?? []);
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

function codeRow(text, gutter = "", kind = "") {
  const code = make("code", kind ? breakable(text) : coloured(text));
  const indent = text.search(/\S/);
  if (indent > 0) code.style.setProperty("--indent", Math.min(indent, 16)); // For wrapped lines.
  return make(`div.row.${kind}`, [make("span.gutter", String(gutter)), code]);
}

/** A row for each of some lines of one file, as data. */
function sourceRows(some) {
  let inDocstring = false;
  return some.map((line, index) => {
    const kind = line.text === null ? "faint" : inDocstring ? "string" : "";
    const isAfterGap = index > 0 && some[index - 1].number !== line.number - 1;
    if (line.text?.split('"""').length % 2 === 0) inDocstring = !inDocstring;
    return { text: line.text ?? "(Python keeps no source for this line)", kind, line, isAfterGap };
  });
}

/** Scroll the pane of a row, unless the row is in sight with a few below it. */
function reveal(row) {
  const pane = row?.closest(".pane > div, #tree");
  if (!pane) return;
  const top = row.getBoundingClientRect().top - pane.getBoundingClientRect().top;
  const [least, most] = [$("h3", pane) ? 24 : 0, pane.clientHeight * 0.85 - row.offsetHeight];
  if (top < least || top > most) pane.scrollTop += top - Math.max(least, most / 4);
}

/** The overview tells of everything, so no filter may hide a line that it leads to. */
function showLine(id) {
  const filters = state.tab === "overview" ? { entry: "", module: "" } : {};
  go({ ...filters, tab: "stages", line: keysOf([id]), row: `lines.${id}`, search: "" });
}

/** A line of source that leads to the Stages tab. */
function lineLink(id) {
  const line = lines[id];
  const code = make("code", coloured(line.text?.trim() ?? ""));
  const parts = [make("span.place", placeOf(line)), code];
  return make("button.line-link", parts, { title: line.file.path, onclick: () => showLine(id) });
}
