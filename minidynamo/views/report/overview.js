// The first tab: breaks, recompiles, compile time, and what each call ran.

const MOST_SHOWN = 12;

/** The first few items, and a button for the rest. */
function fewOf(items, draw, most = MOST_SHOWN) {
  const rest = items.slice(most);
  const more = make("button.more", `Show ${number(rest.length)} more`, {
    onclick: () => more.replaceWith(...fewOf(rest, draw, most * 4)),
  });
  return [...items.slice(0, most).map(draw), ...(rest.length ? [more] : [])];
}

function breakCard({ reason, remedy, lines: stack }) {
  const advice = make("p", [make("b", "Remedy "), remedy]);
  return make("article.break", [make("h3", reason), stack.map(lineLink), advice]);
}

function recompileCard({ frame, entry, failures }) {
  const failure = (each) =>
    make("div.failure", [
      make("p", [
        make("code", each.subject),
        " was ",
        make("del", each.old),
        " and is now ",
        make("ins", each.new),
      ]),
      make("p.guard", ["Guard ", make("code", each.guard)]),
      each.lines.map(lineLink),
    ]);
  const heading = [make("code", frame), ` did not fit entry ${entry}`];
  return make("article.recompile", [make("h3", heading), fewOf(failures, failure, 4)]);
}

function duration(seconds) {
  return seconds >= 1 ? `${seconds.toFixed(2)} s` : `${(seconds * 1000).toFixed(1)} ms`;
}

function phaseTable(phases) {
  const total = Object.values(phases).reduce((sum, each) => sum + each, 0);
  const rows = Object.entries(phases).sort((one, other) => other[1] - one[1]);
  const phase = ([name, seconds]) => {
    const bar = make("div.bar");
    bar.style.width = `${(100 * seconds) / rows[0][1]}%`;
    return make("tr", [make("th", name), make("td", duration(seconds)), make("td", bar)]);
  };
  const note = make("td.note", "Recording each instruction makes tracing slower than usual.");
  const sum = make("tr.total", [make("th", "in all"), make("td", duration(total)), note]);
  return make("article", make("table", [rows.map(phase), sum]));
}

function callCard({ title, events }, index) {
  const event = ({ depth, name, badge, detail, lines: [id] }) => {
    const label = id === undefined ? make("code", name) : make("button.name", name);
    if (id !== undefined) label.onclick = () => showLine(id);
    const item = make("li", [make(`span.badge.${badge}`, badge), label, make("span.note", detail)]);
    item.style.setProperty("--depth", depth);
    return item;
  };
  const list = make("ol", fewOf(events, event, 20));
  return make("article", make("details", [make("summary", title), list], { open: index < 6 }));
}

function drawOverview() {
  const { breaks, recompiles, notices, calls, phases } = data.overview;
  const section = (id, cards, otherwise) =>
    $(id).append(...(cards.length ? cards : [empty(otherwise)]));
  const notice = (text) => make("article", make("pre", text));
  section("#breaks", fewOf(breaks, breakCard), "No graph break was met.");
  section("#recompiles", fewOf(recompiles, recompileCard), "Nothing was compiled twice.");
  section("#notices", fewOf(notices, notice), "");
  $("#notices").hidden = !notices.length;
  const tables = Object.keys(phases).length ? [phaseTable(phases)] : [];
  section("#phases", tables, "Nothing was compiled.");
  section("#calls", fewOf(calls, callCard), "No compiled function was called.");
}
