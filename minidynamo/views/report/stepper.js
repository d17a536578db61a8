// The third tab: the tracer, one instruction at a time.
//
// All cache entries lie on one timeline. A moment on it is the state just before an instruction,
// or the end of an entry's trace, where it returns or breaks the graph.

const { segments, listings, words, groups, effects } = data.stepper;
const MOST_GROWN = 100;
const AT_THE_END = Number.MAX_VALUE; // The step of what was added after the last instruction.

const timeline = [];
for (const segment of segments) {
  for (const rows of [segment.nodes, segment.guards]) {
    for (const row of rows) row.step ??= AT_THE_END;
    rows.sort((one, other) => one.step - other.step);
  }
  const [latest, numbers] = [[], []];
  segment.steps.forEach((changed, index) => {
    const [at, stack, locals, listing, depth, inside] = Object.assign(numbers, changed);
    const isEnd = index === segment.steps.length - 1;
    const step = isEnd ? Infinity : segment.first + index;
    const name = isEnd ? `end-${segment.entry}` : String(step);
    const [isBreak, modules] = [isEnd && segment.isBroken, data.stepper.modules[inside]];
    const place = { segment, step, name, listing: listings[listing], at, isEnd, isBreak };
    latest[depth] = { ...place, depth, stack, locals, modules, caller: latest[depth - 1] };
    latest[depth].position = timeline.push(latest[depth]) - 1;
  });
}
const momentAt = new Map(timeline.map((each) => [each.name, each]));

/** The moment that was drawn last. */
let now = null;

const lineOf = (moment) => moment.listing.instructions[moment.at][1];
const callsTo = (moment) => (moment ? [moment, ...callsTo(moment.caller)] : []);
const inScope = (moment) => inEntry(moment.segment.entry) && inModule(moment.modules);
const isOwn = (moment) => moment.isEnd || !moment.listing.isLibrary;
const isShown = (moment) => inScope(moment) && (state.library !== "" || isOwn(moment));

const nextFrom = (position, fits) => timeline.slice(position).find(fits);
const nearest = (position, fits) => nextFrom(position, fits) ?? timeline.findLast(fits);

function jumpTo(moment) {
  if (moment) go({ tab: "stepper", step: moment.name, ...(inScope(moment) || { module: "" }) });
}

/** The next moment that fits, or else the first. */
function runTo(fits) {
  const after = (position) => nextFrom(position, (each) => isShown(each) && fits(each));
  if (getSelection().isCollapsed) jumpTo(after(now.position + 1) ?? after(0));
}

/** Go to the nearest moment in that direction that fits, or else as far as there are any. */
function seek(direction, fits = () => true) {
  let found = now;
  for (let at = now.position + direction; timeline[at]; at += direction) {
    if (isShown(timeline[at]) && fits((found = timeline[at]))) break;
  }
  move({ step: found.name });
}

function untilGrown(kind) {
  const next = now.segment[kind].find((row) => row.step >= now.step && row.kind !== "faint")?.step;
  seek(1, (each) => each.isEnd || each.step > next || each.segment !== now.segment);
}

const STEPPER_KEYS = {
  ArrowRight: () => seek(1),
  ArrowLeft: () => seek(-1),
  ArrowDown: () => seek(1, (each) => each.depth <= now.depth || each.segment !== now.segment),
  ArrowUp: () => seek(-1, (each) => each.depth <= now.depth),
  o: () => seek(1, (each) => each.depth < now.depth || each.isEnd),
  l: () => seek(1, (each) => lineOf(each) !== lineOf(now) || each.isEnd),
  n: () => untilGrown("nodes"),
  g: () => untilGrown("guards"),
  Home: () => seek(-1, () => false),
  End: () => seek(1, () => false),
  s: () => $("#skip").click(),
};

/** The step that was asked for, even in a library, or else the first that the filters allow. */
function settle() {
  const asked = momentAt.get(state.step);
  const first = () => timeline.find(isShown) ?? timeline.find(inScope);
  const found = asked && inScope(asked) ? asked : first();
  if (found) Object.assign(state, { step: found.name }, isOwn(found) || { library: "on" });
  return found;
}

function drawStepper() {
  const before = now;
  now = settle();
  for (const part of $$("#stepper > *")) part.hidden = part.matches(".empty") === Boolean(now);
  if (!now) return;
  const { segment, listing } = now;
  if (listing !== before?.listing) drawListing(listing);
  const [min, max] = [timeline.find(inScope).position, timeline.findLast(inScope).position];
  Object.assign($("#slider"), { min, max, value: now.position });
  $("#skip").checked = state.library === "";
  $("#position").textContent = now.isEnd ? "end" : `step ${number(now.step)}`;
  $("#now-calls small").textContent = `in ${data.stages.entries[segment.entry]}`;
  markCurrent("#now-source", (row) => row.line === lineOf(now));
  markCurrent("#now-bytecode", (_, index) => index === now.at);
  narrate();
  drawValues();

  // What is new is what was added since the last moment shown, or else since the one before this.
  const isEarlier = (each) => each?.segment === segment && each.position < now.position;
  const last = isEarlier(before) ? before : timeline.findLast((it) => isEarlier(it) && isShown(it));
  const since = last?.step ?? -1;
  grow("#now-graph", segment.nodes, "node", since);
  grow("#now-guards", segment.guards, "guard", since);
}

