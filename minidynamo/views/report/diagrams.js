// The fourth tab: the diagrams. A box's classes name its lines, their callers and its modules.

const lineOfClass = new Map(rowsOf("lines").map((row) => [row.svgClass, row.line]));
const stages = Object.keys(pictures);
const diagram = { source: "", svg: null, boxes: [], width: 0, height: 0, scale: 1, picked: null };
/** At this scale the smallest text has 11 pixels. */
const LEGIBLE = 1.1;

function setUpDiagrams() {
  fill($("#stage-names"), stages.map((stage) => choice("diagram", stage)));
  $("#download").onclick = () => {
    const href = URL.createObjectURL(new Blob([diagram.source], { type: "image/svg+xml" }));
    make("a", [], { href, download: `${state.diagram}.svg` }).click();
  };
}

const hasPicture = (path) => Object.hasOwn(pictures[state.diagram], path);

/** A module without a picture of its own is picked out in that of the nearest one around it. */
function drawDiagram() {
  const paths = [...aroundChoice().map((each) => each.path), ""];
  const [folded, unfolded] = pictures[state.diagram][paths.find(hasPicture)];
  const source = (state.unfolded && unfolded) || folded;
  const [isNew, hadFocus] = [source !== diagram.source, $("#canvas :focus")];
  $("#unfold").disabled = !unfolded;
  if (isNew) showPicture(source);
  markBoxes();
  const first = $("#canvas .linked") ?? $("#canvas .node:not(.faint)");
  if (isNew) first?.scrollIntoView({ block: "nearest", inline: "nearest" });
  if (isNew && hadFocus) $("#canvas").focus();
}

function showPicture(source) {
  const svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
  const { width, height } = svg.viewBox.baseVal;
  Object.assign(diagram, { source, svg, width, height, boxes: $$(".node", svg), picked: null });
  svg.removeAttribute("height");
  diagram.boxes.forEach(prepareBox);
  fill($("#canvas"), svg);
  zoom(Math.max(scaleToFit(), LEGIBLE));
  $("#canvas").scrollTo(0, 0);
}

function prepareBox(box) {
  const classes = [...box.classList];
  box.lines = classes.flatMap((name) => lineOfClass.get(name) ?? []);
  box.callers = classes.flatMap((name) => lineOfClass.get(name.replace("caller-", "")) ?? []);
  if (!box.lines.length) return;
  box.tabIndex = 0;
  box.onclick = box.onfocus = () => {
    diagram.picked = box;
    move({ line: keysOf(box.lines), row: "" });
  };
  box.ondblclick = openBox;
}

/** What the picked box opens into: the module that it stands for, or else all its ops. */
function insideOfBox() {
  const box = diagram.picked;
  const module = modules.find((each) => box?.classList.contains(`opens-${each.svgClass}`));
  const unfolding = box && !$("#unfold").disabled && !state.unfolded ? { unfolded: "yes" } : null;
  if (!module || aroundChoice().includes(module)) return unfolding;
  return { module: module.path, ...(hasPicture(module.path) || unfolding) };
}

const openBox = () => insideOfBox() && go(insideOfBox());

/** In a picture that is not the chosen module's own: the boxes of its ops, or of its functions. */
function boxesOfModule() {
  const module = moduleAt.get(state.module);
  if (!module || hasPicture(module.path)) return [];
  const ran = new Set(timeline.filter((each) => inModule(each.modules)).map((it) => it.line));
  const hasOps = $("#canvas [class*=module-]");
  const isIn = (box) => box.classList.contains(module.svgClass);
  return diagram.boxes.filter(hasOps ? isIn : (box) => box.lines.some((it) => ran.has(it)));
}

function markBoxes() {
  const [selected, inside] = [selectedLines(), boxesOfModule()];
  if (diagram.picked && keysOf(diagram.picked.lines) !== state.line) diagram.picked = null;
  for (const box of diagram.boxes) {
    const isLinked = box.callers.some((line) => selected.includes(line));
    box.classList.toggle("linked", diagram.picked ? box === diagram.picked : isLinked);
    box.classList.toggle("found", state.search !== "" && isFound(box.textContent));
    box.classList.toggle("faint", inside.length > 0 && !inside.includes(box));
  }
  const all = make("button.line-link", `Show these ${selected.length} lines in Stages`, {
    onclick: () => go({ tab: "stages", module: insideOfBox()?.module ?? state.module }),
  });
  const hint = "Select a box to see its lines. Click it twice to open it.";
  fill($("#picked"), selected.length > 1 ? all : selected.length ? lineLink(selected[0]) : hint);
  $("#open").disabled = !insideOfBox();
  $("#open code").textContent = insideOfBox()?.module ?? "";
}

function zoom(scale) {
  const canvas = $("#canvas");
  const ratio = scale / diagram.scale;
  const [x, y] = [canvas.scrollLeft + canvas.clientWidth / 2, canvas.scrollTop];
  diagram.scale = scale;
  diagram.svg.setAttribute("width", diagram.width * scale);
  canvas.scrollTo(x * ratio - canvas.clientWidth / 2, y * ratio);
}

function scaleToFit() {
  const { clientWidth, clientHeight } = $("#canvas");
  return Math.min((clientWidth - 40) / diagram.width, (clientHeight - 40) / diagram.height, 2);
}

function changeStage(direction) {
  go({ diagram: stages.at((stages.indexOf(state.diagram) + direction) % stages.length) });
}

const DIAGRAMS_KEYS = {
  ArrowUp: () => $("#canvas").scrollBy(0, -80),
  ArrowDown: () => $("#canvas").scrollBy(0, 80),
  ArrowLeft: () => $("#canvas").scrollBy(-80, 0),
  ArrowRight: () => $("#canvas").scrollBy(80, 0),
  "+": () => zoom(diagram.scale * 1.25),
  "-": () => zoom(diagram.scale / 1.25),
  "]": () => changeStage(1),
  "[": () => changeStage(-1),
  f: () => zoom(scaleToFit()),
  u: () => go({ unfolded: state.unfolded ? "" : "yes" }),
  o: openBox,
  Enter: openBox,
};
