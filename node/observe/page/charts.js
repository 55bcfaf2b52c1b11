// The charts, which uPlot draws. Dragging across one zooms all three, and a double click undoes it.
"use strict";

const SOURCE_COLOURS = ["#e08a1e", "#1f9a78", "#b561c4", "#d4553f", "#2ba8c4", "#8f9a2b", "#d9669b", "#8a6d4f"];
const charts = new Map();
let axis = "tokens";

const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(name);
const line = (label, stroke, format, more = {}) => ({
  label, stroke, width: 2, points: { size: 5, fill: stroke }, ...more,
  value: (plot, value, series, index) => shown(index === null ? plot.data[series].at(-1) : value, format),
});

function ruler(format, more) {
  const faint = { stroke: colour("--rule"), width: 1 };
  const values = (plot, ticks) => ticks.map(format);
  return { stroke: colour("--quiet"), font: "11px system-ui, sans-serif", grid: faint, ticks: { show: false }, values, ...more };
}

// Draws a chart anew. If its kind is the same as before, it keeps its zoom and its hidden series.
function drawChart(selector, kind, data, options) {
  const known = charts.get(selector), target = $(selector);
  if (known?.kind === kind) {
    const { plot } = known, { min, max } = plot.scales.x;
    const isZoomed = min > plot.data[0][0] || max < plot.data[0].at(-1);
    plot.setData(data, !isZoomed);
    return plot.redraw();
  }
  known?.plot.destroy();
  const plot = new uPlot({ width: target.clientWidth, padding: [10, 22, 0, 0], ...options }, data, target);
  charts.set(selector, { kind, plot });
}

function resizeCharts() {
  for (const [selector, { plot }] of charts) plot.setSize({ width: $(selector).clientWidth, height: plot.height });
}

// The points of the run's charts: its start, if all rounds since are known, and then its rounds.
let points = [];
const [FINE_STEPS, WHOLE_STEPS] = [-2, 0].map((least) =>
  Array.from({ length: 24 }, (_, power) => [1, 2, 5].map((digit) => Number(`${digit}e${least + power}`))).flat());

function markAmendments(plot) {
  const { ctx, bbox } = plot, ratio = uPlot.pxRatio;
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = colour("--quiet")();
  ctx.lineWidth = ratio;
  ctx.font = `${11 * ratio}px system-ui, sans-serif`;
  ctx.textAlign = "left";
  ctx.textBaseline = "top";
  ctx.setLineDash([4 * ratio, 4 * ratio]);
  let free = 0;
  for (const { number, holds_from: first } of run.amendments) {
    const index = points.findIndex((point) => point.round >= first);
    const x = plot.valToPos(plot.data[0][Math.max(0, index - 1)], "x", true);
    if (index < 0 || x < bbox.left || x > bbox.left + bbox.width) continue;
    ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
    if (x >= free) ctx.fillText(`#${number}`, x + 3 * ratio, bbox.top);
    free = x >= free ? x + 28 * ratio : free;
  }
  ctx.restore();
}

function drawCharts() {
  points = [...(run.complete ? [{ ...run.start, round: 0, seconds: 0 }] : []), ...run.rounds];
  const [size, unit] = axis === "seconds" ? timeUnit(points.at(-1).seconds) : [1, ""];
  const format = { tokens: compact, seconds: (x) => `${x} ${unit}`, round: whole }[axis];
  const place = (point) => `${whole(point.round)} (${compact(point.tokens)} tokens, ${duration(point.seconds)})`;
  const column = (pick) => points.map((point) => pick(point) ?? null);
  const xs = column((point) => point[axis] / size);

  function draw(selector, height, series, columns, tick, range) {
    const round = (plot, x, _, index) =>
      (selector === "#loss" ? place : (point) => whole(point.round))(points[index ?? points.length - 1]);
    drawChart(selector, JSON.stringify([axis, unit, series.map((each) => each.label)]), [xs, ...columns], {
      height,
      scales: { x: { time: false }, y: range ? { range } : {} },
      cursor: { y: false, sync: { key: "run" } },
      axes: [
        ruler(format, { size: 26, space: 50, incrs: axis === "seconds" ? FINE_STEPS : WHOLE_STEPS }),
        ruler(tick, { size: 52, space: 24 }),
      ],
      series: [{ label: "Round", value: round }, ...series],
      hooks: { draw: [markAmendments] },
    });
  }

  const losses = points.map((point) => new Map(Object.entries(point.source_losses)));
  const sources = [...new Set(losses.flatMap((each) => [...each.keys()]))].slice(-64);
  const loss = (value) => value.toFixed(4), rate = (value) => (value ? value.toExponential(1) : "0");
  const fromZero = (plot, least, most) => [0, 1.1 * most || 1];
  draw("#loss", innerWidth < 700 ? 220 : 296, [
    line(sources.length ? "all data" : "loss", colour("--accent"), loss),
    ...sources.map((name, k) => line(name, SOURCE_COLOURS[k % SOURCE_COLOURS.length], loss, { width: 1.5 })),
  ], [column((point) => point.loss), ...sources.map((name) => losses.map((each) => each.get(name) ?? null))],
  (value) => Number(value.toPrecision(5)));
  draw("#rate", 124, [line("rate", colour("--accent"), (value) => value.toExponential(2))],
    [column((point) => point.learning_rate)], rate, fromZero);
  draw("#speed", 124, [line("tokens/s", colour("--accent"), whole)],
    [column((point) => point.tokens_per_second)], compact, fromZero);
}

$("#axes").addEventListener("click", ({ target }) => {
  if (!target.value) return;
  axis = target.value;
  for (const button of $("#axes").children) button.setAttribute("aria-pressed", button === target);
  drawCharts();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const { plot } of charts.values()) plot.redraw();
});
