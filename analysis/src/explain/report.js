// Draws the report's timeline, flame graph and table. Names reach the page only as text nodes and attribute values.

const byId = (id) => document.getElementById(id);
const { points, peak, focus, texts, frames, nodeFrames, nodeCallers, sites } = JSON.parse(byId("figures").textContent);
const last = points.length - 1;
const sum = (numbers) => numbers.reduce((one, other) => one + other, 0);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("timeline").namespaceURI, tag), attributes, children);

function scaled(value, base, units) {
  const power = clamp(Math.floor(Math.log(value) / Math.log(base) + 1e-9), 0, units.length - 1);
  return (power ? (value / base ** power).toFixed(1) : Math.round(value)) + units[power];
}
const bytes = (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
const count = (value) => scaled(value, 1000, ["", " k", " M", " G"]);

/** With as many digits as tell it from a value one `step` away. */
function onAxis(value, step) {
  const [unit, name] = axis === "calls" ? [1, ""] : range[1] < 1e9 ? [1e6, " ms"] : [1e9, " s"];
  const digits = clamp(-Math.floor(Math.log10(step / unit)), 0, axis === "calls" ? 0 : 6);
  return (value / unit).toLocaleString("en", { maximumFractionDigits: digits }) + name;
}

/** The frames of a node, innermost first. */
function stackOf(node) {
  const stack = [];
  for (; node >= 0; node = nodeCallers[node]) stack.push(frames[nodeFrames[node]]);
  return stack;
}

// The timeline

const timeline = byId("timeline");
const readouts = [...document.querySelectorAll("[data-part]")];
const MARGIN = { left: 68, right: 30, top: 20, bottom: 24 };
let axis = points[last].time ? "time" : "calls";
const whole = () => [0, Math.max(points[last][axis], 1)];
let range = whole();
let chosen = focus;
let dragStart = null;

const plotWidth = () => timeline.clientWidth - MARGIN.left - MARGIN.right;
const toX = (value) => MARGIN.left + ((value - range[0]) / (range[1] - range[0])) * plotWidth();
const pointerX = (event) =>
  clamp(event.clientX - timeline.getBoundingClientRect().left, MARGIN.left, MARGIN.left + plotWidth());
const fromX = (x) => range[0] + ((x - MARGIN.left) / plotWidth()) * (range[1] - range[0]);
const distance = (index, value) => Math.abs(points[index][axis] - value);
const nearest = (value) => points.reduce((best, _, it) => (distance(it, value) <= distance(best, value) ? it : best), 0);

/** The smallest round step that is at least `rough`. */
function roundStep(rough, base) {
  const unit = base ** Math.floor(Math.log(Math.max(rough, 1)) / Math.log(base));
  return unit * [1, 2, 5, 10, 20, 50, 100, 200, 500, base].find((step) => step * unit >= rough);
}

function drawTimeline() {
  const first = Math.max(points.findLastIndex((point) => point[axis] < range[0]), 0);
  const beyond = points.findIndex((point) => point[axis] > range[1]);
  const shown = points.slice(first, beyond < 0 ? undefined : beyond + 1);
  // Memory that the process has beside its heap must not flatten the chart.
  const heap = Math.max(...shown.map((point) => sum(point.parts)), 1);
  const most = clamp(Math.max(...shown.map((point) => point.recorded ?? 0)), heap, heap * 1.5) * 1.02;
  const [bottom, right] = [timeline.clientHeight - MARGIN.bottom, MARGIN.left + plotWidth()];
  const toY = (value) => bottom - (value / most) * (bottom - MARGIN.top);
  const outline = (some, value) => some.map((point) => `${toX(point[axis])},${toY(value(point))}`);

  const grid = [];
  for (let tick = 0, step = roundStep(most / 5, 1024); tick <= most; tick += step) {
    grid.push(svg("line", { x1: MARGIN.left, x2: right, y1: toY(tick), y2: toY(tick) }));
    grid.push(svg("text", { x: MARGIN.left - 8, y: toY(tick) + 4, "text-anchor": "end" }, bytes(tick).replace(".0", "")));
  }
  const step = roundStep(((range[1] - range[0]) / Math.max(plotWidth(), 100)) * 90, 1000);
  for (let tick = Math.ceil(range[0] / step) * step; tick <= range[1]; tick += step) {
    grid.push(svg("text", { x: toX(tick), y: bottom + 18, "text-anchor": "middle" }, onAxis(tick, step)));
  }
  const areas = readouts.map(({ dataset }, part) => {
    const edge = (parts) => outline(shown, (point) => sum(point.parts.slice(0, parts)));
    return svg("polygon", { class: dataset.part, points: [...edge(part + 1), ...edge(part).reverse()].join(" ") });
  });
  const recorded = outline(shown.filter((point) => point.recorded), (point) => point.recorded).join(" ");
  const area = { x: MARGIN.left, y: MARGIN.top, width: Math.max(plotWidth(), 0), height: bottom - MARGIN.top };
  const mark = (index, attributes) => {
    const x = toX(points[index][axis]);
    const visibility = x >= MARGIN.left - 1 && x <= right + 1 ? "visible" : "hidden";
    return svg("g", { transform: `translate(${x})`, visibility }, ...attributes);
  };
  const rule = (name) => svg("line", { class: name, y1: MARGIN.top, y2: bottom });
  timeline.replaceChildren(
    svg("clipPath", { id: "plot" }, svg("rect", area)),
    ...grid,
    svg("g", { "clip-path": "url(#plot)" }, ...areas, svg("polyline", { class: "recorded", points: recorded })),
    mark(peak, [svg("text", { y: 13, "text-anchor": "middle" }, "peak")]),
    mark(chosen, [rule("chosen")]),
    fill(rule("hovered"), { visibility: "hidden" }, []),
    svg("rect", { ...area, class: "range", width: 0 }),
  );
  showReading(chosen);
  fill(timeline, { "aria-valuemax": last, "aria-valuenow": chosen, "aria-valuetext": byId("reading").innerText }, []);
}

function momentName(index) {
  const value = onAxis(points[index][axis], (range[1] - range[0]) / 200);
  return index === last ? "at the end" : index === peak ? "at the peak" : axis === "time" ? `at ${value}` : `after ${value} calls`;
}

function showReading(index) {
  const { parts, recorded } = points[index];
  byId("moment").textContent = momentName(index);
  byId("resident").textContent = bytes(sum(parts));
  readouts.forEach((readout, part) => (readout.textContent = bytes(parts[part])));
  byId("recorded").textContent = recorded ? bytes(recorded) : "n/a";
}

/** Shows `width` from `start`, as far as the trace allows. */
function setRange(start, width) {
  const end = whole()[1];
  width = clamp(width, Math.max(end / 1e5, 1), end);
  start = clamp(start, 0, end - width);
  range = [start, start + width];
  drawTimeline();
}

function zoom(factor) {
  const width = (range[1] - range[0]) * factor;
  setRange(points[chosen][axis] - width / 2, width);
}

function choose(index) {
  chosen = clamp(index, 0, last);
  const value = points[chosen][axis];
  if (value < range[0] || value > range[1]) zoom(1);
  else drawTimeline();
  drawFlame();
}

/** Calls the action that `keys` has for a key, and leaves all other keys to the browser. */
function onKeys(element, keys) {
  element.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(keys, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    if (keys[event.key](event) !== false) event.preventDefault();
  });
}

