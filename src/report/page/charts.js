// One function per kind of chart. Each draws a section into `box`, and may add controls to `heading`.

// In the order of dryfit::Category.
const CATEGORIES = [
  ["parameters", "#4c78c8"], ["buffers", "#9ec5ee"], ["gradients", "#e0739a"], ["optimizer", "#8e6cc4"],
  ["inputs", "#7cc47f"], ["activations", "#f2a13c"], ["temporaries", "#3fb3a8"], ["workspace", "#9aa3ae"],
].map(([name, color], index) => ({ name, color, index }));
// What lasts is at the bottom, so that the bands above it keep their shape.
const STACK = [0, 1, 3, 4, 7, 2, 5, 6].map((index) => CATEGORIES[index]);
const SERIES_COLORS = [0, 5, 6, 2, 3, 4, 7].map((index) => CATEGORIES[index].color);

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const sum = (values) => values.reduce((total, value) => total + value, 0);
const most = (values) => values.reduce((largest, value) => Math.max(largest, Math.abs(value)), 0);
// Plotly reads tags and %{...} in labels.
const plain = (text) => String(text).replace(/[&<>%]/g, (letter) => `&#${letter.charCodeAt(0)};`);
const tail = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);

function blend(color, base, strength) {
  const channel = (hex, at) => parseInt(hex.slice(at, at + 2), 16);
  return `rgb(${[1, 3, 5].map((at) => Math.round(strength * channel(color, at) + (1 - strength) * channel(base, at)))})`;
}

// An axis in the unit that suits its largest value. `of` converts a value to that unit.
function axis(unit, largest, settings = {}) {
  const bytes = [[GiB, " GiB"], [MiB, " MiB"], [KiB, " KiB"], [1, " B"]];
  const steps = { bytes, byteChange: bytes, seconds: [[1, " s"], [1e-3, " ms"], [1e-6, " µs"]] }[unit] ?? [[1, ""]];
  const [size, ticksuffix] = steps.find(([size]) => largest >= 2 * size) ?? steps.at(-1);
  const look = { gridcolor: theme("line"), zerolinecolor: theme("line"), tickcolor: theme("card"), ticks: "outside", automargin: true, exponentformat: "none" };
  return { of: (value) => value / size, layout: { ticksuffix, ...look, ...settings } };
}

function plot(box, traces, layout) {
  const look = {
    paper_bgcolor: theme("card"),
    plot_bgcolor: theme("card"),
    font: { family: getComputedStyle(document.body).fontFamily, color: theme("text"), size: 12 },
    hoverlabel: { align: "left", bgcolor: theme("card"), bordercolor: theme("muted"), font: { color: theme("text") } },
    margin: { l: 10, r: 10, t: 10, b: 30 },
  };
  box.style.height = `${layout.height}px`;
  const controls = { responsive: true, displaylogo: false, displayModeBar: false };
  return Plotly.react(box, traces, { ...look, ...layout }, controls);
}

function markLimit(chart, y, top, shapes, label) {
  if (chart.limit === null) return;
  const room = chart.limit - chart.context;
  const text = `limit: ${format.bytes(chart.limit)} less ${format.bytes(chart.context)} outside the allocator`;
  const place = { xref: "paper", x: 0, xanchor: "left", font: { color: theme("bad") } };
  const line = { color: theme("bad"), width: 1.5, dash: "dash" };
  if (room > top) {
    label(`↑ ${text}, above this chart`, { ...place, yref: "paper", y: 1, yanchor: "top" });
  } else {
    shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y.of(room), y1: y.of(room), line });
    label(text, { ...place, y: y.of(room), yanchor: "bottom", bgcolor: theme("card"), yshift: 2 });
  }
}

// The limit is in view unless it would leave the curves too flat to read.
function topOf(chart, highest) {
  const room = (chart.limit ?? 0) - chart.context;
  return 1.1 * (room < 3 * highest ? Math.max(room, highest) : highest);
}

function timelineMarks(chart, at, y, top) {
  const shapes = [];
  const annotations = [];
  const label = (text, place) => annotations.push({ text, showarrow: false, ...place });
  chart.phases.forEach((phase, index) => {
    const [x0, x1] = [at(phase), at(chart.phases[index + 1] ?? chart.end)];
    const band = { type: "rect", layer: "below", yref: "paper", y0: 0, y1: 1, line: { width: 0 } };
    if (index % 2) shapes.push({ ...band, x0, x1, fillcolor: theme("band") });
    if (x1 - x0 < 0.07 * at(chart.end)) return;
    label(phase[2], { x: (x0 + x1) / 2, yref: "paper", y: 1, yanchor: "bottom", font: { color: theme("muted") } });
  });
  markLimit(chart, y, top, shapes, label);
  const peak = chart.points[chart.peak];
  const [x, bytes] = [at(peak), sum(peak[5])];
  const arrow = { showarrow: true, arrowhead: 6, arrowcolor: theme("text"), ax: x > 0.5 * at(chart.end) ? -70 : 70, ay: -18 };
  label(`<b>peak ${format.bytes(bytes)}</b>`, { x, y: y.of(bytes), bgcolor: theme("card"), ...arrow });
  return { shapes, annotations };
}

