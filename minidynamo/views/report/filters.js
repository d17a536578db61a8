// The filters that the tabs share: a cache entry, the tree of modules, and a search.

const { modules, entries } = data;
const moduleAt = new Map(modules.map((each) => [each.path, each]));

/** The module and those around it, innermost first. */
const outward = (module) => (module ? [module, ...outward(moduleAt.get(module.parent))] : []);
const aroundChoice = () => outward(moduleAt.get(state.module));
const inModule = (paths) => state.module === "" || paths.includes(state.module);
const inEntry = (number) => state.entry === "" || number === Number(state.entry);
const inScope = (moment) => inEntry(moment.entry) && inModule(moment.modules);
const isFound = (text) => text.toLowerCase().includes(state.search.toLowerCase());
const isModuleFound = (module) => isFound(`${module.path}: ${module.classes}`);

/** The overview has nothing to filter, and the stepper nothing to search. */
function filterBy(change, how = go) {
  const isIdle = state.tab === "overview" || (state.tab === "stepper" && change.search);
  if (isIdle) go({ ...change, tab: "stages" });
  else how(change);
}

function setUpFilters() {
  entries.forEach(({ title }, index) => $("#entry").add(new Option(title, index)));
  $("#entry").onchange = (event) => filterBy({ entry: event.target.value });
  $("#search").oninput = (event) => filterBy({ search: event.target.value }, move);
  $("#search").onkeydown = (event) => {
    if (event.key !== "Enter" || !state.search) return;
    const module = modules.find(isModuleFound);
    if (module) go({ module: module.path, search: "" });
    focusTab();
  };
  $("#modules").onclick = toggleTree;
  $("#everything").onclick = () => go({ module: "" });
  for (const module of modules) {
    const { path, classes, parent } = module;
    const onclick = () => filterBy({ module: path, search: "" });
    const parts = [make("code"), make("small", classes.join(", "))];
    module.button = choice("module", path, parts, { title: `${path}: ${classes}`, onclick });
    module.branch = make("div", module.button);
    (moduleAt.get(parent)?.branch ?? $("#tree")).append(module.branch);
  }
  $("#tree").onkeydown = (event) => {
    const [buttons, by] = [$$("#tree button:not([hidden])"), VERTICAL[event.key]];
    if (!by) return;
    buttons[buttons.indexOf(event.target) + by]?.focus();
    event.preventDefault();
  };
}

function toggleTree() {
  move({ tree: $("#tree").hidden ? "open" : "closed" });
  if ($("#tree").hidden) return focusTab();
  ($("#tree [aria-pressed=true]") ?? $("#tree button:not([hidden])")).focus();
}

/** A module is open if the chosen one is in it, or if it holds most of the model. */
function drawFilters(hasChanged) {
  const sizeOf = (module) => $$("button", module.branch).length;
  const isOpen = (module) => aroundChoice().includes(module) || sizeOf(module) > modules.length / 2;
  for (const module of modules) {
    const { button, path, parent } = module;
    const above = state.search ? [] : outward(module).slice(1);
    const name = above.length && path.startsWith(parent) ? path.slice(parent.length) : path;
    button.hidden = !(above.every(isOpen) && isModuleFound(module));
    button.dataset.mark = sizeOf(module) === 1 || state.search ? "" : isOpen(module) ? "▾" : "▸";
    button.style.setProperty("--depth", above.length);
    fill(button.firstChild, breakable(name.replace(/^\./, "")));
  }
  const isWanted = state.tree ? state.tree === "open" : innerWidth >= 1200;
  $("#tree").hidden = !(modules.some(isModuleFound) && (isWanted || state.search));
  if (hasChanged("module", "tree")) reveal($("#tree [aria-pressed=true]"));
  $("#modules").ariaExpanded = !$("#tree").hidden;
  $("#modules code").textContent = state.module || "all";
  $("#modules").parentNode.hidden = !modules.length;
  $("#everything").disabled = !state.module;
  $("#entry").parentNode.hidden = entries.length < 2 || state.tab === "diagrams";
  $("#entry").value = state.entry;
  $("#search").value = state.search;
}