onKeys(timeline, {
  ArrowLeft: (event) => choose(chosen - (event.shiftKey ? 10 : 1)),
  ArrowRight: (event) => choose(chosen + (event.shiftKey ? 10 : 1)),
  Home: () => choose(0),
  End: () => choose(last),
  "+": () => zoom(0.5),
  "=": () => zoom(0.5),
  "-": () => zoom(2),
  0: () => zoom(Infinity),
});
timeline.onpointerdown = (event) => {
  if (event.button !== 0) return;
  dragStart = pointerX(event);
  timeline.setPointerCapture(event.pointerId);
};
timeline.onpointermove = (event) => {
  const x = pointerX(event);
  const index = nearest(fromX(x));
  const place = toX(points[index][axis]);
  fill(timeline.querySelector(".hovered"), { x1: place, x2: place, visibility: "visible" }, []);
  showReading(index);
  if (dragStart === null) return;
  fill(timeline.querySelector(".range"), { x: Math.min(x, dragStart), width: Math.abs(x - dragStart) }, []);
};
timeline.onpointerup = (event) => {
  if (dragStart === null) return;
  const [from, to] = [dragStart, pointerX(event)].sort((one, other) => one - other);
  dragStart = null;
  if (to - from < 5) choose(nearest(fromX(to)));
  else setRange(fromX(from), fromX(to) - fromX(from));
};
timeline.onpointerleave = timeline.onpointercancel = () => {
  dragStart = null;
  drawTimeline();
};
byId("to-peak").onclick = () => choose(peak);
byId("to-end").onclick = () => choose(last);
byId("zoom-in").onclick = () => zoom(0.5);
byId("zoom-out").onclick = () => zoom(2);
byId("zoom-all").onclick = () => zoom(Infinity);
byId("axis").hidden = axis === "calls";
byId("axis").onchange = (event) => {
  axis = event.target.value;
  zoom(Infinity);
  drawFlame();
};
byId("recorded").parentElement.hidden = !points.some((point) => point.recorded);
addEventListener("resize", drawTimeline);

// The flame graph