// A point is [operation, seconds, where, phase, reserved bytes, bytes by category].
function timeline({ chart }, box, heading) {
  const points = [...chart.points, [...chart.end, ...chart.points.at(-1).slice(2)]];
  const top = topOf(chart, most(points.map((point) => point[4])));
  const y = axis("bytes", top);
  const tips = points.map(([, , where, phase, reserved, bytes]) => {
    const held = STACK.filter(({ index }) => bytes[index]).reverse();
    const parts = held.map(({ name, color, index }) => `<span style="color:${color}">■</span> ${name} ${format.bytes(bytes[index])}`);
    const total = `<b>${format.bytes(sum(bytes))}</b> allocated, ${format.bytes(reserved)} reserved`;
    return [`${phase}: ${plain(tail(where, 90))}`, total, ...parts].join("<br>");
  });

  function draw(byTime) {
    const title = { text: byTime ? "predicted time" : "operations", standoff: 6, font: { size: 12 } };
    const x = axis(byTime ? "seconds" : "count", chart.end[+byTime], { title, showgrid: false });
    const at = (point) => x.of(point[+byTime]);
    const steps = { x: points.map(at), mode: "lines" };
    const bands = STACK.filter(({ index }) => points.some((point) => point[5][index])).map(({ name, color, index }) => ({
      ...steps,
      name: `${name} ${format.bytes(points[chart.peak][5][index])}`,
      y: points.map((point) => y.of(point[5][index])),
      stackgroup: "allocated",
      fillcolor: color,
      line: { width: 0, shape: "hv" },
      hoverinfo: "skip",
    }));
    const line = { color: theme("muted"), width: 1.5, shape: "hv", dash: "dot" };
    const reserved = { ...steps, name: "reserved", y: points.map((point) => y.of(point[4])), line, text: tips, hoverinfo: "text" };
    buttons.forEach((button, index) => (button.ariaPressed = String(byTime === !index)));
    return plot(box, [...bands, reserved], {
      height: box.clientWidth < 700 ? 520 : 360,
      margin: { l: 10, r: 10, t: 26, b: 30 },
      hovermode: "x",
      hoverdistance: -1,
      legend: { title: { text: "at the peak" }, traceorder: "reversed", ...(box.clientWidth < 700 && { orientation: "h", y: -0.3 }) },
      xaxis: { ...x.layout, range: [0, at(chart.end)], showspikes: true, spikemode: "across", spikethickness: 1, spikecolor: theme("text") },
      yaxis: { ...y.layout, range: [0, y.of(top)], fixedrange: true },
      ...timelineMarks(chart, at, y, top),
    });
  }

  const buttons = ["by time", "by operation"].map((text, index) => element("button", { onclick: () => draw(!index) }, text));
  if (chart.timed) heading.append(...buttons);
  return draw(chart.timed && chart.end[1] > 0);
}

