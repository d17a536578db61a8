// The third tab: the tracer, one instruction at a time.
//
// All cache entries lie on one timeline. A moment on it is the state just before an instruction,
// or the end of an entry's trace, where it returns or breaks the graph.

const MOST_GROWN = 100;

// Each instruction, and each line that has one, gets the moments that are spent on it.
for (const row of rowsOf("traced")) [row.moments, lineAt.get(row.line).moments] = [[], []];
const latestAtDepth = [];
timeline.forEach((moment, position) => {
  const listing = sectionsOf("traced")[moment.listing];
  const [instruction, caller] = [listing.rows[moment.at], latestAtDepth[moment.depth - 1]];
  Object.assign(moment, { position, listing, instruction, line: instruction.line, caller });
  for (const row of [instruction, lineAt.get(moment.line)]) row.moments.push(moment);
  latestAtDepth[moment.depth] = moment;
});

/** The moment that was drawn last. */
let now = null;

const callsTo = (moment) => (moment ? [moment, ...callsTo(moment.caller)] : []);
const isOwn = (moment) => moment.isEnd || !moment.listing.isHidden;
const isShown = (moment) => inScope(moment) && (state.library !== "" || isOwn(moment));
const nearest = (position, fits) => timeline.slice(position).find(fits) ?? timeline.findLast(fits);

/** The rows that this entry adds to a view. One without a moment comes after the last. */
const addedTo = (view) => sectionsOf(view).findLast((each) => each.entry === now.entry)?.rows ?? [];
const madeAt = (row) => row.origins[0]?.moment?.position ?? Infinity;

function jumpTo(moment) {
  if (moment) go({ tab: "stepper", step: moment.name, ...(inScope(moment) || { module: "" }) });
}

/** The first moment that shows what another one made. */
function momentAfter(made, fits = isShown) {
  const later = made ? timeline.slice(made.position + 1) : [];
  return later.find((each) => each.entry === made.entry && fits(each)) ?? later[0];
}

/** Go to the nearest moment in that direction that fits, or else as far as there are any. */
function seek(direction, fits = () => true) {
  let found = now;
  for (let at = now.position + direction; timeline[at]; at += direction) {
    if (isShown(timeline[at]) && fits((found = timeline[at]))) break;
  }
  move({ step: found.name });
}

function untilGrown(view) {
  const coming = addedTo(view).filter((row) => madeAt(row) >= now.position && row.kind !== "faint");
  const next = Math.min(...coming.map(madeAt));
  seek(1, (each) => each.isEnd || each.position > next || each.entry !== now.entry);
}

const STEPPER_KEYS = {
  ArrowRight: () => seek(1),
  ArrowLeft: () => seek(-1),
  ArrowDown: () => seek(1, (each) => each.depth <= now.depth),
  ArrowUp: () => seek(-1, (each) => each.depth <= now.depth),
  o: () => seek(1, (each) => each.depth < now.depth || each.isEnd),
  l: () => seek(1, (each) => each.line !== now.line || each.isEnd),
  n: () => untilGrown("torch"),
  g: () => untilGrown("added"),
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
  const [min, max] = [timeline.find(inScope).position, timeline.findLast(inScope).position];
  Object.assign($("#slider"), { min, max, value: now.position });
  $("#skip").checked = state.library === "";
  $("#position").textContent = now.isEnd ? "end" : `step ${number(Number(now.name))}`;
  $("#now-calls small").textContent = `in ${entries[now.entry].title}`;
  drawCode("#now-source", lineAt.get(now.line), now.listing.isHidden ? ", library code" : "");
  drawCode("#now-bytecode", now.instruction);
  narrate();
  drawValues();

  // What is new is what was added since the last moment shown, or else since the one before this.
  const isEarlier = (each) => each?.entry === now.entry && each.position < now.position;
  const last = isEarlier(before) ? before : timeline.findLast((it) => isEarlier(it) && isShown(it));
  grow("#now-graph", "torch", "node", last?.position ?? -1);
  grow("#now-guards", "added", "guard", last?.position ?? -1);
}

/** The function around the current row. A click on a row runs to its next moment, or its first. */
function drawCode(pane, current, remark = "") {
  const draw = (row) => {
    const element = codeRow(row, row.index ?? row.number);
    element.classList.toggle(now.isBreak ? "stop" : "linked", row === current);
    element.onclick = () => {
      const shown = (getSelection().isCollapsed && row.moments?.filter(isShown)) || [];
      jumpTo(shown.find((each) => each.position > now.position) ?? shown[0]);
    };
    return element;
  };
  fill($(`${pane} > div`), current.section.rows.map(draw));
  $(`${pane} small`).textContent = current.section.heading + remark;
  reveal($(`${pane} :is(.linked, .stop)`));
}

function narrate() {
  const { text } = now.instruction;
  const [[name], instruction] = [text.split(" "), make("code", text)];
  const { reason, resumes } = entries[now.entry];
  const onward = resumes.length ? `, and hands off to ${resumes.join(" or ")}.` : ".";
  const effect = (data.effects[name] ?? "").replace(/^(.*?) ?-- ?(\w|$)/, (_, before, after) => {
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
  const style = (text) => (/^(unread |NULL$)/.test(text) ? "code.faint" : "code");
  const value = (text) => make(style(text), coloured(text), { title: text });
  const slot = (word) => make("div.slot", value(data.words[word]));
  const local = ([name, word]) => {
    return make("div.local", [make("b", data.words[name]), value(data.words[word])]);
  };
  fill($("#now-stack > div"), now.stack.map(slot).reverse());
  fill($("#now-locals > div"), now.locals.map(local));
  const link = (it) => {
    const parts = [make("code", it.listing.heading), make("span.place", it.line)];
    return make("button.line-link", parts, { onclick: () => jumpTo(it) });
  };
  fill($("#now-calls > div"), callsTo(now).filter((it) => state.library || isOwn(it)).map(link));
}

/** Show the last rows that earlier steps made, and mark the new ones. */
function grow(pane, view, noun, since) {
  const isMade = (row) => (now.isEnd || madeAt(row) < now.position) && isInModule(row);
  const made = addedTo(view).filter(isMade).sort((one, other) => madeAt(one) - madeAt(other));
  const draw = (row) => {
    const element = codeRow(row);
    element.onclick = () => jumpTo(momentAfter(row.origins[0]?.moment));
    element.classList.toggle("new", madeAt(row) >= since);
    return element;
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
