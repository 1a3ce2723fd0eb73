"use strict";
// Whatever comes from the model enters the page through append() or textContent, and so as text.

const profile = JSON.parse(document.getElementById("data").textContent);
const FRAME = { left: 56, right: 606, top: 22, bottom: 300 };
const marks = [];

const byId = (id) => document.getElementById(id);
const fixed = (value, scale, digits) => (value === null ? "–" : (value * scale).toFixed(digits));
const percent = (value, digits) => (value === null ? "–" : `${(value * 100).toFixed(digits)}%`);
const brief = (value) => String(Number(value.toPrecision(3)));
const excess = (row) => (row.floor_seconds === null ? null : row.seconds - row.floor_seconds);

function bytes(count) {
  const [unit, size] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, x]) => count >= x) ?? ["B", 1];
  return `${brief(count / size)} ${unit}`;
}

function add(parent, tag, attributes = {}, ...children) {
  const node = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return parent.appendChild(node);
}

/** Makes an element stand for a kernel: a click chooses it, and it shows whether it is chosen. */
function standFor(node, name) {
  marks.push([node, name]);
  node.addEventListener("click", () => choose(name));
  return node;
}

function choose(name) {
  for (const [node, own] of marks) node.classList.toggle("chosen", own === name);
  const kernel = profile.kernels.find((row) => row.name === name);
  const pane = byId("kernel");
  pane.replaceChildren();
  add(pane, "h2", {}, name);
  const facts = [
    `writes ${kernel.writes.join(", ")}`,
    kernel.operations !== null && `${brief(kernel.operations / 1e6)} million operations`,
    bytes(kernel.bytes),
    kernel.bound && `${kernel.bound}-bound`,
    !kernel.parallel && "on one thread",
  ];
  add(pane, "p", { class: "note" }, facts.filter(Boolean).join(" · "));
  const section = (title, open) => {
    const details = add(pane, "details", open ? { open: "" } : {});
    add(details, "summary", {}, title);
    return details;
  };
  const list = add(section(`ONNX nodes (${kernel.nodes.length})`, true), "ul");
  for (const node of kernel.nodes) add(list, "li", {}, node);
  Object.entries(profile.listings[name] ?? {}).forEach(([title, text], index) => {
    add(section(title, index === 0), "pre", {}, text);
  });
}

function showHeader() {
  const { total, roofline } = profile;
  document.title = `${profile.title}: profile`;
  byId("title").textContent = profile.title;
  const where = profile.gpu || `${profile.threads} thread${profile.threads === 1 ? "" : "s"}`;
  const how = profile.simulated ? "simulated, so there are no times" : `medians of ${profile.runs} runs`;
  byId("setting").textContent = `${profile.target} · ${where} · ${how}`;
  const figures = [
    ["Time in kernels", `${fixed(total.seconds, 1e3, 3)} ms`],
    ["Floor", `${fixed(total.floor_seconds, 1e3, 3)} ms`],
    ["Of the roofline", percent(total.of_roofline, 0)],
    ["GFLOP/s", fixed(total.operations_per_second, 1e-9, 1)],
    ["Kernels", `${profile.kernels.length} in ${total.calls} calls`],
    ["Arena", bytes(profile.arena_bytes)],
    ["Memory touched", bytes(profile.footprint_bytes)],
  ];
  for (const [name, value] of figures.filter(([, text]) => !text.startsWith("–"))) {
    const figure = add(byId("figures"), "div");
    add(figure, "dt", {}, name);
    add(figure, "dd", {}, value);
  }
}

/** An axis from one pixel to another: `at` places a value, and `ticks` are the values to label. */
function linearAxis(most, from, to) {
  const power = 10 ** Math.floor(Math.log10(most / 6));
  const step = power * [1, 2, 5, 10].find((factor) => most / (power * factor) <= 8);
  const ticks = Array.from({ length: Math.floor(most / step) + 1 }, (_, n) => n * step);
  return { ticks, at: (value) => from + ((to - from) * value) / most };
}

function logAxis(values, from, to) {
  const low = Math.floor(Math.log10(Math.min(...values) / 1.5));
  const high = Math.log10(Math.max(...values) * 2);
  const ticks = Array.from({ length: Math.floor(high) - low + 1 }, (_, n) => 10 ** (low + n));
  return { ticks, at: (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low) };
}

