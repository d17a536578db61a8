// The second tab: the source beside each stage. Selecting a row marks all that share its lines.
//
// A line of source or an instruction has the `moments` of tracing that were spent on it. Any other
// row has `origins`. Each is a stack of `lines` with its own first, the `modules` that it is in, and
// the `moment` that made it.

const PANES = {
  source: [],
  bytecode: ["traced", "rewritten"],
  guards: ["main", "all"],
  graph: ["torch", "ATen", "joint"],
  kernels: ["source", "loops"],
};
const NOTHING = {
  traced: "None of your own code was traced while this was recorded.",
  ATen: "No graph was lowered to ATen while this was recorded.",
  joint: "No graph needed gradients.",
  source: 'No kernel was generated. The backends "numpy" and "c" make all that they can.',
  loops: "No kernel was generated.",
};

/** Each pane's element, by its name. Its `rows` are those that it shows now. */
const panes = {};

const ownOrigins = (row) => row.origins.filter((origin) => inModule(origin.modules));
const ownLines = (row) => [row.line ?? ownOrigins(row).map((it) => it.lines[0] ?? [])].flat(2);
const isInModule = (row) => !state.module || hasRun(row) || ownOrigins(row).length > 0;
const hasRun = (row) => row.moments?.some(inScope);
const chosenRow = () => rowAt.get(state.row);
const paneOf = (row) => Object.values(panes).find((pane) => pane.rows.includes(row));
const paneOfSelection = () => (paneOf(chosenRow()) ?? panes.source).lastChild;
const selecting = (row) => ({ line: keysOf(ownLines(row)), row: row.id });

function setUpStages() {
  for (const [name, views] of Object.entries(PANES)) {
    const onclick = ({ target }) => {
      const row = target.closest(".row")?.row;
      if (row && ownLines(row).length && getSelection().isCollapsed) go(selecting(row));
    };
    const widen = choice("wide", name, "⤢", {
      title: "Give this pane all the room, or take it back",
      onclick: () => go({ wide: state.wide === name ? "" : name }),
    });
    const title = name[0].toUpperCase() + name.slice(1);
    const extras = views.length && [make("span.group", views.map((it) => choice(name, it))), widen];
    const body = make("div", [], { tabIndex: 0, role: "group", ariaLabel: title, onclick });
    // On a narrow screen most panes are shut.
    const open = ({ target }) => target === widen || body.offsetHeight || move({ wide: name });
    const heading = make("h2", [title, make("small.count"), extras], { onclick: open });
    panes[name] = make("section.pane", [heading, body], { id: `pane-${name}`, rows: [] });
  }
  fill($("#panes"), Object.values(panes));
}

function drawStages(hasChanged) {
  const isFiltered = hasChanged("entry", "module", "search");
  if (isFiltered) countOps();
  for (const [name, pane] of Object.entries(panes)) {
    pane.classList.toggle("wide", state.wide === name);
    if (isFiltered || hasChanged(name)) drawPane(pane, state[name] ?? "lines");
  }
  const selected = selectedLines();
  if (hasChanged("module") && state.module) revealForward();
  for (const pane of Object.values(panes)) mark(pane, selected);
  const what = selected.length > 1 ? counted(selected.length, "line") : selected[0];
  const hint = "Select a line in any pane, to see what it became and where it came from.";
  const paler = " Yellow rows come from it, and paler ones through a call.";
  fill($("#selection"), what ? [make("b", what), paler] : hint);
  $("#step-there").disabled = !momentOfSelection();
}

/** A module's source and bytecode open at its `forward`, and not at a helper or a decorator. */
function revealForward() {
  const first = timeline.find((each) => inScope(each) && /\.forward$/.test(each.listing.heading));
  for (const { rows } of first ? [panes.source, panes.bytecode] : []) {
    reveal(rows.find((row) => row.line === first.line)?.element);
  }
}

/** For each line, the ops that it gave within the filters. Entries repeat each other's. */
function countOps() {
  for (const line of lineAt.values()) line.ops = 0;
  for (const { rows } of sectionsOf("torch").filter((each) => inEntry(each.entry))) {
    const keys = rows.filter((row) => row.isOp).flatMap(ownOrigins).flatMap((each) => each.lines);
    for (const [line, { length }] of Map.groupBy(keys, (key) => lineAt.get(key))) {
      line.ops = Math.max(line.ops, length);
    }
  }
}

