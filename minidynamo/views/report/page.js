// Drawing the page from the state, and the keyboard.

/** `draw` is handed a function that tells whether some parts of the state have changed. */
const TABS = {
  overview: { setUp: setUpOverview },
  stages: { setUp: setUpStages, draw: drawStages, keys: STAGES_KEYS, focus: paneOfSelection },
  stepper: { setUp: setUpStepper, draw: drawStepper, keys: STEPPER_KEYS },
  diagrams: { setUp: setUpDiagrams, draw: drawDiagram, keys: DIAGRAMS_KEYS },
};

const IS_VALID = {
  tab: (name) => Object.hasOwn(TABS, name),
  entry: (number) => /^\d+$/.test(number) && number < data.stages.entries.length,
  module: (path) => moduleAt.has(path),
  line: (keys) => keys.split("/").every((key) => lineAt.has(key)),
  wide: (name) => Object.hasOwn(PANES, name),
  step: (name) => momentAt.has(name),
  diagram: (stage) => Object.hasOwn(data.diagrams, stage),
};
for (const [name, views] of Object.entries(PANES)) IS_VALID[name] = (view) => views.includes(view);

const COMMON_KEYS = { "/": () => $("#search").select(), m: toggleTree };
Object.keys(TABS).forEach((tab, index) => (COMMON_KEYS[index + 1] = () => go({ tab })));

function focusTab() {
  const element = TABS[state.tab].focus?.() ?? $(`#${state.tab} #canvas`) ?? $(`#${state.tab}`);
  element.focus({ preventScroll: true });
}

function render() {
  const [tab, isEntered] = [TABS[state.tab], $(`#${state.tab}`).hidden];
  for (const panel of $$("main")) panel.hidden = panel.id !== state.tab;
  for (const button of $$("[data-tab]")) button.ariaSelected = button.dataset.tab === state.tab;
  const hasChanged = (...keys) => keys.some((key) => state[key] !== tab.drawn?.[key]);
  drawFilters(hasChanged);
  if (!tab.drawn) tab.setUp();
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
  if (button?.dataset.tab) go({ tab: button.dataset.tab });
  if (button?.dataset.key) TABS[state.tab].keys[button.dataset.key](); // As that key does.
  // A tab, or a button that the mouse has pressed, would keep the next Enter for itself.
  if (button?.dataset.tab || (button && event.detail)) focusTab();
};

document.title = `${data.name} · minidynamo`;
$("#name").textContent = data.name;
$("#summary").textContent = data.summary;
setUpFilters();
window.onpopstate = followAddress;
window.onresize = render;
followAddress();