const flame = byId("flame");
const ROW_HEIGHT = 23;
const NARROWEST = 0.003;
/** The functions from the root down to the one that fills the width. It is kept from one moment to the next. */
let zoomPath = [];
/** What is drawn, by row and from the left. */
let boxes = [];
/** For each text, whether the search finds it. */
let matches = null;

/** Merges the stacks of the chosen moment by function. */
function callTree() {
  const { held } = points[chosen];
  const weight = byId("weight").value;
  const call = (text, caller) => ({ text, caller, live: 0, stranded: 0, callees: new Map() });
  const root = call(null, null);
  const calls = new Map([[-1, root]]);
  for (let at = 0; at < held.length; at += 3) {
    const unseen = [];
    let node = held[at];
    for (; !calls.has(node); node = nodeCallers[node]) unseen.push(node);
    let it = calls.get(node);
    for (node of unseen.reverse()) {
      const [text] = frames[nodeFrames[node]];
      if (!it.callees.has(text)) it.callees.set(text, call(text, it));
      calls.set(node, (it = it.callees.get(text)));
    }
    for (; it; it = it.caller) {
      if (weight !== "stranded") it.live += held[at + 1];
      if (weight !== "live") it.stranded += held[at + 2];
    }
  }
  return root;
}

function drawFlame() {
  const size = (call) => call.live + call.stranded;
  const root = callTree();
  const hadFocus = flame.contains(document.activeElement);
  let top = root;
  for (const text of zoomPath) {
    if (!top.callees.has(text) || !size(top.callees.get(text))) break;
    top = top.callees.get(text);
  }
  const describe = (call) =>
    `${texts[call.text] ?? "all"}: ${bytes(size(call))}, ${((100 * size(call)) / (size(root) || 1)).toFixed(1)}%` +
    (call.live && call.stranded ? ` (${bytes(call.live)} live, ${bytes(call.stranded)} stranded)` : "");
  boxes = [];
  const draw = (call, row, left, width, isOuter) => {
    const name = texts[call.text] ?? "all";
    const attributes = { tabindex: call === top ? 0 : -1, "aria-label": describe(call), title: describe(call) };
    const button = html("button", attributes, width > 0.12 ? `${name} · ${bytes(size(call))}` : width > 0.02 ? name : "");
    button.style.cssText = `top: ${row * ROW_HEIGHT}px; left: ${left * 100}%; width: ${width * 100}%;
      --split: ${(100 * call.live) / (size(call) || 1)}%`;
    button.classList.toggle("outer", isOuter);
    button.classList.toggle("match", Boolean(matches?.[call.text]));
    // Not on entering: a key that scrolls the page also brings another box under a pointer at rest.
    button.onfocus = button.onpointermove = () => (byId("flame-detail").textContent = describe(call));
    button.onclick = () => {
      zoomPath = [];
      for (let it = call; it.caller; it = it.caller) zoomPath.unshift(it.text);
      drawFlame();
    };
    boxes.push({ button, row, left, width });
  };

  // Callers that all the bytes pass through, such as the C library's start-up code, would only push the rest down.
  const onlyCallee = (call) => [...call.callees.values()].find((callee) => size(callee) === size(call));
  const isPassedOver = (call) => call !== top && call.caller && size(call) === size(root) && onlyCallee(call);
  const outer = [];
  for (let it = top.caller; it; it = it.caller) if (!isPassedOver(it)) outer.unshift(it);
  outer.forEach((call, row) => draw(call, row, 0, 1, true));
  const pending = [[top, outer.length, 0, 1]];
  for (const [call, row, left, width] of pending) {
    const isDrawn = !isPassedOver(call);
    if (isDrawn) draw(call, row, left, width, false);
    let offset = left;
    for (const callee of [...call.callees.values()].sort((one, other) => size(other) - size(one))) {
      const share = size(callee) / size(top);
      if (share >= NARROWEST) pending.push([callee, row + Number(isDrawn), offset, share]);
      offset += share;
    }
  }
  const canvas = html("div", { style: `height: ${(boxes.at(-1).row + 1) * ROW_HEIGHT}px` });
  boxes.forEach((box) => canvas.append(box.button));
  flame.replaceChildren(canvas);
  byId("flame-moment").textContent = momentName(chosen);
  byId("flame-detail").textContent = describe(top);
  if (hadFocus) flame.querySelector("[tabindex='0']").focus();
}

/** Moves the focus to the box that `pick` finds from the one that has it. */
function moveInFlame(pick) {
  const index = boxes.findIndex((box) => box.button === document.activeElement);
  const next = index >= 0 && pick(boxes[index], index);
  if (!next) return;
  [boxes[index].button.tabIndex, next.button.tabIndex] = [-1, 0];
  next.button.focus();
}
const overlapping = (box, row) =>
  boxes.find((it) => it.row === row && Math.min(it.left + it.width, box.left + box.width) - Math.max(it.left, box.left) > 1e-9);
