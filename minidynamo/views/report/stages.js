// The second tab: the source beside each stage. Selecting a row marks all that share its line.

/** The selected line's id, or null; and the row that was chosen, which may be in any pane. */
const selected = { line: null, row: null };

/** For each pane, the rows that it shows now. `row.lines` is where a row comes from. */
const paneRows = new Map();

const NOTHING = {
  traced: "None of your own code was traced while this was recorded.",
  ATen: "No graph was lowered to ATen while this was recorded.",
  joint: "No graph needed gradients.",
  source: 'No kernel was generated. The backends "numpy" and "c" make all that they can.',
  loops: "No kernel was generated.",
};

function section(heading, note, rows, title = "") {
  return make("section", [make("h3", [make("code", heading), make("small", note)], { title }), rows]);
}

function stageRow({ text, lines: from = [], step, kind, index: at, isBreak }, index, rows) {
  const [id, before] = [from.at(-1), rows[index - 1]?.lines?.at(-1)];
  const row = codeRow(text, id === before ? "" : (lines[id]?.number ?? ""), isBreak ? "stop" : kind);
  if (at !== undefined) row.firstChild.after(make("span.index", String(at)));
  if (isBreak) row.append(make("span.badge.stop", "graph break"));
  return Object.assign(row, { lines: from, step });
}

function makePane(name, views, draw) {
  const body = make("div", [], { tabIndex: 0, onclick: (event) => pick(event.target) });
  const buttons = views.map((view) => make("button", view, { onclick: () => pane.show(view) }));
  const heading = make("h2", [name, make("small.count"), make("span.group", buttons)]);
  const pane = make("section.pane", [heading, body], { id: `pane-${name.toLowerCase()}` });
  pane.show = (view = pane.view) => {
    pane.view = view;
    for (const button of buttons) button.ariaPressed = button.textContent === view;
    const sections = draw(view);
    fill(body, sections.length ? sections : empty(NOTHING[view] ?? "Nothing reached this stage."));
    paneRows.set(pane, $$(".row", body));
    mark(pane);
  };
  $("#panes").append(pane);
  pane.show(views[0]);
}

function drawStages() {
  const files = data.sources.filter((file) => file.isLinked);
  makePane("Source", [], () =>
    files.map((file) => {
      const rows = sourceRows(file.lines).map((row) => Object.assign(row, { lines: [row.line.id] }));
      return section(file.name, "", rows, file.path);
    }),
  );
  const entry = $("#entry");
  const isChosen = (each) => entry.value === "" || each.entries.includes(Number(entry.value));
  for (const [name, views] of Object.entries(data.stages.panes)) {
    makePane(name, Object.keys(views), (view) =>
      views[view].filter(isChosen).map((each) => section(each.heading, each.note, each.rows.map(stageRow))),
    );
  }
  annotateSource();
  data.stages.entries.forEach((title, index) => entry.add(new Option(title, index)));
  entry.onchange = () => [...paneRows.keys()].slice(1).forEach((pane) => pane.show());
  $("#step-there").onclick = stepThere;
  select(selected.line);
}

/** Beside each line of source: the most ops it gave to a graph, and whether it breaks the graph. */
function annotateSource() {
  const ops = [];
  for (const graph of data.stages.panes.Graph.torch) {
    const counts = [];
    for (const row of graph.rows.filter((each) => !each.text.endsWith("# input"))) {
      for (const id of new Set(row.lines)) counts[id] = (counts[id] ?? 0) + 1;
    }
    counts.forEach((count, id) => (ops[id] = Math.max(ops[id] ?? 0, count)));
  }
  const reasons = new Map(data.overview.breaks.map((each) => [each.lines.at(-1), each.reason]));
  for (const row of paneRows.get($("#pane-source"))) {
    const title = reasons.get(row.line.id);
    if (ops[row.line.id]) row.append(make("span.badge", counted(ops[row.line.id], "op")));
    if (title) row.append(make("span.badge.stop", "graph break", { title }));
  }
}

function pick(target) {
  const row = target.closest(".row");
  if (row?.lines.length && getSelection().isCollapsed) select(row.lines.at(-1), row);
}

function select(line, row = null) {
  Object.assign(selected, { line, row });
  paneRows.forEach((_, pane) => mark(pane));
  const hint = "Select a line in any pane, to see what it became and where it came from.";
  const paler = "Yellow rows come from this line, and paler ones through a call.";
  fill($("#selection"), line === null ? hint : [make("b", placeOf(lines[line])), ` ${paler}`]);
  $("#step-there").disabled = stepOfSelection() === undefined;
}

/** A row is "linked" if it comes from the line, and "related" if it does so through a call. */
function mark(pane) {
  const callers = pane.id === "pane-source" ? (selected.row?.lines ?? []) : [];
  const [linked, related] = [[], []];
  for (const row of paneRows.get(pane)) {
    const isLinked = row.lines.at(-1) === selected.line;
    const isRelated = !isLinked && (row.lines.includes(selected.line) || callers.includes(row.lines[0]));
    row.classList.toggle("linked", isLinked);
    row.classList.toggle("related", isRelated);
    row.classList.toggle("chosen", row === selected.row);
    if (isLinked || isRelated) (isLinked ? linked : related).push(row);
  }
  const isCounted = selected.line !== null && pane.id !== "pane-source";
  $(".count", pane).textContent = isCounted ? counted(linked.length + related.length, "row") : "";
  const rows = pane.contains(selected.row) ? [selected.row] : linked.length ? linked : related;
  reveal(rows[0], rows.findLast((row) => row.offsetTop - rows[0].offsetTop < pane.clientHeight / 2));
}

function showLine(id) {
  showTab("stages");
  select(id, paneRows.get($("#pane-source")).find((row) => row.line.id === id));
}

function stepOfSelection() {
  const step = selected.row?.step;
  return step === undefined ? positionOfLine(selected.line) : positionAfterStep(step);
}

function stepThere() {
  const position = stepOfSelection();
  if (position === undefined) return;
  showTab("stepper");
  goTo(position);
}

/** Select the next or the last row of the pane that holds the selection. */
function moveSelection(direction) {
  const pane = (selected.row?.isConnected && selected.row.closest(".pane")) || $("#pane-source");
  const rows = paneRows.get(pane).filter((row) => row.lines.length);
  const row = rows[selected.row?.isConnected ? rows.indexOf(selected.row) + direction : 0];
  if (row) select(row.lines.at(-1), row);
}

/** Carry the selection to the nearest pane on that side that has something from its line. */
function changePane(direction) {
  const panes = [...paneRows.keys()];
  const from = Math.max(panes.indexOf(selected.row?.closest(".pane")), 0);
  const others = direction > 0 ? panes.slice(from + 1) : panes.slice(0, from).reverse();
  const row = others.map((pane) => $(".linked", pane)).find(Boolean);
  if (row) select(selected.line, row);
}

const STAGES_KEYS = {
  ArrowDown: () => moveSelection(1),
  ArrowUp: () => moveSelection(-1),
  ArrowRight: () => changePane(1),
  ArrowLeft: () => changePane(-1),
  Enter: stepThere,
  Escape: () => select(null),
};
