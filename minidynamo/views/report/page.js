// The tabs, the keyboard, and the address, whose fragment names the tab and the place in it.

/** A tab is drawn when it is first shown, and `enter` brings it up to date each time. */
const TABS = {
  overview: { draw: drawOverview, enter: () => remember("overview") },
  stages: {
    draw: drawStages,
    keys: STAGES_KEYS,
    enter() {
      select(selected.line, selected.row);
      remember("stages");
    },
  },
  stepper: {
    draw: drawStepper,
    keys: STEPPER_KEYS,
    enter: (place) => now && goTo((timeline.find((it) => addressOf(it) === place) ?? now).position),
  },
  diagrams: {
    draw: drawDiagrams,
    keys: DIAGRAMS_KEYS,
    enter: (place) => showDiagram(Object.hasOwn(data.diagrams, place) ? place : diagram.stage),
  },
};
let currentTab = null;

function showTab(name, place) {
  currentTab = TABS[name];
  for (const panel of $$("main")) panel.hidden = panel.id !== name;
  for (const button of $$("[data-tab]")) button.ariaSelected = button.dataset.tab === name;
  if (!currentTab.isDrawn) currentTab.draw();
  currentTab.isDrawn = true;
  currentTab.enter(place);
}

/** After a pause, because browsers refuse many changes of address while a key is held down. */
function remember(fragment) {
  clearTimeout(remember.timer);
  remember.timer = setTimeout(() => history.replaceState(null, "", `#${fragment}`), 200);
}

function followAddress() {
  const [name, place] = location.hash.slice(1).split("/");
  showTab(Object.hasOwn(TABS, name) ? name : "overview", place);
}

document.onkeydown = (event) => {
  const { key, target } = event;
  const isForControl = target.matches("select") || (key === "Enter" && target.matches("button"));
  if (isForControl || event.ctrlKey || event.metaKey || event.altKey) return;
  const tab = Object.keys(TABS)[key - 1];
  const name = key.length > 1 ? key : key.toLowerCase();
  const action = tab ? () => showTab(tab) : currentTab.keys?.[name];
  if (action) {
    event.preventDefault();
    action();
  }
};

// A control that was clicked keeps the focus, and would take the arrows and Enter for itself.
document.onchange = (event) => event.target.blur();
document.onclick = (event) => {
  const button = event.target.closest("button");
  if (event.detail) button?.blur();
  if (button?.dataset.key) currentTab.keys[button.dataset.key](); // It does what that key does.
};

document.title = `${data.name} · minidynamo`;
$("#name").textContent = data.name;
$("#summary").textContent = data.summary;
for (const button of $$("[data-tab]")) button.onclick = () => showTab(button.dataset.tab);
window.onhashchange = followAddress;
followAddress();
