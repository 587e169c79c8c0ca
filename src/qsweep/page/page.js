// The script of a study's page. The address holds the view, and `render` draws what it says.
// Users' text is only ever added as text nodes, or is passed through `literal` for Plotly.

// ---- The study's data, as study_page.py packs them

const byId = (id) => document.getElementById(id);

function decompress(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let k = 0; k < text.length; k++) bytes[k] = text.charCodeAt(k);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

/** Rebuild one array of packed_arrays.py. */
function unpack(packed, [className, length, start, isCurve]) {
  const array = new globalThis[className](length);
  const bytes = new Uint8Array(array.buffer), size = array.BYTES_PER_ELEMENT;
  for (let byte = 0; byte < size; byte++) {
    for (let k = 0; k < length; k++) bytes[k * size + byte] = packed[start + byte * length + k];
  }
  if (!isCurve) return array;
  const bits = new Uint32Array(length);
  for (let k = 0, sum = 0; k < length; k++) {
    sum = (sum + ((array[k] >> 1) ^ -(array[k] & 1))) & 0xffff;
    bits[k] = sum << 16;
  }
  return new Float32Array(bits.buffer);
}

const study = await decompress("packed-study").json();
const packed = new Uint8Array(await decompress("packed-arrays").arrayBuffer());
const data = Object.fromEntries(
  Object.entries(study.arrays).map(([name, place]) => [name, unpack(packed, place)]),
);
document.head.append(make("script", {}, await decompress("packed-plotly").text()));

/** The indices that belong to item k, in an array that says where each item's indices begin. */
const span = (from, k) => Array.from({ length: from[k + 1] - from[k] }, (_, j) => from[k] + j);
study.groups.forEach((group, k) => group.cells = span(data["cells from"], k));

// ---- Small helpers

const COLOURS = {
  recovered: "#0173b2",
  overfit: "#de8f05",
  stalled: "#029e73",
  oscillating: "#cc78bc",
  diverged: "#d50000",
  unfinished: "#777777",
  error: "#000000",
};
const SHADINGS = {
  recovered: "share that recover",
  loss_median: "median final loss",
  mse_mean: "mean mse",
};
const PLOT_OPTIONS = { responsive: true, displayModeBar: false };

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const literal = (text) => text.replace(/[&<>$]/g, (character) => `&#${character.charCodeAt(0)};`);
const distinct = (values) => [...new Set(values)];
const ratio = (group, n) => n / group.d ** (study.inD2 ? 2 : 1);
const nearest = (items, distance) =>
  items.reduce((best, item) => distance(item) < distance(best) ? item : best, items[0]);