function drawAxes(svg, x, xTitle, y, yTitle, yLabel) {
  const { left, right, top, bottom } = FRAME;
  for (const tick of x.ticks) {
    add(svg, "line", { class: "grid", x1: x.at(tick), x2: x.at(tick), y1: top, y2: bottom });
    add(svg, "text", { x: x.at(tick), y: bottom + 15, "text-anchor": "middle" }, brief(tick));
  }
  for (const tick of y.ticks) {
    add(svg, "line", { class: "grid", x1: left, x2: right, y1: y.at(tick), y2: y.at(tick) });
    add(svg, "text", { x: left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, yLabel(tick));
  }
  add(svg, "text", { x: (left + right) / 2, y: bottom + 33, "text-anchor": "middle" }, xTitle);
  add(svg, "text", { x: 0, y: top - 11 }, yTitle);
}

function drawRoofline() {
  const svg = byId("roofline");
  const kernels = profile.kernels.filter((row) => row.operations_per_second && row.bytes);
  if (!profile.roofline || !kernels.length) {
    byId("roofline-note").textContent = profile.roofline
      ? "No kernel has arithmetic to plot."
      : "The roofline was not measured.";
    return svg.remove();
  }
  const peaks = Object.entries(profile.roofline.peaks).map(([kind, rate]) => [kind, rate / 1e9]);
  const rates = profile.roofline.bandwidths.map(([, rate]) => rate / 1e9);
  const [cache, memory] = [Math.max(...rates), rates.at(-1)];
  const top = Math.max(...peaks.map(([, rate]) => rate));
  const intensity = (row) => row.operations / row.bytes;
  const speed = (row) => row.operations_per_second / 1e9;
  const x = logAxis([...kernels.map(intensity), top / cache / 2, (4 * top) / memory], FRAME.left, FRAME.right);
  const y = logAxis([...kernels.map(speed), top / 10, top], FRAME.bottom, FRAME.top);
  drawAxes(svg, x, "operations per byte", y, "GFLOP/s", brief);

  const line = (kind, x1, y1, x2, y2) => add(svg, "line", { class: `roof ${kind}`, x1, y1, x2, y2 });
  for (const [rate, kind] of [[cache, ""], [memory, "lower"]]) {
    const start = Math.max(x.ticks[0], y.ticks[0] / rate);
    line(kind, x.at(start), y.at(start * rate), x.at(top / rate), y.at(top));
  }
  for (const [, rate] of peaks) {
    const start = x.at(Math.max(x.ticks[0], rate / cache));
    line(rate === top ? "" : "lower", start, y.at(rate), FRAME.right, y.at(rate));
  }
  const legend = [
    ["compute", "● compute-bound"],
    ["memory", "● memory-bound"],
    ...peaks.map(([kind, rate]) => ["", `${rate === top ? "―" : "╌"} ${kind}, ${brief(rate)} GFLOP/s`]),
    ["", `― cache, ${brief(cache)} GB/s`],
    ["", `╌ memory, ${brief(memory)} GB/s`],
  ];
  legend.forEach(([kind, text], n) => {
    add(svg, "text", { class: kind, x: FRAME.right - 150, y: FRAME.bottom + 15 * (n - legend.length) }, text);
  });
  for (const row of kernels) {
    const place = { cx: x.at(intensity(row)), cy: y.at(speed(row)), r: Math.max(3, 26 * Math.sqrt(row.share)) };
    const circle = standFor(add(svg, "circle", { class: `mark ${row.bound}`, ...place }), row.name);
    add(circle, "title", {}, `${row.name}: ${percent(row.share, 1)} of the time, ${brief(speed(row))} GFLOP/s`);
  }
}

function drawArena() {
  const svg = byId("arena");
  if (!profile.arena.length) {
    svg.previousElementSibling.textContent = "No tensor lies between the inputs and the outputs.";
    return svg.remove();
  }
  const timed = Boolean(profile.total.seconds);
  const starts = [0];
  for (const call of profile.calls) starts.push(starts.at(-1) + (timed ? call.seconds * 1e3 : 1));
  const x = linearAxis(starts.at(-1), FRAME.left, FRAME.right);
  const y = linearAxis(profile.arena_bytes, FRAME.bottom, FRAME.top);
  drawAxes(svg, x, timed ? "milliseconds" : "calls", y, "offset", bytes);
  for (const { offset, size, first, last } of profile.arena) {
    const { name, bound } = profile.calls[first];
    const [left, top] = [x.at(starts[first]), y.at(offset + size)];
    const place = { x: left, y: top, width: x.at(starts[last + 1]) - left, height: y.at(offset) - top };
    const box = standFor(add(svg, "rect", { class: `mark ${bound ?? ""}`, ...place }), name);
    add(box, "title", {}, `${bytes(size)} from ${name}`);
  }
}

function showTable() {
  const columns = [
    ["Kernel", (row) => row.name, (name) => name],
    ["Calls", (row) => row.calls, String],
    ["ms", (row) => row.seconds, (value) => fixed(value, 1e3, 3)],
    ["Share", (row) => row.share, (value) => percent(value, 1)],
    ["GFLOP/s", (row) => row.operations_per_second, (value) => fixed(value, 1e-9, 1)],
    ["GB/s", (row) => row.bytes_per_second, (value) => fixed(value, 1e-9, 1)],
    ["Of roof", (row) => row.of_roofline, (value) => percent(value, 0)],
    ["Over, ms", excess, (value) => fixed(value, 1e3, 3)],
  ];
  const { tHead, tBodies: [body] } = byId("kernels");
  const rows = profile.kernels.map((row) => {
    const line = standFor(add(body, "tr", { tabindex: 0 }), row.name);
    line.addEventListener("keydown", (event) => event.key === "Enter" && choose(row.name));
    for (const [, value, text] of columns) add(line, "td", {}, text(value(row)));
    return [row, line];
  });
  const head = add(tHead, "tr");
  for (const [title, value] of columns) {
    const cell = add(head, "th", title === "ms" ? { "aria-sort": "descending" } : {});
    add(cell, "button", {}, title).addEventListener("click", () => {
      const before = cell.getAttribute("aria-sort");
      const rising = before ? before === "descending" : title === "Kernel";
      for (const other of head.children) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", rising ? "ascending" : "descending");
      rows.sort(([a], [b]) => ((value(a) > value(b)) - (value(a) < value(b))) * (rising ? 1 : -1));
      for (const [, line] of rows) body.append(line);
    });
  }
}

showHeader();
drawRoofline();
drawArena();
showTable();
if (profile.kernels.length) choose(profile.kernels[0].name);
