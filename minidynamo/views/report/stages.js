// The second tab: the source beside each stage. Selecting a row marks all that share its lines.
//
// A row has some origins. Each is a stack of `lines` with its own last, the `modules` that were
// running, and the `step` of tracing that made it.

const { panes: PANES, views } = data.stages;
const origins = data.stages.origins.map(([lines, modules, step]) => ({ lines, modules, step }));

const NOTHING = {
  traced: "None of your own code was traced while this was recorded.",
  ATen: "No graph was lowered to ATen while this was recorded.",
  joint: "No graph needed gradients.",
  source: 'No kernel was generated. The backends "numpy" and "c" make all that they can.',
  loops: "No kernel was generated.",
};
/** So many rows are laid out together, when they come in sight. */
const CHUNK = 50;

/** Each pane's element, by its name. Its `rows` are those that it shows now. */
const panes = {};
const rowAt = new Map();

const ownOrigins = (row) => row.origins.filter((it) => !it.modules || inModule(it.modules));
const ownLines = (row) => ownOrigins(row).flatMap((it) => it.lines.at(-1) ?? []);
const chosenRow = () => rowAt.get(state.row);
const paneOf = (row) => Object.values(panes).find((pane) => pane.rows.includes(row));
const paneOfSelection = () => (paneOf(chosenRow()) ?? panes.source).lastChild;
const choice = (row) => ({ line: keysOf(ownLines(row)), row: row.id });

/** The source and the traced instructions are made here, from what the other tabs have. */
function setUpStages() {
  const ops = views.torch.flatMap((each) => each.rows).flatMap((row) => (row.isOp ? row.from : []));
  const filesOfOps = ops.map((id) => lines[origins[id].lines.at(-1)]?.file);
  const weight = (file) => filesOfOps.filter((each) => each === file).length;
  views.lines = data.sources
    .filter((file) => file.isLinked)
    .sort((one, other) => weight(other) - weight(one))
    .map((file) => ({ heading: file.name, title: file.path, rows: sourceRows(file.lines) }));
  views.traced = listings.filter((listing) => !listing.isLibrary).map((listing) => {
    const row = ([text, id], at) => ({ text, listing, at, line: lines[id] });
    return { heading: listing.name, rows: listing.instructions.map(row) };
  });
  for (const origin of origins.filter((each) => each.lines.length)) {
    const [own, moment] = [origin.lines, momentAt.get(String(origin.step))];
    const calls = callsTo(moment).map(lineOf); // In libraries too.
    // Each line once, though a comprehension or a recursion repeats it. Its own stays last.
    origin.lines = [...new Set([...calls, ...own].reverse())].reverse();
  }
  for (const [view, sections] of Object.entries(views)) {
    sections.flatMap((each) => each.rows).forEach((row, index) => {
      row.origins = row.line ? [{ lines: [row.line.id] }] : (row.from ?? []).map((x) => origins[x]);
      row.id = `${view}.${view === "lines" ? row.line.id : index}`;
      rowAt.set(row.id, row);
    });
  }
  for (const name of ["source", ...Object.keys(PANES)]) panes[name] = makePane(name);
  fill($("#panes"), Object.values(panes));
}

function makePane(name) {
  const onclick = ({ target }) => {
    const row = target.closest(".row")?.row;
    if (row && ownLines(row).length && getSelection().isCollapsed) go(choice(row));
  };
  const button = (view) => make("button", view, { onclick: () => go({ [name]: view }) });
  const widen = make("button.widen", "⤢", {
    title: "Give this pane all the room, or take it back",
    onclick: () => go({ wide: state.wide === name ? "" : name }),
  });
  const title = name[0].toUpperCase() + name.slice(1);
  const extras = PANES[name] ? [make("span.group", PANES[name].map(button)), widen] : [];
  const body = make("div", [], { tabIndex: 0, role: "group", ariaLabel: title, onclick });
  // On a narrow screen most panes are shut.
  const open = ({ target }) => target === widen || body.offsetHeight || move({ wide: name });
  const heading = make("h2", [title, make("small.count"), extras], { onclick: open });
  return make("section.pane", [heading, body], { id: `pane-${name}`, rows: [] });
}

function drawStages(hasChanged) {
  const isFiltered = hasChanged("entry", "module", "search");
  if (isFiltered) survey();
  for (const [name, pane] of Object.entries(panes)) {
    pane.classList.toggle("wide", state.wide === name);
    if (isFiltered || hasChanged(name)) drawPane(pane, state[name] ?? "lines");
  }
  const selected = selectedLines();
  if (hasChanged("module") && state.module) revealForward();
  for (const pane of Object.values(panes)) mark(pane, selected);
  const what = selected.length > 1 ? counted(selected.length, "line") : lines[selected[0]]?.key;
  const hint = "Select a line in any pane, to see what it became and where it came from.";
  const paler = " Yellow rows come from it, and paler ones through a call.";
  fill($("#selection"), what ? [make("b", what), paler] : hint);
  $("#step-there").disabled = !momentOfSelection();
}

/** A module's source and bytecode open at its `forward`, and not at a helper or a decorator. */
function revealForward() {
  const first = timeline.find((each) => inScope(each) && each.listing.name.endsWith(".forward"));
  for (const { rows } of first ? [panes.source, panes.bytecode] : []) {
    reveal(rows.find((row) => row.line?.id === lineOf(first))?.element);
  }
}