/** A kernel is shown whole if it works for the module, and so is a function that ran in it. */
function rowsInScope({ rows, entry, isWhole, isHidden }, view) {
  if (isHidden || (entry !== undefined && !inEntry(entry))) return [];
  if (isWhole) return rows.some(view === "traced" ? hasRun : isInModule) ? rows : [];
  const showsLayers = state.module || /\[\d/.test(state.search);
  return rows.filter((row) => isInModule(row) && (showsLayers || !row.isOfOneLayer));
}

/** The search keeps a row for its text, its heading or its module. The source is only marked. */
function rowsToShow(section, view) {
  const rows = rowsInScope(section, view);
  if (view === "lines" || isFound(section.heading)) return rows;
  const paths = modules.filter(isModuleFound).map((each) => each.path);
  const isInFound = (origin) => origin.modules.some((path) => paths.includes(path));
  return rows.filter((row) => isFound(row.text) || row.origins.some(isInFound));
}

function drawPane(pane, view) {
  const shown = sectionsOf(view).map((each) => ({ ...each, rows: rowsToShow(each, view) }));
  const sections = shown.filter((each) => each.rows.length).map(({ heading, note = "", rows }) => {
    const parts = [make("code", heading), make("small", note)];
    return make("section", [make("h3", parts, { title: note }), rows.map(drawRow)]);
  });
  const isFiltered = shown.some((each) => !each.isHidden);
  const nothing = isFiltered ? "Nothing here passes the filters." : NOTHING[view];
  fill(pane.lastChild, sections.length ? sections : empty(nothing ?? "Nothing reached here."));
  pane.lastChild.scrollTop = 0;
  pane.rows = shown.flatMap((each) => each.rows);
}

function drawRow(row, index, rows) {
  const [line, before] = [ownLines(row).at(-1), index > 0 && ownLines(rows[index - 1]).at(-1)];
  const isBreak = row.index && row.moments.some((each) => each.isBreak && inScope(each));
  const kind = isBreak ? "stop" : hasRun(row) === false ? "faint" : row.kind;
  const element = codeRow({ ...row, kind }, line === before ? "" : lineAt.get(line)?.number);
  const reason = row.number && data.reasons[line];
  if (row.index) element.firstChild.after(make("span.index", row.index));
  if (row.ops) element.append(make("span.badge", counted(row.ops, "op")));
  if (reason) element.append(make("span.badge.stop", "break", { title: reason }));
  if (isBreak) element.append(make("span.badge.stop", "graph break"));
  return (row.element = Object.assign(element, { row }));
}

/** A row is "linked" if it comes from a selected line, and "related" if through a call. */
function mark(pane, selected) {
  const [chosen, isSource] = [chosenRow(), pane === panes.source];
  const callers = isSource && chosen ? ownOrigins(chosen).flatMap((it) => it.lines) : [];
  const isSelected = (line) => selected.includes(line);
  const [linked, related] = [[], []];
  for (const row of pane.rows) {
    const isLinked = ownLines(row).some(isSelected);
    const isInCall = ownOrigins(row).some((it) => it.lines.some(isSelected));
    const isRelated = !isLinked && (isInCall || callers.includes(row.line));
    row.element.classList.toggle("linked", isLinked);
    row.element.classList.toggle("related", isRelated);
    row.element.classList.toggle("found", isSource && state.search !== "" && isFound(row.text));
    row.element.classList.toggle("chosen", row === chosen);
    if (isLinked || isRelated) (isLinked ? linked : related).push(row);
  }
  pane.marked = [...linked, ...related];
  const count = state.search ? `${pane.rows.length} found` : counted(pane.marked.length, "row");
  $(".count", pane).textContent = (state.search || state.line) && !isSource ? count : "";
  const ops = pane.marked.filter((row) => row.isOp);
  reveal($(".chosen", pane) ?? (ops[0] ?? pane.marked[0])?.element ?? $(".found", pane));
}

/** Of an instruction, the moment before it; of what a step made, the one after; or of a line. */
function momentOfSelection() {
  const row = chosenRow();
  const origin = row && ownOrigins(row).find(({ moment }) => moment && inEntry(moment.entry));
  if (origin) {
    const isLibraryRow = !isOwn(origin.moment) && origin.moment.line === origin.lines[0];
    return momentAfter(origin.moment, isLibraryRow ? inScope : isShown);
  }
  const places = row?.index ? [row] : selectedLines().map((line) => lineAt.get(line));
  const fitting = places.flatMap((each) => each.moments ?? []).filter(inScope);
  return fitting.find((each) => each.isBreak) ?? fitting[0];
}

const focusedPane = () => $("#panes .pane:focus-within") ?? paneOfSelection().parentNode;

/** Select the next or the last row of the pane that has the focus. */
function moveSelection(direction) {
  const pane = focusedPane();
  const rows = pane.rows.filter((row) => ownLines(row).length);
  const at = rows.indexOf(chosenRow());
  const row = at < 0 ? (pane.marked[0] ?? rows[0]) : rows[at + direction];
  if (row) move(selecting(row));
  pane.lastChild.focus();
}

/** Carry the selection to the nearest pane on that side that has something from its lines. */
function changePane(direction) {
  const names = direction > 0 ? Object.keys(panes) : Object.keys(panes).reverse();
  const from = names.findIndex((name) => panes[name] === focusedPane());
  const name = names.slice(from + 1).find((each) => !state.line || panes[each].marked.length);
  if (!name) return;
  const isHidden = !panes[name].lastChild.offsetHeight;
  move({ row: panes[name].marked[0]?.id ?? "", wide: isHidden ? name : state.wide });
  panes[name].lastChild.focus();
}

const STAGES_KEYS = {
  ArrowDown: () => moveSelection(1),
  ArrowUp: () => moveSelection(-1),
  ArrowRight: () => changePane(1),
  ArrowLeft: () => changePane(-1),
  Enter: () => jumpTo(momentOfSelection()),
  Escape: () => go({ line: "", row: "" }),
};
