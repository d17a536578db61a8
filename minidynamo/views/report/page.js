// Drawing the page from the state, and the keyboard.

/** `draw` is handed a function that tells whether some parts of the state have changed. */
const TABS = {
  overview: {},
  stages: { draw: drawStages, keys: STAGES_KEYS, focus: paneOfSelection },
  stepper: { draw: drawStepper, keys: STEPPER_KEYS },
  diagrams: { draw: drawDiagram, keys: DIAGRAMS_KEYS, focus: () => $("#canvas") },
};

const COMMON_KEYS = { "/": () => $("#search").select(), m: toggleTree };
Object.keys(TABS).forEach((tab, index) => (COMMON_KEYS[index + 1] = () => go({ tab })));

function focusTab() {
  (TABS[state.tab].focus?.() ?? $(`#${state.tab}`)).focus({ preventScroll: true });
}

function render() {
  const [tab, isEntered] = [TABS[state.tab], $(`#${state.tab}`).hidden];
  for (const panel of $$("main")) panel.hidden = panel.id !== state.tab;
  for (const button of $$("button[name]")) {
    button[button.role ? "ariaSelected" : "ariaPressed"] = state[button.name] === button.value;
  }
  const hasChanged = (...keys) => keys.some((key) => state[key] !== tab.drawn?.[key]);
  drawFilters(hasChanged);
  tab.draw?.(hasChanged);
  tab.drawn = { ...state };
  const mayFocus = (HAS_ADDRESS || document.hasFocus()) && !$("#filters :focus, #tree :focus");
  if (isEntered && mayFocus) focusTab();
}

document.onkeydown = (event) => {
  const { key, target } = event;
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "Escape" && target.closest("#filters, #tree")) {
    move({ search: "" });
    return focusTab();
  }
  if (target.matches("select, #search") || (key === "Enter" && target.matches("button"))) return;
  const name = key.length > 1 ? key : key.toLowerCase();
  const isIdle = state.tab === "stepper" && !now;
  const action = COMMON_KEYS[name] ?? (!isIdle && TABS[state.tab].keys?.[name]);
  if (!action) return;
  event.preventDefault();
  action();
};

document.onclick = (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.key) TABS[state.tab].keys[button.dataset.key](); // As that key does.
  // A tab, or a button that the mouse has pressed, would keep the next Enter for itself.
  if (button?.name === "tab" || (button && event.detail)) focusTab();
};

/** An element of the overview, as overview.py has spelled it out. */
function build(part) {
  if (typeof part === "string") return part;
  const [name, children, { line, ...properties }] = part;
  if (name === "quotation") return lineLink(line);
  return make(name, children.map(build), line ? { onclick: () => showLine(line) } : properties);
}

document.title = `${data.name} · minidynamo`;
$("#name").textContent = data.name;
$("#summary").textContent = data.summary;
for (const button of $$("nav button")) button.onclick = () => go({ tab: button.value });
for (const [id, cards] of Object.entries(data.overview)) $(`#${id}`).append(...cards.map(build));
for (const setUp of [setUpFilters, setUpStages, setUpStepper, setUpDiagrams]) setUp();
window.onpopstate = followAddress;
window.onresize = render;
followAddress();
