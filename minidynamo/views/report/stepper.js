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
  segment.start = timeline.length;
  const latest = [];
  segment.steps.forEach(([listing, at, depth, stack, locals], index) => {
    const [step, caller] = [segment.first + index, latest[depth - 1]];
    latest[depth] = { segment, step, listing: listings[listing], at, depth, stack, locals, caller };
    timeline.push(Object.assign(latest[depth], { position: timeline.length }));
  });
  const at = segment.stop ?? latest[0]?.at ?? 0;
  const end = { segment, step: Infinity, listing: listings[segment.listing], at, depth: 0 };
  timeline.push(Object.assign(end, { position: timeline.length, isEnd: true }));
}

let now = null;

const lineOf = (moment) => moment.listing.instructions[moment.at][2];
const isShown = (moment) => moment.isEnd || !($("#skip").checked && moment.listing.isLibrary);
const addressOf = (moment) =>
  moment.isEnd ? `end-${segments.indexOf(moment.segment)}` : String(moment.step);

/** Go to the nearest moment in that direction that fits, or else as far as there are any. */
function seek(direction, fits = () => true) {
  let found = now;
  for (let at = now.position + direction; timeline[at]; at += direction) {
    if (isShown(timeline[at]) && fits((found = timeline[at]))) break;
  }
  goTo(found.position);
}

function untilGrown(kind) {
  const next = now.segment[kind].find((row) => row.step >= now.step && row.kind !== "faint")?.step;
  seek(1, (each) => each.isEnd || each.step > next || each.segment !== now.segment);
}

const STEPPER_KEYS = timeline.length && {
  ArrowRight: () => seek(1),
  ArrowLeft: () => seek(-1),
  ArrowDown: () => seek(1, (each) => each.depth <= now.depth || each.segment !== now.segment),
  ArrowUp: () => seek(-1, (each) => each.depth <= now.depth),
  o: () => seek(1, (each) => each.depth < now.depth || each.isEnd),
  l: () => seek(1, (each) => lineOf(each) !== lineOf(now) || each.isEnd),
  n: () => untilGrown("nodes"),
  g: () => untilGrown("guards"),
  Home: () => goTo(0),
  End: () => goTo(timeline.length - 1),
  s: () => $("#skip").click(),
};

/** Show the first moment from this position on that is not skipped. */
function goTo(position) {
  const before = now;
  now = timeline.find((each) => each.position >= position && isShown(each));
  const { segment, listing } = now;
  if (listing !== before?.listing) drawListing(listing);
  $("#segment").value = segments.indexOf(segment);
  Object.assign($("#slider"), { max: timeline.length - 1, value: now.position });
  $("#position").textContent = now.isEnd ? "end" : `step ${number(now.step)}`;
  markCurrent("#now-source", (row) => row.line.id === lineOf(now));
  markCurrent("#now-bytecode", (_, index) => index === now.at);
  narrate();
  drawValues();

  // What is new is what was added since the last moment shown, or else since the one before this.
  const isEarlier = (each) => each?.segment === segment && each.position < now.position;
  const last = isEarlier(before) ? before : timeline.findLast((it) => isEarlier(it) && isShown(it));
  const since = last?.step ?? -1;
  grow("#now-graph", segment.nodes, "node", since);
  grow("#now-guards", segment.guards, "guard", since);
  remember(`stepper/${addressOf(now)}`);
}

function drawListing(listing) {
  const used = listing.instructions.map(([, , id]) => lines[id].number);
  const { file } = lines[listing.instructions[0][2]];
  const [first, last] = [Math.min(lines[listing.line].number, ...used), Math.max(...used)];
  const rows = sourceRows(file.lines.filter((line) => first <= line.number && line.number <= last));
  for (const row of rows) row.onclick = () => runTo((each) => lineOf(each) === row.line.id);
  fill($("#now-source > div"), rows);
  $("#now-source small").textContent = file.name + (listing.isLibrary ? ", library code" : "");
  const instruction = ([name, argument], at) => {
    const row = codeRow(`${name} ${argument}`, at);
    row.onclick = () => runTo((each) => each.listing === listing && each.at === at);
    return row;
  };
  fill($("#now-bytecode > div"), listing.instructions.map(instruction));
  $("#now-bytecode small").textContent = listing.name;
}