// A point is [step, seconds, phase, allocated bytes, reserved bytes].
function course({ chart }, box) {
  const top = topOf(chart, most(chart.points.map((point) => point[4])));
  const y = axis("bytes", top);
  const x = axis("count", chart.steps, { title: { text: "step", standoff: 6, font: { size: 12 } }, showgrid: false, zeroline: false });
  const tip = ([step, seconds, phase, allocated, reserved]) =>
    `${phase}, at step ${format.count(step)} (${format.seconds(seconds)})<br><b>${format.bytes(allocated)}</b> allocated, ${format.bytes(reserved)} reserved`;
  const series = (points, place) => ({ x: points.map(([step]) => step), y: points.map((point) => y.of(point[place])) });
  const phases = { "set-up": 7, training: 0, validation: 5, saving: 3, "after training": 6 };
  const traces = Object.entries(phases).flatMap(([name, index]) => {
    const own = chart.points.filter((point) => point[2] === name);
    const { color } = CATEGORIES[index];
    const look = name === "training" ? { mode: "lines", fill: "tozeroy", line: { color, shape: "hv" } } : { mode: "markers", marker: { color, size: 8 } };
    const title = `${name}, up to ${format.bytes(most(own.map((point) => point[3])))}`;
    return own.length ? [{ ...series(own, 3), ...look, name: title, text: own.map(tip), hoverinfo: "text", cliponaxis: false }] : [];
  });
  const line = { color: theme("muted"), width: 1.5, shape: "hv", dash: "dot" };
  traces.push({ ...series(chart.points, 4), name: "reserved", mode: "lines", line, hoverinfo: "skip" });
  const shapes = [];
  const annotations = [];
  const label = (text, place) => annotations.push({ text, showarrow: false, ...place });
  markLimit(chart, y, top, shapes, label);
  if (chart.refused !== null) {
    const arrow = { showarrow: true, arrowhead: 6, arrowcolor: theme("bad"), ax: -120, ay: 30, bgcolor: theme("card") };
    label(`<b>out of memory, asking for ${format.bytes(chart.refused)}</b>`, { x: chart.steps, y: y.of(chart.points.at(-1)[3]), ...arrow });
  }
  return plot(box, traces, {
    height: 340,
    margin: { l: 10, r: 20, t: 30, b: 30 },
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    xaxis: { ...x.layout, range: [0, chart.steps] },
    yaxis: { ...y.layout, range: [0, y.of(top)], fixedrange: true },
    shapes,
    annotations,
  });
}

// A node is [id, parent, label, detail, tensors, bytes by category].
function tree({ chart: { nodes } }, box) {
  const whole = sum(nodes[0][5]);
  const parents = new Set(nodes.map((node) => node[1]));
  const depths = new Map();
  nodes.forEach(([id, parent]) => depths.set(id, (depths.get(parent) ?? 0) + 1));
  const shownTo = (depth) => nodes.filter(([id]) => depths.get(id) <= depth).length;
  function color([id, , , , , bytes]) {
    const mostly = most(bytes) >= 0.75 * sum(bytes) && CATEGORIES[bytes.indexOf(most(bytes))].color;
    const strength = parents.has(id) ? Math.min(0.09 * depths.get(id), 0.55) : 0.75;
    return blend(mostly || "#8494ad", theme("card"), strength);
  }
  const tip = ([, , label, detail, tensors, bytes]) => {
    const parts = CATEGORIES.filter(({ index }) => bytes[index]).map(({ name, index }) => `${name} ${format.bytes(bytes[index])}`);
    const size = `${format.bytes(sum(bytes))} in ${format.count(tensors)} tensor${tensors === 1 ? "" : "s"}`;
    return [`<b>${plain(label)}</b>`, plain(detail), `${size}, ${format.share(sum(bytes) / whole)} of the peak`, ...parts].filter(Boolean).join("<br>");
  };
  const trace = {
    type: "treemap",
    ids: nodes.map(([id]) => `n${id}`),
    parents: nodes.map(([, parent]) => (parent === null ? "" : `n${parent}`)),
    labels: nodes.map((node) => `${plain(node[2])}  <b>${format.bytes(sum(node[5]))}</b>`),
    text: nodes.map((node) => `${plain(node[2]).replace(/: | (?=from )/g, "$&<br>")} <br><b>${format.bytes(sum(node[5]))}</b>`),
    values: nodes.map((node) => sum(node[5])),
    branchvalues: "total",
    hovertext: nodes.map(tip),
    hoverinfo: "text",
    textinfo: "text",
    textfont: { color: theme("text"), size: 11 },
    maxdepth: [7, 6, 5, 4].find((depth) => shownTo(depth) < 400) ?? 3,
    marker: { colors: nodes.map(color), line: { color: theme("card"), width: 1 }, pad: { t: 20, l: 3, r: 3, b: 3 } },
    tiling: { pad: 2 },
  };
  return plot(box, [trace], { height: 520, margin: { l: 0, r: 0, t: 28, b: 0 } });
}

// A chart's settings name columns by their keys. An empty column is not in the page, so its place is -1.
const placesOf = (chart, columns) =>
  Object.fromEntries(Object.entries(chart).map(([name, key]) => [name, columns.findIndex((column) => column.key === key)]));