function digits(value, count = 6) {
  const rounded = Number(value.toPrecision(count)), size = Math.abs(rounded);
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

/** Order numbers by size, even if they are written as text. Leave other texts as they are. */
function ordered(items, label = (item) => item) {
  const numeric = items.every((item) => isFinite(label(item)));
  return numeric ? items.toSorted((a, b) => label(a) - label(b)) : items;
}

function describe(group) {
  const named = (name, k) => (name === "name" ? "" : `${name} = `) + group.labels[k];
  return study.settings.map(named).join(", ");
}

// ---- The view

/** Return the groups that differ from `group` only in one setting, and in what follows from it. */
function neighbours(group, across) {
  const count = (...settings) =>
    distinct(study.groups.map((other) => settings.map((k) => other.labels[k]).join("\n"))).length;
  const fixed = [...study.settings.keys()].filter((k) => count(across, k) > count(across));
  const alike = (other) => fixed.every((k) => other.labels[k] === group.labels[k]);
  return ordered(study.groups.filter(alike), (other) => other.labels[across]);
}

/** Read the view from the address. Whatever the address lacks, or has wrong, gets a default. */
function currentView() {
  const asked = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const find = (key) => study.groups.find((group) => group.key === key);
  const group = find(asked.group) ?? find(study.firstView.group);
  const setting = study.settings.includes(asked.across) ? asked.across : study.firstView.across;
  const across = study.settings.indexOf(setting), shown = neighbours(group, across);
  const n = Number(asked.n) || (group.alpha ?? 0) * group.d;
  const cell = nearest(group.cells, (cell) => Math.abs(data.n[cell] - n));
  const runs = cell === undefined ? [] : span(data["runs from"], cell);
  const run = runs.find((run) => String(data.seed[run]) === asked.seed);
  const recovers = shown.some((other) => other.cells.some((cell) => data.recovered[cell] > 0));
  const usual = recovers ? "recovered" : study.inD2 ? "mse_mean" : "loss_median";
  const shading = Object.hasOwn(SHADINGS, asked.colour) ? asked.colour : usual;
  return { group, across, shown, cell, runs, run, shading, sort: asked.sort ?? "" };
}

function change(values) {
  const address = new URLSearchParams(location.hash.slice(1));
  for (const [key, value] of Object.entries(values)) {
    if (value === undefined) address.delete(key);
    else address.set(key, value);
  }
  location.hash = address;
}

const openCell = (group, n) => change({ group: group.key, n, seed: undefined });
const openRun = ({ group, cell }, run) =>
  change({ group: group.key, n: data.n[cell], seed: data.seed[run] });

/** Open another group's cell at about the same sample ratio. */
function openBeside({ group, cell }, other) {
  const n = ratio(group, data.n[cell]) / ratio(other, 1);
  openCell(other, data.n[nearest(other.cells, (cell) => Math.abs(data.n[cell] - n))]);
}

// ---- The menus and the diagram

function drawMenus(view) {
  const { group, cell } = view, menus = [];
  const menu = (title, values, value, choose, label = String) => {
    const options = values.map((one) => new Option(label(one), one, false, one === value));
    const select = make("select", { id: `menu-${title}` }, ...options);
    select.onchange = () => choose(values[select.selectedIndex]);
    if (values.length > 1) menus.push(make("label", {}, `${title} `, select));
  };
  const valuesOf = (k) => ordered(distinct(study.groups.map((other) => other.labels[k])));
  const varying = study.settings.filter((_, k) => valuesOf(k).length > 1);
  menu("horizontal axis", varying, study.settings[view.across], (across) => change({ across }));
  const shadings = Object.keys(SHADINGS);
  menu("colour by", shadings, view.shading, (colour) => change({ colour }), (x) => SHADINGS[x]);
  study.settings.forEach((name, k) => {
    menu(name, valuesOf(k), group.labels[k], (value) => {
      const differences = (other) => other.labels.filter((x, j) => x !== group.labels[j]).length;
      const having = study.groups.filter((other) => other.labels[k] === value);
      openBeside(view, nearest(having, differences));
    });
  });
  menu("n", group.cells.map((cell) => data.n[cell]), data.n[cell], (n) => openCell(group, n));
  byId("menus").replaceChildren(...menus);
}

/** Return a tile for each cell of the shown groups, which reaches halfway to its neighbours. */
function tilesOf({ shown }) {
  const between = (a, b) => study.logarithmic ? Math.sqrt(a * b) : (a + b) / 2;
  const beyond = (a, b) => study.logarithmic ? a * a / b : 2 * a - b;
  return shown.flatMap((group, x) => {
    const sizes = group.cells.map((cell) => ratio(group, data.n[cell]));
    return group.cells.map((cell, k) => {
      const next = sizes[k + 1] ?? beyond(sizes[k], sizes[k - 1] ?? 0.9 * sizes[k]);
      const low = between(sizes[k - 1] ?? beyond(sizes[k], next), sizes[k]);
      return { group, cell, x, low: Math.max(low, 0), high: between(sizes[k], next) };
    });
  });
}

function thresholdMarks({ shown }, field, name, marker) {
  const scaled = (group, field) => group[field] && ratio(group, group[field] * group.d);
  const y = shown.map((group) => scaled(group, field));
  const reach = (end) => shown.map((group, k) => Math.abs((scaled(group, end) ?? y[k]) - y[k]));
  const bars = { array: reach("high"), arrayminus: reach("low"), visible: field === "alpha" };
  const visible = y.some((value) => value !== null);
  return { name, y, marker, visible, mode: "markers", hoverinfo: "skip", error_y: bars };
}

function drawDiagram(view) {
  const { shown, shading, across } = view, tiles = tilesOf(view), isShare = shading === "recovered";
  const columns = shown.map((group, x) => {
    const own = tiles.filter((tile) => tile.group === group);
    const values = own.map((tile) => data[shading][tile.cell]);
    const hover = (value, k) =>
      literal(`${describe(group)}, n = ${data.n[own[k].cell]}`) +
      `<br>${SHADINGS[shading]}: ${isNaN(value) ? "none" : digits(value, 3)}`;
    return {
      type: "heatmap",
      x: [x - 0.48, x + 0.48],
      y: [own[0]?.low, ...own.map((tile) => tile.high)],
      z: values.map((value) => [isShare ? value : Math.log10(value)]),
      text: values.map((value, k) => [hover(value, k)]),
      hoverinfo: "text",
      coloraxis: "coloraxis",
      ygap: 0.5,
    };
  });
  const title = { text: (isShare ? "" : "log₁₀ of the ") + SHADINGS[shading], side: "right" };
  const scale = isShare
    ? { cmin: 0, cmax: 1, colorscale: [[0, "#e6c9a0"], [0.5, "#d5e3ea"], [1, "#4f9bd1"]] }
    : { colorscale: "Viridis", reversescale: true };
  const marks = [
    ["predicted", "predicted", { symbol: "line-ew-open", color: "#1b2a78", size: 22 }],
    ["certified", "certified", { symbol: "diamond-open", color: "black", size: 9 }],
    ["least", "least trace", { symbol: "square-open", color: "purple", size: 8 }],
    ["alpha", "measured threshold, with its interval", { color: "#d55e00", size: 7 }],
  ].map((mark) => thresholdMarks(view, ...mark));
  Plotly.react("diagram", [...columns, ...marks], {
    coloraxis: { ...scale, colorbar: { thickness: 12, title } },
    margin: { l: 55, r: 10, t: 25, b: 40 },
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    showlegend: true,
    hovermode: "closest",
    shapes: outlineOf(view),
    uirevision: shown.map((group) => group.key).join(),
    xaxis: {
      title: { text: literal(study.settings[across]) },
      tickvals: [...shown.keys()],
      ticktext: shown.map((group) => literal(group.labels[across])),
      range: [-0.5, shown.length - 0.5],
      automargin: true,
      fixedrange: true,
      zeroline: false,
      showgrid: false,
    },
    yaxis: {
      title: { text: study.inD2 ? "samples, n/d²" : "samples per dimension, α = n/d" },
      type: study.logarithmic ? "log" : "linear",
      showgrid: false,
    },
  }, PLOT_OPTIONS);
  onClick(
    "diagram",
    ({ curveNumber: x, pointIndex: [k] }) => openCell(shown[x], data.n[shown[x].cells[k]]),
  );
}

function outlineOf(view) {
  return tilesOf(view).filter((tile) => tile.cell === view.cell).map(({ x, low, high }) => (
    { type: "rect", x0: x - 0.48, x1: x + 0.48, y0: low, y1: high, line: { color: "black" } }
  ));
}

function onClick(id, handle) {
  byId(id).removeAllListeners("plotly_click");
  byId(id).on("plotly_click", (event) => handle(event.points[0]));
}

function moveByKey(event) {
  const view = currentView(), { group, shown, cell } = view;
  const beside = shown[shown.indexOf(group) + { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
  const next = cell + { ArrowDown: -1, ArrowUp: 1 }[event.key];
  if (beside) openBeside(view, beside);
  if (group.cells.includes(next)) openCell(group, data.n[next]);
  if (event.key.startsWith("Arrow")) event.preventDefault();
}

// ---- One cell, and one run

/** Return one Plotly trace with the curves of several runs, parted by gaps. */
function curvesOf(runs, { table, curves }, line) {
  const x = [], y = [], customdata = [];
  for (const run of runs) {
    const samples = span(data[`${table} from`], run), rate = data["run learning_rate"][run];
    for (const name of curves) {
      x.push(...samples.map((k) => data[`${table} steps`][k] * rate), null);
      y.push(...samples.map((k) => data[name][k]), null);
      customdata.push(...samples.map(() => run), run);
    }
  }
  const mode = x.length < 6 * runs.length * curves.length ? "lines+markers" : "lines";
  return { x, y, customdata, line, mode, hoverinfo: "x+y" };
}

/** Return an axis for the numbers of some traces, which is logarithmic if they span decades. */
function axisFor(title, numbers) {
  const finite = numbers.filter(Number.isFinite);
  const top = finite.reduce((a, b) => Math.max(a, b), 0);
  const positive = finite.every((value) => value > -1e-12 * top) && !title.includes("overlap");
  const wide = positive && finite.some((value) => value > 0 && value < top / 300);
  const look = { automargin: true, exponentformat: "power", nticks: 6, minorloglabels: "none" };
  return { title: { text: literal(title), standoff: 4 }, type: wide ? "log" : "linear", ...look };
}

function drawCell(view) {
  const { group, cell, runs, run: chosen } = view, n = data.n[cell];
  byId("cell").hidden = cell === undefined;
  if (cell === undefined) return;
  const size = `n = ${n} (${study.inD2 ? "n/d²" : "α"} = ${digits(ratio(group, n), 3)})`;
  byId("cell-title").textContent = `${describe(group)}, ${size}`;
  const endings = study.endings.map((name, k) => ({
    name,
    count: data[`count ${name}`][cell],
    listed: runs.filter((run) => data.ending[run] === k),
  })).filter((ending) => ending.count);

  const hasCurves = ({ table, curves }) =>
    runs.some((run) => span(data[`${table} from`], run).some((k) => !isNaN(data[curves[0]][k])));
  const panels = study.panels.filter(hasCurves), rows = Math.ceil(panels.length / 2) || 1;
  const layout = {
    grid: { rows, columns: 2, pattern: "independent", xgap: 0.25, ygap: 0.25 },
    height: rows === 1 ? 290 : 220 * rows,
    margin: { l: 50, r: 5, t: 5, b: 40 },
    showlegend: false,
    hovermode: "closest",
  };
  const traces = panels.flatMap((panel, k) => {
    const opacity = chosen === undefined ? 0.6 : 0.25, suffix = k ? k + 1 : "";
    const own = endings.map(({ name, listed }) => (
      { ...curvesOf(listed, panel, { color: COLOURS[name], width: 1 }), opacity }
    ));
    if (chosen !== undefined) own.push(curvesOf([chosen], panel, { color: "black", width: 2 }));
    const clock = group.timed ? "time" : "iterations";
    layout[`xaxis${suffix}`] = axisFor(clock, own.flatMap((trace) => trace.x));
    layout[`yaxis${suffix}`] = axisFor(panel.name, own.flatMap((trace) => trace.y));
    return own.map((trace) => ({ ...trace, xaxis: `x${suffix}`, yaxis: `y${suffix}` }));
  });
  byId("curves").style.height = `${layout.height}px`;
  Plotly.react("curves", traces, layout, PLOT_OPTIONS);
  onClick("curves", (point) => openRun(view, point.customdata));

  const button = (run) =>
    make("button", {
      id: `seed-${data.seed[run]}`,
      ariaLabel: `seed ${data.seed[run]}`,
      ariaPressed: String(run === chosen),
      onclick: () => openRun(view, run),
    }, String(data.seed[run]));
  byId("seeds").replaceChildren(...endings.flatMap(({ name, count, listed }) => {
    const part = listed.length < count ? `The page has ${listed.length} of them. ` : "";
    const style = `--colour: ${COLOURS[name]}`;
    return [
      make("p", { style }, make("b", {}, `${count} ${name}. `), `${part}Choose a seed:`),
      make("div", { style }, ...listed.map(button)),
    ];
  }));
}

function drawRun({ group, cell, run }) {
  byId("run").hidden = run === undefined;
  if (run === undefined) return;
  const seed = data.seed[run], n = data.n[cell], error = study.errors[data.error[run]];
  const ending = error ? `stopped by an error: ${error}` : study.endings[data.ending[run]];
  byId("run-title").textContent = `Seed ${seed} at n = ${n}: ${ending}`;
  const entry = (name, text) => make("div", {}, make("dt", {}, name), make("dd", {}, text));
  byId("numbers").replaceChildren(
    ...study.numbers.filter((name) => !isNaN(data[`run ${name}`][run]))
      .map((name) => entry(name, digits(data[`run ${name}`][run]))),
    entry("global minimum", ["no", "yes"][data.optimal[run]] ?? "unknown"),
  );
  const verdict = ["is not", "is"][data.unique[run]], least = data.n_unique[run];
  byId("certificate").textContent = verdict
    ? `Certificate: the teacher ${verdict} the only fit to these data.` +
      (isNaN(least) ? "" : ` For this seed, it is from n = ${least} on.`)
    : "This run has no certificate.";
  byId("command").textContent =
    `qsweep rerun ${group.key} --n ${n} --seed ${seed} --results ${study.folder}`;
  byId("settings").textContent = group.settings;
}

// ---- The table of thresholds

/** Return the table's row numbers in order of the column `sort`, or in reverse for -`sort`. */
function sortedRows(sort) {
  const { columns, values } = study.thresholds, sign = sort.startsWith("-") ? -1 : 1;
  const column = values.map((row) => row[columns.indexOf(sort.replace(/^-/, ""))] ?? null);
  const compare = (a, b) => a - b || String(a).localeCompare(b, "en", { numeric: true });
  return [...column.keys()].sort((j, k) =>
    (column[j] === null) - (column[k] === null) || sign * compare(column[j], column[k])
  );
}

function drawTable(sort) {
  const { columns, texts, notes } = study.thresholds;
  const heading = (name) => {
    const onclick = () => change({ sort: sort === name ? `-${name}` : name });
    const ariaSort = sort === name ? "ascending" : sort === `-${name}` ? "descending" : "none";
    return make("th", { ariaSort }, make("button", { id: `sort-${name}`, onclick }, name));
  };
  const row = (k) => make("tr", {}, ...texts[k].map((text) => make("td", {}, text)));
  document.querySelector("thead").replaceChildren(make("tr", {}, ...columns.map(heading)));
  document.querySelector("tbody").replaceChildren(...sortedRows(sort).map(row));
  byId("notes").textContent = notes.join("\n");
}

function save(format, download) {
  const { head, rows, tail } = study.thresholds.files[format];
  const lines = [head, ...sortedRows(currentView().sort).map((k) => rows[k]), tail];
  const text = lines.join("\n").trimEnd() + "\n";
  make("a", { download, href: URL.createObjectURL(new Blob([text])) }).click();
}

// ---- Start

let drawn = {};

function render() {
  const view = currentView(), focused = document.activeElement.id;
  const changed = (...parts) => parts.some((part) => view[part] !== drawn[part]);
  if (changed("group", "cell", "across", "shading")) drawMenus(view);
  if (changed("across", "shading") || !drawn.shown.includes(view.group)) drawDiagram(view);
  else if (changed("cell")) Plotly.relayout("diagram", { shapes: outlineOf(view) });
  if (changed("group", "cell", "run")) {
    drawCell(view);
    drawRun(view);
  }
  if (changed("sort")) drawTable(view.sort);
  drawn = view;
  byId(focused)?.focus({ preventScroll: true });
}

byId("test").textContent = study.success
  ? `A run counts as recovered if it ends with ${study.success}, whatever its outcome.`
  : "A run recovers when its population loss, the error on fresh samples, falls below a threshold.";
byId("diagram").onkeydown = moveByKey;
byId("copy").onclick = () => navigator.clipboard.writeText(byId("command").textContent);
byId("save-csv").onclick = () => save("csv", "thresholds.csv");
byId("save-latex").onclick = () => save("latex", "thresholds.tex");
addEventListener("hashchange", render);
render();
