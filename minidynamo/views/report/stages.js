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

/** In a longer pane only marked rows wrap, and a chunk of rows is laid out when it is in sight. */
const MOST_WRAPPED = 400;
const CHUNK = 50;

function section(heading, note, rows, title = "") {
  const parts = [make("h3", [make("code", heading), make("small", note)], { title })];
  for (let start = 0; start < rows.length; start += CHUNK) {
    parts.push(make("div.chunk", rows.slice(start, start + CHUNK)));
    parts.at(-1).style.setProperty("--rows", parts.at(-1).childElementCount);
  }
  return make("section", parts);
}

function stageRow({ text, lines: from = [], step, kind, index: at, isBreak, isOp }, index, rows) {
  const [id, before] = [from.at(-1), rows[index - 1]?.lines?.at(-1)];
  const gutter = id === before ? "" : (lines[id]?.number ?? "");
  const row = codeRow(text, gutter, isBreak ? "stop" : kind);
  if (at !== undefined) row.firstChild.after(make("span.index", String(at)));
  if (isBreak) row.append(make("span.badge.stop", "graph break"));
  return Object.assign(row, { lines: from, step, isOp });
}

function makePane(name, views, draw) {
  const body = make("div", [], { tabIndex: 0, onclick: (event) => pick(event.target) });
  const buttons = views.map((view) => make("button", view, { onclick: () => pane.show(view) }));
  const widen = make("button.widen", "⤢", { title: "Give this pane all the room, or take it back" });
  widen.onclick = () => {
    for (const other of paneRows.keys()) if (other !== pane) other.classList.remove("wide");
    pane.classList.toggle("wide");
    select(selected.line, selected.row);
  };
  const extras = views.length ? [make("span.group", buttons), widen] : [];
  const heading = make("h2", [name, make("small.count"), extras]);
  const pane = make("section.pane", [heading, body], { id: `pane-${name.toLowerCase()}` });
  pane.show = (view = pane.view) => {
    pane.view = view;
    for (const button of buttons) button.ariaPressed = button.textContent === view;
    const sections = draw(view);
    fill(body, sections.length ? sections : empty(NOTHING[view] ?? "Nothing reached this stage."));
    paneRows.set(pane, $$(".row", body));
    body.classList.toggle("long", paneRows.get(pane).length > MOST_WRAPPED);
    mark(pane);
  };
  $("#panes").append(pane);
  pane.show(views[0]);
}

/** The files with the most ops come first. Lines that tracing never reached are faint. */
function sourceSections() {
  const { ops, reasons } = data.stages;
  const isReached = [];
  for (const row of data.stages.panes.Bytecode.traced.flatMap((each) => each.rows)) {
    isReached[row.lines[0]] ||= row.step !== undefined || row.isBreak === true;
  }
  const annotate = (row) => {
    const { id } = row.line;
    row.classList.toggle("faint", isReached[id] === false && !reasons[id]);
    if (ops[id]) row.append(make("span.badge", counted(ops[id], "op")));
    if (reasons[id]) row.append(make("span.badge.stop", "break", { title: reasons[id] }));
    return Object.assign(row, { lines: [id] });
  };
  const weight = (file) => file.lines.reduce((sum, line) => sum + (ops[line.id] ?? 0), 0);
  return data.sources
    .filter((file) => file.isLinked)
    .sort((one, other) => weight(other) - weight(one))
    .map((file) => section(file.name, "", sourceRows(file.lines).map(annotate), file.path));
}

function drawStages() {
  makePane("Source", [], sourceSections);
  const entry = $("#entry");
  const isChosen = (each) => entry.value === "" || each.entries.includes(Number(entry.value));
  for (const [name, views] of Object.entries(data.stages.panes)) {
    makePane(name, Object.keys(views), (view) =>
      views[view]
        .filter(isChosen)
        .map((each) => section(each.heading, each.note, each.rows.map(stageRow))),
    );
  }
  data.stages.entries.forEach((title, index) => entry.add(new Option(title, index)));
  entry.onchange = () => [...paneRows.keys()].slice(1).forEach((pane) => pane.show());
  select(selected.line);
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
    const isInCall = row.lines.includes(selected.line) || callers.includes(row.lines[0]);
    const isRelated = isInCall && !isLinked;
    row.classList.toggle("linked", isLinked);
    row.classList.toggle("related", isRelated);
    row.classList.toggle("chosen", row === selected.row);
    if (isLinked || isRelated) (isLinked ? linked : related).push(row);
  }
  const isCounted = selected.line !== null && pane.id !== "pane-source";
  $(".count", pane).textContent = isCounted ? counted(linked.length + related.length, "row") : "";
  const ops = [...linked, ...related].filter((row) => row.isOp);
  const choices = [pane.contains(selected.row) ? selected.row : [], ops, linked, related];
  reveal(choices.flat()[0]);
}

function showLine(id) {
  showTab("stages");
  select(id, paneRows.get($("#pane-source")).find((row) => row.line.id === id));
}

/** The first moment that shows what the row's step made. An instruction wants the one before. */
function stepOfSelection() {
  const { line, row } = selected;
  const moment = timeline.find((each) => each.step === row?.step);
  if (!moment) return timeline.find((each) => lineOf(each) === line)?.position;
  return moment.position + (row.closest("#pane-bytecode") ? 0 : 1);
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