function drawListing(listing) {
  const used = listing.instructions.map(([, id]) => lines[id].number);
  const { file } = lines[listing.instructions[0][1]];
  const [first, last] = [Math.min(lines[listing.line].number, ...used), Math.max(...used)];
  const source = ({ text, kind, line: { id, number } }) => {
    const onclick = () => runTo((each) => lineOf(each) === id);
    return Object.assign(codeRow(text, number, kind), { line: id, onclick });
  };
  const shown = file.lines.filter((line) => first <= line.number && line.number <= last);
  fill($("#now-source > div"), sourceRows(shown).map(source));
  $("#now-source small").textContent = file.name + (listing.isLibrary ? ", library code" : "");
  const instruction = ([text], at) => {
    const onclick = () => runTo((each) => each.listing === listing && each.at === at);
    return Object.assign(codeRow(text, at), { onclick });
  };
  fill($("#now-bytecode > div"), listing.instructions.map(instruction));
  $("#now-bytecode small").textContent = listing.name;
}

function markCurrent(pane, isCurrent) {
  $$(`${pane} .row`).forEach((row, index) => {
    row.classList.toggle("linked", isCurrent(row, index) && !now.isBreak);
    row.classList.toggle("stop", isCurrent(row, index) && now.isBreak);
  });
  reveal($(`${pane} :is(.linked, .stop)`));
}

function narrate() {
  const [text] = now.listing.instructions[now.at];
  const [[name], instruction] = [text.split(" "), make("code", text)];
  const { reason, resumes } = now.segment;
  const onward = resumes.length ? `, and hands off to ${resumes.join(" or ")}.` : ".";
  const effect = (effects[name] ?? "").replace(/^(.*?) ?-- ?(\w|$)/, (_, before, after) => {
    return `Stack: ${before || "nothing"} → ${after || "nothing"}`;
  });
  let parts = [make("b", "Next: "), instruction, make("span.note", effect)];
  if (now.isBreak) {
    parts = [make("b", "Graph break: "), `${reason}. CPython runs `, instruction, onward];
  } else if (now.isEnd) {
    parts = [make("b", "Done. "), "The function has returned."];
  }
  fill($("#narration"), parts).className = now.isBreak ? "stop" : now.isEnd ? "done" : "";
}

function drawValues() {
  const values = (group) => groups[group].map((each) => words[each]);
  const style = (text) => (/^(unread |NULL$)/.test(text) ? "code.faint" : "code");
  const value = (text) => make(style(text), coloured(text), { title: text });
  const slot = ([, text]) => make("div.slot", value(text));
  const local = ([name, text]) => make("div.local", [make("b", name), value(text)]);
  fill($("#now-stack > div"), values(now.stack).reverse().map(slot));
  fill($("#now-locals > div"), values(now.locals).map(local));
  const link = (it) => {
    const parts = [make("code", it.listing.name), make("span.place", lines[lineOf(it)].key)];
    return make("button.line-link", parts, { onclick: () => jumpTo(it) });
  };
  fill($("#now-calls > div"), callsTo(now).filter((it) => state.library || isOwn(it)).map(link));
}

/** The first moment that shows what a step made. */
function momentAfter(step, fits = isShown) {
  const moment = momentAt.get(String(step));
  const isAfter = (each) => each.segment === moment?.segment && each.step > step;
  return timeline.find((each) => isAfter(each) && fits(each)) ?? timeline.find(isAfter);
}

/** Show the last rows that earlier steps made, and mark the new ones. */
function grow(pane, rows, noun, since) {
  const isInModule = (row) => inModule(momentAt.get(String(row.step))?.modules ?? []);
  const made = rows.filter((row) => row.step < now.step && isInModule(row));
  const draw = (row) => {
    row.element ??= codeRow(row.text, "", row.kind);
    row.element.onclick = () => jumpTo(momentAfter(row.step));
    row.element.classList.toggle("new", row.step >= since);
    return row.element;
  };
  const earlier = made.length - MOST_GROWN;
  const note = earlier > 0 && empty(`The Stages tab has the ${number(earlier)} before these.`);
  const body = fill($(`${pane} > div`), [note, made.slice(-MOST_GROWN).map(draw)]);
  body.scrollTop = body.scrollHeight;
  $(`${pane} small`).textContent = counted(made.length, noun);
}

function setUpStepper() {
  if (!timeline.length) return fill($("#stepper"), empty("Nothing was traced in this record."));
  $("#slider").oninput = ({ target }) => move({ step: nearest(target.value, isShown).name });
  $("#skip").onchange = ({ target }) => {
    const { name } = nearest(now.position, (each) => inScope(each) && isOwn(each)) ?? now;
    move(target.checked ? { library: "", step: name } : { library: "on" });
  };
}