onKeys(flame, {
  ArrowUp: () => moveInFlame((box) => overlapping(box, box.row - 1)),
  ArrowDown: () => moveInFlame((box) => overlapping(box, box.row + 1)),
  ArrowLeft: () => moveInFlame((box, index) => boxes[index - 1]?.row === box.row && boxes[index - 1]),
  ArrowRight: () => moveInFlame((box, index) => boxes[index + 1]?.row === box.row && boxes[index + 1]),
  Escape: () => {
    zoomPath = [];
    drawFlame();
  },
});
byId("weight").onchange = drawFlame;

// The table

const PAGE = 25;
const headings = [...document.querySelectorAll("[data-column]")];
const columns = headings.slice(1).map(({ dataset }, index) => [sites[dataset.column], index < 4 ? bytes : count]);
const lowerTexts = texts.map((text) => text.toLowerCase());
/** The indices of all sites in the chosen order, and of those that the search finds. */
let order = sites.node.map((_, index) => index);
let found = order;
let rowsShown = PAGE;

const figureCell = (value, format) => html("td", { class: value ? "figure" : "figure zero" }, value ? format(value) : "–");
const placeOf = ([, file, line]) => texts[file] + (line ? `:${line}` : "");

function siteRow(site) {
  const stack = stackOf(sites.node[site]);
  const named = Math.max(stack.findIndex(([text]) => text === sites.name[site]), 0);
  // The addresses of code without symbols would crowd out the names.
  const callers = stack.slice(named + 1).map(([text]) => texts[text]).filter((name) => !name.includes("+0x")).slice(0, 8);
  const place = [placeOf(stack[named]).split("/").at(-1), callers.length && `from ${callers.join(" < ")}`];
  const summary = html(
    "summary",
    {},
    html("code", {}, texts[sites.name[site]]),
    sites.grows[site] ? html("span", { class: "tag" }, "keeps growing") : "",
    html("span", { class: "place" }, place.filter(Boolean).join(", ")),
  );
  const line = (frame) => html("li", {}, html("code", {}, texts[frame[0]]), html("span", { class: "place" }, placeOf(frame)));
  const details = html("details", {}, summary);
  const open = () => details.append(html("ol", { class: "frames" }, ...stack.map(line)));
  details.addEventListener("toggle", open, { once: true });
  return html("tr", {}, html("td", {}, details), ...columns.map(([values, format]) => figureCell(values[site], format)));
}

function drawTable() {
  const table = byId("sites");
  table.tBodies[0].replaceChildren(...found.slice(0, rowsShown).map(siteRow));
  const [some, all] = [found, order].map((it) => it.length.toLocaleString("en"));
  const totals = columns.map(([values, format]) => figureCell(sum(found.map((site) => values[site])), format));
  const title = html("th", { role: "status" }, matches ? `${some} of ${all} match` : `All ${all}`);
  table.tFoot.replaceChildren(html("tr", {}, title, ...totals));
  byId("more").hidden = found.length <= rowsShown;
}

/** A site matches if any function or file of its stack does. */
function search() {
  const words = byId("search").value.trim().toLowerCase();
  matches = words ? lowerTexts.map((text) => text.includes(words)) : null;
  const nodeMatches = new Uint8Array(matches ? nodeFrames.length : 0);
  nodeMatches.forEach((_, node) => {
    const [text, file] = frames[nodeFrames[node]];
    nodeMatches[node] = matches[text] || matches[file] || (nodeCallers[node] >= 0 && nodeMatches[nodeCallers[node]]);
  });
  found = matches ? order.filter((site) => nodeMatches[sites.node[site]]) : order;
  rowsShown = PAGE;
  drawTable();
  drawFlame();
}

for (const button of headings) {
  button.onclick = () => {
    const [isName, before] = [button.dataset.column === "name", button.parentElement.ariaSort];
    const isAscending = before ? before === "descending" : isName;
    headings.forEach((other) => other.parentElement.removeAttribute("aria-sort"));
    button.parentElement.ariaSort = isAscending ? "ascending" : "descending";
    const keys = isName ? sites.name.map((text) => lowerTexts[text]) : sites[button.dataset.column];
    const sign = isAscending ? 1 : -1;
    order.sort((one, other) => sign * ((keys[one] > keys[other]) - (keys[one] < keys[other])));
    search();
  };
}
byId("search").oninput = search;
byId("more").onclick = () => {
  const firstNew = rowsShown;
  rowsShown += 4 * PAGE;
  drawTable();
  byId("sites").querySelectorAll("summary")[firstNew].focus();
};
onKeys(document, { "/": (event) => event.target !== byId("search") && byId("search").focus() });

drawTimeline();
search();