/** What tracing did within the filters: a moment of each instruction, and the ops of each line. */
function survey() {
  for (const line of lineAt.values()) Object.assign(line, { isReached: undefined, ops: 0 });
  for (const listing of listings) {
    listing.moments = [];
    for (const [, id] of listing.instructions) lines[id].isReached = false;
  }
  for (const moment of timeline.filter(inScope)) {
    const { listing, at, isBreak } = moment;
    if (isBreak || !listing.moments[at]) listing.moments[at] = moment;
    lines[lineOf(moment)].isReached = true;
  }
  for (const { rows } of views.torch.filter((each) => inEntry(each.entry))) {
    const ids = rows.filter((row) => row.isOp).flatMap(ownOrigins).flatMap((each) => each.lines);
    for (const [id, { length }] of Map.groupBy(ids, Number)) {
      lines[id].ops = Math.max(lines[id].ops, length); // Entries repeat each other's.
    }
  }
}

/** A kernel is shown whole if it works for the module, and so is a function that ran in it. */
function rowsInScope({ rows, entry, isWhole }) {
  const isInModule = (row) => ownOrigins(row).length > 0;
  if (entry !== undefined && !inEntry(entry)) return [];
  if (rows[0]?.listing) return rows[0].listing.moments.length ? rows : [];
  if (!state.module) return rows.filter((row) => !row.isOfOneLayer || /\[\d/.test(state.search));
  if (!rows[0]?.line) return isWhole && rows.some(isInModule) ? rows : rows.filter(isInModule);
  const ran = new Set(rows.filter((row) => row.line.isReached).map((row) => row.line.first));
  return rows.filter((row) => ran.has(row.line.first));
}

/** The search keeps a row for its text, its heading or its module. The source is only marked. */
function rowsToShow(section, view) {
  const rows = rowsInScope(section);
  if (view === "lines" || isFound(section.heading)) return rows;
  const ids = modules.filter(isModuleFound).map((each) => each.id);
  const isInFound = (origin) => origin.modules?.some((id) => ids.includes(id));
  return rows.filter((row) => isFound(row.text) || row.origins.some(isInFound));
}

function drawPane(pane, view) {
  for (const button of $$(".group button", pane)) button.ariaPressed = button.textContent === view;
  const shown = views[view].map((each) => ({ ...each, rows: rowsToShow(each, view) }));
  const sections = shown.filter((each) => each.rows.length).map(drawSection);
  const nothing = views[view].length ? "Nothing here passes the filters." : NOTHING[view];
  fill(pane.lastChild, sections.length ? sections : empty(nothing ?? "Nothing reached here."));
  pane.lastChild.scrollTop = 0;
  pane.rows = shown.flatMap((each) => each.rows);
}

function drawSection({ heading, note = "", rows, title = note }) {
  const parts = [make("h3", [make("code", heading), make("small", note)], { title })];
  const elements = rows.map(drawRow);
  for (let start = 0; start < rows.length; start += CHUNK) {
    parts.push(make("div.chunk", elements.slice(start, start + CHUNK)));
    parts.at(-1).style.setProperty("--rows", parts.at(-1).childElementCount);
  }
  return make("section", parts);
}

function drawRow(row, index, rows) {
  const [id, before] = [ownLines(row).at(-1), index > 0 && ownLines(rows[index - 1]).at(-1)];
  const moment = row.listing?.moments[row.at];
  const isFaint = row.listing ? !moment : row.line?.isReached === false;
  const kind = moment?.isBreak ? "stop" : isFaint ? "faint" : row.kind;
  const element = codeRow(row.text, id === before ? "" : (lines[id]?.number ?? ""), kind);
  const [ops, reason] = row.line && !row.listing ? [row.line.ops, data.stages.reasons[id]] : [];
  if (row.listing) element.firstChild.after(make("span.index", String(row.at)));
  if (ops) element.append(make("span.badge", counted(ops, "op")));
  if (reason) element.append(make("span.badge.stop", "break", { title: reason }));
  if (moment?.isBreak) element.append(make("span.badge.stop", "graph break"));
  element.classList.toggle("after-gap", row.isAfterGap === true);
  return (row.element = Object.assign(element, { row }));
}

/** A row is "linked" if it comes from a selected line, and "related" if through a call. */
function mark(pane, selected) {
  const [chosen, isSource] = [chosenRow(), pane === panes.source];
  const callers = isSource && chosen ? ownOrigins(chosen).flatMap((it) => it.lines) : [];
  const isSelected = (id) => selected.includes(id);
  const [linked, related] = [[], []];
  for (const row of pane.rows) {
    const isLinked = ownLines(row).some(isSelected);
    const isInCall = ownOrigins(row).some((it) => it.lines.some(isSelected));
    const isRelated = !isLinked && (isInCall || callers.includes(row.line?.id));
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
  const [row, selected] = [chosenRow(), selectedLines()];
  if (row?.listing) return row.listing.moments[row.at];
  const origin = row && ownOrigins(row).find((it) => momentAt.has(String(it.step)));
  const made = origin && momentAt.get(String(origin.step));
  if (made && inEntry(made.segment.entry)) {
    const isLibraryRow = !isOwn(made) && lineOf(made) === origin.lines.at(-1);
    return momentAfter(origin.step, isLibraryRow ? inScope : isShown);
  }
  const fitting = timeline.filter((each) => selected.includes(lineOf(each)) && inScope(each));
  return fitting.find((each) => each.isBreak) ?? fitting[0];
}

const focusedPane = () => $("#panes .pane:focus-within") ?? paneOfSelection().parentNode;

/** Select the next or the last row of the pane that has the focus. */
function moveSelection(direction) {
  const pane = focusedPane();
  const rows = pane.rows.filter((row) => ownLines(row).length);
  const at = rows.indexOf(chosenRow());
  const row = at < 0 ? (pane.marked[0] ?? rows[0]) : rows[at + direction];
  if (row) move(choice(row));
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
