// Every string goes in through append(), as text: some of it was written by strangers.
"use strict";

const REFRESH_MS = 3000;
const ROWS_PER_BLOCK = 64;
const [WIDTH, HEIGHT, LEFT, BOTTOM, TOP] = [440, 150, 54, 20, 8];
const $ = (selector) => document.querySelector(selector);
let status, past, drawn;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const shown = (value, format) => (value === null || value === undefined ? "–" : format(value));
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, count)) / 3));
  return `${Number((count / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function duration(seconds) {
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds > 3 * 86400) return `${(seconds / 86400).toFixed(1)} days`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function badges(...pairs) {
  const made = pairs.filter(Boolean).map(([text, good]) =>
    html("span", { class: good ? "badge" : "badge bad" }, text));
  $("#badges").replaceChildren(...made);
}

function drawStatus() {
  const verdict = status.last_verdict;
  document.title = $("#title").textContent = `muster: ${status.run_name ?? "starting"}`;
  $("#who").textContent = `${status.role}, UID ${status.uid ?? "–"}, ${status.hotkey}`;
  badges(
    [status.healthy ? "healthy" : "stalled", status.healthy],
    [status.in_sync ? "in sync" : "not in sync", status.in_sync],
    status.paused && ["paused", false],
    status.run_paused && ["run paused by its owner", false],
    status.closing && ["judging the last round", true],
    status.reachable === false && ["port closed", false],
  );
  const figures = {
    Round: shown(status.rounds, (last) =>
      `${status.round} of ${last + status.decided_round - status.progress}`),
    Phase: status.phase,
    "Held-out loss": shown(status.loss, (loss) => loss.toFixed(4)),
    "Tokens so far": shown(status.tokens, (count) =>
      count.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 })),
    "Learning rate": shown(status.learning_rate, (rate) => rate.toExponential(2)),
    "Time left": status.seconds_left ? duration(status.seconds_left)
      : shown(status.rounds_left, (left) => `${left} round${left === 1 ? "" : "s"}`),
    "Tokens/s": shown(status.tokens_per_second, (speed) => Math.round(speed).toLocaleString()),
    "Chain weight": shown(verdict?.weight, percent),
    "UIDs alive": `${status.peers.alive} of ${status.peers.registered}`,
  };
  $("#figures").replaceChildren(...Object.entries(figures).map(([name, value]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, value))));
  $("#verdict").hidden = !verdict;
  $("#verdict p").textContent = verdict?.explanation ?? "";
  $("#legend").replaceChildren(...Object.entries(status.peers.statuses).map(([name, count]) =>
    html("span", {}, html("i", { class: name }), `${count} ${name}`)));
}

function drawPhases() {
  const phases = Object.entries(status.phase_seconds).filter(([, seconds]) => seconds > 0);
  const total = phases.reduce((sum, [, seconds]) => sum + seconds, 0);
  $("#phases").replaceChildren(...phases.map(([name, seconds]) => {
    const meter = html("span", { class: "meter" });
    meter.style.width = percent(seconds / total);
    const share = `${duration(seconds)}, ${Math.round((100 * seconds) / total)}%`;
    return html("div", {}, html("span", {}, name), meter, html("span", {}, share));
  }));
}

// A section that holds one table, and is hidden while that is empty.
function drawTable(section, rows) {
  $(section).hidden = !rows.length;
  $(`${section} tbody`).replaceChildren(...rows.map((cells) =>
    html("tr", {}, ...cells.map((text) => html("td", {}, text)))));
}

function drawTables() {
  const troubles = Object.entries(status.troubles).sort((a, b) => b[1].time - a[1].time);
  drawTable("#troubles", troubles.map(([task, { error, time }]) =>
    [new Date(1000 * time).toLocaleString(), task, error]));
  drawTable("#sources", Object.entries(status.source_losses).map(([name, loss]) =>
    [name, loss.toFixed(4)]));
  drawTable("#amendments", status.amendments.map(({ number, holds_from: first, lines }) =>
    [number, `${first > status.round ? "from" : "since"} round ${first}`, lines.join("\n")]).reverse());
}

// Axes, and the functions from data to the picture.
function chart(target, [first, last], [low, high], format, margin = 0) {
  const x = (round) =>
    LEFT + ((round - first + margin) / (last - first + 2 * margin || 1)) * (WIDTH - LEFT - 14);
  const y = (value) => HEIGHT - BOTTOM - ((value - low) / (high - low || 1)) * (HEIGHT - BOTTOM - TOP);
  const picture = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" });
  for (const value of new Set([0, 1, 2, 3].map((k) => low + (k * (high - low)) / 3))) {
    picture.append(
      svg("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 5, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    );
  }
  for (const round of new Set([0, 1, 2, 3, 4].map((k) => Math.round(first + (k * (last - first)) / 4)))) {
    picture.append(svg("text", { x: x(round), y: HEIGHT - 4, "text-anchor": "middle" }, round));
  }
  $(target).replaceChildren(picture);
  return [picture, x, y];
}

function drawLoss() {
  const points = past.losses, losses = points.map(([, loss]) => loss);
  if (!points.length) return $("#loss").replaceChildren("No round is decided yet.");
  const [round, loss] = points.at(-1), range = [Math.min(...losses), Math.max(...losses)];
  const [picture, x, y] = chart("#loss", [points[0][0], round], range, (value) => value.toFixed(3));
  picture.append(
    svg("polyline", { points: points.map(([r, value]) => `${x(r)},${y(value)}`).join(" ") }),
    svg("circle", { cx: x(round), cy: y(loss), r: 3 }),
  );
}

function drawTraffic() {
  const rows = past.bytes, ways = ["sent", "received"];
  if (!rows.length) return $("#traffic").replaceChildren("No round has been applied yet.");
  const most = Math.max(1, ...rows.flatMap((row) => ways.map((way) => row[way])));
  const span = [rows[0].round, rows.at(-1).round];
  const [picture, x, y] = chart("#traffic", span, [0, 1.2 * most], bytes, 0.5);
  const width = Math.min(20, 0.4 * (x(1) - x(0)));
  ways.forEach((way, side) => {
    picture.append(svg("text", { x: WIDTH - 90 + 34 * side, y: 21, class: way }, way));
    for (const row of rows) {
      const box = { x: x(row.round) + (side - 1) * width, y: y(row[way]), width };
      const title = svg("title", {}, `round ${row.round}: ${bytes(row[way])} ${way}`);
      picture.append(svg("rect", { ...box, height: y(0) - box.y, class: way }, title));
    }
  });
}

function square(row, reason, round) {
  if (!reason) return html("i");
  const { status: name, text, remedy } = past.meanings[reason];
  const title = `UID ${row.uid} (${row.hotkey}), round ${round}: ${name} (${reason}). ${text} ${remedy}`;
  return html("i", { class: name, title });
}

function drawUids() {
  const wanted = $("#filter").value.trim().toLowerCase();
  const rows = past.uids.filter((row) => {
    const reason = row.reasons.at(-1), words = [row.hotkey, reason, past.meanings[reason].status];
    return String(row.uid) === wanted
      || (!/^\d{1,4}$/.test(wanted) && words.some((word) => word.toLowerCase().startsWith(wanted)));
  });
  const line = (kind, ...cells) =>
    html("div", { class: `row ${kind}` }, ...cells.map((cell) => html("span", {}, ...[cell].flat())));
  const blocks = [], rounds = `rounds ${past.rounds[0]} to ${past.rounds.at(-1)}`;
  rows.forEach((row, index) => {
    if (index % ROWS_PER_BLOCK === 0) {
      blocks.push(html("div", {}, line("head", "UID", rounds, "last reason", "weight")));
    }
    const squares = row.reasons.map((reason, k) => square(row, reason, past.rounds[k]));
    const kind = row.hotkey === status.hotkey ? "uid me" : "uid";
    const weight = row.weight ? percent(row.weight) : "";
    blocks.at(-1).append(line(kind, row.uid, squares, row.reasons.at(-1), weight));
  });
  $("#uids").replaceChildren(...blocks);
}

async function get(route) {
  return (await fetch(route, { signal: AbortSignal.timeout(10000) })).json();
}

async function refresh() {
  try {
    status = await get("status");
    const version = `${status.pid} ${status.decided_round} ${status.closing}`;
    if (version !== drawn) {
      past = await get("history");
      for (const draw of [drawLoss, drawTraffic, drawUids]) draw();
      drawn = version;
    }
    for (const draw of [drawStatus, drawPhases, drawTables]) draw();
    document.body.classList.remove("stale");
  } catch {
    document.body.classList.add("stale");
    badges(["the node does not answer", false]);
  }
  setTimeout(refresh, REFRESH_MS);
}

$("#filter").addEventListener("input", () => past && drawUids());
$("#uids").addEventListener("pointerover", ({ target }) => {
  if (target.title) $("#detail").textContent = target.title;
});
refresh();