function bars({ chart, columns, rows }, box) {
  const place = placesOf(chart, columns).values;
  const shown = rows.filter((row) => typeof row[place] === "number").slice(0, chart.most ?? 12);
  if (!shown.length) return;
  const { unit } = columns[place];
  const values = shown.map((row) => row[place]);
  const x = axis(unit, most(values), { fixedrange: true });
  const places = shown.map((_, index) => index);
  const colorOf = (value) => theme(unit !== "byteChange" ? "accent" : value > 0 ? "bad" : "good");
  const describe = (row) => row.map((value, index) => plain(formatCell(value, columns[index].unit)));
  const trace = {
    type: "bar",
    orientation: "h",
    x: values.map(x.of),
    y: places,
    marker: { color: values.map(colorOf) },
    text: values.map(format[unit]),
    textposition: "auto",
    textangle: 0,
    hovertext: shown.map((row) => describe(row).filter(Boolean).join("<br>")),
    hoverinfo: "text",
  };
  const names = { tickvals: places, ticktext: shown.map(([name]) => `${plain(tail(name, 42))} `) };
  const yaxis = { ...names, autorange: "reversed", automargin: true, fixedrange: true, zeroline: false };
  return plot(box, [trace], { height: 50 + 25 * shown.length, xaxis: x.layout, yaxis });
}

// `x` and `y` name columns; `series` and `label` may. `spread` is the column of y's error bars.
function scatter({ chart: settings, columns, rows }, box) {
  const chart = { ...placesOf(settings, columns), log: settings.log };
  const usable = rows.filter((row) => typeof row[chart.x] === "number" && typeof row[chart.y] === "number");
  if (!usable.length) return;
  const [x, y] = [chart.x, chart.y].map((index) => {
    const scale = chart.log ? { type: "log", minorloglabels: "complete" } : { rangemode: "tozero" };
    return axis(columns[index].unit, most(usable.map((row) => row[index])), { title: { text: columns[index].title, standoff: 12 }, ...scale });
  });
  const describe = (row) =>
    row.flatMap((value, index) => (value === null ? [] : plain(`${columns[index].title} ${formatCell(value, columns[index].unit)}`)));
  const traces = [...new Set(usable.map((row) => row[chart.series]))].map((name, number) => {
    const own = usable.filter((row) => row[chart.series] === name);
    const color = SERIES_COLORS[number % SERIES_COLORS.length];
    return {
      name: plain(name),
      mode: "label" in chart ? "markers+text" : "lines+markers",
      x: own.map((row) => x.of(row[chart.x])),
      y: own.map((row) => y.of(row[chart.y])),
      error_y: { array: own.map((row) => y.of(row[chart.spread] ?? 0)), visible: "spread" in chart, color, thickness: 1 },
      text: own.map((row) => ` ${plain(row[chart.label] ?? "")} `),
      textposition: own.map((_, index) => (chart.log ? ["top center", "bottom center"] : ["middle right", "middle left"])[index % 2]),
      cliponaxis: false,
      marker: { color, size: 10 },
      hovertext: own.map((row) => describe(row).join("<br>")),
      hoverinfo: "text",
    };
  });
  const legend = { orientation: "h", y: 1, yanchor: "bottom" };
  return plot(box, traces, { height: 400, margin: { l: 10, r: 70, t: 30, b: 30 }, showlegend: "series" in chart, legend, xaxis: x.layout, yaxis: y.layout });
}

// A lane is [name, bars], and a bar is [start, end, phase].
function lanes({ chart }, box) {
  const x = axis("seconds", chart.seconds);
  const phases = { setup: 7, forward: 5, backward: 0, optimizer: 3 };
  const all = chart.lanes.flatMap(([name, bars], place) => bars.map(([start, end, phase]) => ({ name, place, start, end, phase })));
  const traces = Object.entries(phases).map(([phase, color]) => {
    const own = all.filter((bar) => bar.phase === phase);
    return {
      type: "bar",
      orientation: "h",
      name: phase,
      base: own.map((bar) => x.of(bar.start)),
      x: own.map((bar) => x.of(bar.end - bar.start)),
      y: own.map((bar) => bar.place),
      width: 0.7,
      marker: { color: CATEGORIES[color].color },
      hovertext: own.map((bar) => `${bar.name}: ${phase}, ${format.seconds(bar.end - bar.start)}`),
      hoverinfo: "text",
    };
  });
  const names = { tickvals: chart.lanes.map((_, place) => place), ticktext: chart.lanes.map(([name]) => `${name} `) };
  return plot(box, traces.filter((trace) => trace.x.length), {
    height: 80 + 28 * chart.lanes.length,
    barmode: "overlay",
    margin: { l: 10, r: 10, t: 30, b: 30 },
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    xaxis: { ...x.layout, range: [0, x.of(chart.seconds)] },
    yaxis: { ...names, range: [chart.lanes.length - 0.5, -0.5], automargin: true, fixedrange: true, zeroline: false },
  });
}

const charts = { timeline, course, tree, bars, scatter, lanes };
