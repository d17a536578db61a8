// All that the reader has chosen is in `state`. The page is drawn from it, and named by it::
//
//     #stepper/12?entry=1&module=h[2].attn&line=model.py:40&library=on

const DEFAULTS = {
  tab: "overview",
  entry: "", module: "", search: "", tree: "", // The filters.
  line: "", row: "", wide: "",
  bytecode: "traced", guards: "main", graph: "torch", kernels: "source",
  step: "", library: "",
  diagram: "frames", unfolded: "",
};
/** What follows the name of a tab and a slash. */
const PLACES = { stepper: "step", diagrams: "diagram" };
/** In a notebook the page has no address, and Back belongs to the notebook. */
const HAS_ADDRESS = location.protocol !== "about:";

let state = { ...DEFAULTS };

function addressOf({ tab, [PLACES[tab]]: place, ...rest }) {
  const chosen = Object.entries(rest).filter(([key, value]) => value !== DEFAULTS[key]);
  const query = String(new URLSearchParams(chosen)).replace(/%(5B|5D|3A|2F)/g, decodeURIComponent);
  return `#${tab}${place ? `/${place}` : ""}${query && `?${query}`}`;
}

/** Whether there is such a line or step, or else whether the page offers that choice. */
function isValid([key, value]) {
  if (key === "line") return value.split("/").every((each) => lineAt.has(each));
  if (key === "step") return momentAt.has(value);
  if (["search", "tree", "row", "library"].includes(key)) return true;
  const offers = key === "entry" ? $$("#entry option") : document.getElementsByName(key);
  return [...offers].some((each) => each.value === value);
}

/** An address may be mistyped or be another report's, so what names nothing here is left out. */
function followAddress() {
  const [, tab, place, query] = location.hash.match(/^#?([^/?]*)\/?([^?]*)(.*)/);
  const asked = [...new URLSearchParams(query), ["tab", tab], [PLACES[tab], place]];
  clearTimeout(move.timer);
  state = { ...DEFAULTS, ...Object.fromEntries(asked.filter(isValid)) };
  render();
}

function remember(how) {
  clearTimeout(move.timer);
  if (HAS_ADDRESS && addressOf(state) !== location.hash) history[how](null, "", addressOf(state));
}

/** To a new place, from which Back returns. */
function go(change) {
  remember("replaceState");
  state = { ...state, ...change };
  render();
  remember("pushState");
}

/** A little way, as by an arrow key. Browsers refuse many changes of address, so this one waits. */
function move(change) {
  state = { ...state, ...change };
  render();
  clearTimeout(move.timer);
  move.timer = setTimeout(remember, 200, "replaceState");
}
