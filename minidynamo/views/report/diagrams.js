// The fourth tab: the diagrams. A box has a class for each line that it comes from.

const lineOfClass = new Map(lines.map((line) => [line.svgClass, line.id]));
const stages = Object.keys(data.diagrams);
const diagram = { stage: "frames", svg: null, width: 0, height: 0, scale: 1 };

function showDiagram(stage) {
  const parsed = new DOMParser().parseFromString(data.diagrams[stage], "image/svg+xml");
  const svg = parsed.documentElement;
  const [, , width, height] = svg.getAttribute("viewBox").split(" ").map(Number);
  Object.assign(diagram, { stage, svg, width, height });
  svg.removeAttribute("height");
  for (const title of $$("title", svg)) title.remove(); // Graphviz's names for boxes, as tooltips.
  for (const box of $$(".node", svg)) {
    box.lines = [...box.classList].flatMap((name) => lineOfClass.get(name) ?? []);
    box.classList.toggle("has-line", box.lines.length > 0);
    box.onclick = () => box.lines.length && pickBox(box.lines.at(-1));
  }
  fill($("#canvas"), svg).scrollTo(0, 0);
  for (const button of $$("#stage-names button")) button.ariaPressed = button.textContent === stage;
  fit();
  markBoxes();
  remember(`diagrams/${stage}`);
}

function pickBox(line) {
  Object.assign(selected, { line, row: null });
  markBoxes();
}

function markBoxes() {
  for (const box of $$(".node", diagram.svg)) {
    box.classList.toggle("linked", box.lines.includes(selected.line));
  }
  const hint = "Select a box to see its line.";
  fill($("#picked"), selected.line === null ? hint : lineLink(selected.line));
}

function zoom(scale) {
  const canvas = $("#canvas");
  const ratio = scale / diagram.scale;
  const [x, y] = [canvas.scrollLeft + canvas.clientWidth / 2, canvas.scrollTop];
  diagram.scale = scale;
  diagram.svg.setAttribute("width", diagram.width * scale);
  canvas.scrollTo(x * ratio - canvas.clientWidth / 2, y * ratio);
}

/** The whole picture if it stays legible, and otherwise its whole width. */
function fit() {
  const across = ($("#canvas").clientWidth - 40) / diagram.width;
  const down = ($("#canvas").clientHeight - 40) / diagram.height;
  zoom(Math.min(across, down >= 0.9 ? down : 1.25, 1.6));
}

function download() {
  const file = new Blob([data.diagrams[diagram.stage]], { type: "image/svg+xml" });
  make("a", [], { href: URL.createObjectURL(file), download: `${diagram.stage}.svg` }).click();
}

function changeStage(direction) {
  showDiagram(stages.at((stages.indexOf(diagram.stage) + direction) % stages.length));
}

const DIAGRAMS_KEYS = {
  "+": () => zoom(diagram.scale * 1.25),
  "-": () => zoom(diagram.scale / 1.25),
  "]": () => changeStage(1),
  "[": () => changeStage(-1),
  f: fit,
};

function drawDiagrams() {
  const button = (stage) => make("button", stage, { onclick: () => showDiagram(stage) });
  fill($("#stage-names"), stages.map(button));
  $("#download").onclick = download;
}