/** The next moment that fits, or else the first. */
function runTo(fits) {
  const found = timeline.slice(now.position + 1).find(fits) ?? timeline.find(fits);
  if (found && getSelection().isCollapsed) goTo(found.position);
}

function markCurrent(pane, isCurrent) {
  const isBreak = now.isEnd && now.segment.stop !== null;
  $$(`${pane} .row`).forEach((row, index) => {
    row.classList.toggle("linked", isCurrent(row, index) && !isBreak);
    row.classList.toggle("stop", isCurrent(row, index) && isBreak);
  });
  reveal($(`${pane} :is(.linked, .stop)`));
}

function narrate() {
  const [name, argument] = now.listing.instructions[now.at];
  const instruction = make("code", `${name} ${argument}`.trim());
  const { stop, reason, resumes } = now.segment;
  const onward = resumes.length ? `, and hands off to ${resumes.join(" or ")}.` : ".";
  const effect = (effects[name] ?? "").replace(/^(.*?) ?-- ?(\w|$)/, (_, before, after) => {
    return `Stack: ${before || "nothing"} → ${after || "nothing"}`;
  });
  let parts = [make("b", "Next: "), instruction, make("span.note", effect)];
  if (now.isEnd && stop === null) {
    parts = [make("b", "Done. "), "The function has returned."];
  } else if (now.isEnd) {
    parts = [make("b", "Graph break: "), `${reason}. CPython runs `, instruction, onward];
  }
  fill($("#narration"), parts).className = !now.isEnd ? "" : stop === null ? "done" : "stop";
}

function drawValues() {
  const values = (group) => (groups[group] ?? []).map((each) => words[each]);
  const style = (text) => (/^(unread |NULL$)/.test(text) ? "code.faint" : "code");
  const value = (text) => make(style(text), coloured(text), { title: text });
  const slot = (text) => make("div.slot", value(text));
  const local = ([name, text]) => make("div.local", [make("b", name), value(text)]);
  fill($("#now-stack > div"), values(now.stack).reverse().map(slot));
  fill($("#now-locals > div"), values(now.locals).map(local));
  const calls = [];
  for (let each = now; each; each = each.caller) {
    const { position, listing } = each;
    const parts = [make("code", listing.name), make("span.place", placeOf(lines[lineOf(each)]))];
    if (isShown(each)) calls.push(make("button.line-link", parts, { onclick: () => goTo(position) }));
  }
  fill($("#now-calls > div"), calls);
}

/** Show the last rows that earlier steps made, and mark the new ones. */
function grow(pane, rows, noun, since) {
  const { start, first } = now.segment;
  const made = rows.filter((row) => row.step < now.step);
  const draw = (row) => {
    row.element ??= codeRow(row.text, "", row.kind);
    row.element.onclick = () => row.step < AT_THE_END && goTo(start + row.step - first + 1);
    row.element.classList.toggle("new", row.step >= since);
    return row.element;
  };
  const earlier = made.length - MOST_GROWN;
  const note = earlier > 0 && empty(`The Stages tab has the ${number(earlier)} before these.`);
  const body = fill($(`${pane} > div`), [note, made.slice(-MOST_GROWN).map(draw)]);
  body.scrollTop = body.scrollHeight;
  $(`${pane} small`).textContent = counted(made.length, noun);
}

function drawStepper() {
  if (!timeline.length) return fill($("#stepper"), empty("Nothing was traced in this record."));
  segments.forEach((segment, index) => $("#segment").add(new Option(segment.title, index)));
  $("#segment").onchange = (event) => goTo(segments[event.target.value].start);
  $("#slider").oninput = (event) => goTo(Number(event.target.value));
  $("#skip").checked = listings.some((listing) => !listing.isLibrary);
  $("#skip").onchange = () => goTo(now.position);
  goTo(0);
}
