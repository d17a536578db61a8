// The first tab, which builds the elements that overview.py has spelled out.

/** The first few parts, and a button for the rest. */
function fewOf(parts, most) {
  const rest = parts.slice(most);
  const more = make("button.more", `Show ${number(rest.length)} more`, {
    onclick: () => more.replaceWith(...fewOf(rest, most * 4)),
  });
  return [...parts.slice(0, most).map(build), ...(rest.length ? [more] : [])];
}

function build(part) {
  if (!Array.isArray(part)) return typeof part === "number" ? lineLink(part) : part;
  const [name, children, { most, line, ...properties }] = part;
  if (line !== undefined) properties.onclick = () => showLine(line);
  return make(name, most ? fewOf(children, most) : children.map(build), properties);
}

function setUpOverview() {
  for (const [id, cards] of Object.entries(data.overview)) $(`#${id}`).append(...fewOf(cards, 12));
}
