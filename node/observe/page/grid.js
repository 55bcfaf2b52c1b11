// The grid of UIDs by rounds. It shows as many rounds as fit, and loads only those.
"use strict";

const LABELS_WIDTH = 44, REASONS_WIDTH = 132, FILLED_ROWS = 48;
// `lastShown` is null while the grid follows the newest round.
const grid = { lastShown: null, columns: 1, side: 12, rounds: [], picked: null, drawings: 0 };

function isWanted(uid, cells) {
  const wanted = $("#filter").value.trim().toLowerCase();
  if (/^\d{1,4}$/.test(wanted)) return uid === Number(wanted);
  const words = (cell) => [cell.hotkey, cell.reason, run.meanings[cell.reason].status, cell.review ?? ""];
  return cells.some((cell) => cell && words(cell).some((word) => word.toLowerCase().startsWith(wanted)));
}

function square(cell, holder) {
  const node = document.createElement("i");
  if (!cell) return node;
  node.className = run.meanings[cell.reason].status;
  if (cell.credit === null) node.classList.add("pending");
  if (FAILED_REVIEWS.includes(cell.review)) node.classList.add("refuted");
  if (cell.hotkey !== holder) node.classList.add("earlier");
  node.cell = cell;
  return node;
}

function uidRow(uid, cells) {
  const { hotkey, reason } = cells.findLast(Boolean), squares = html("span", { class: "squares" });
  const row = html("div", { class: hotkey === news.node?.hotkey ? "row uid me" : "row uid", "data-uid": uid },
    html("button", { "aria-label": `The verdicts of UID ${uid}` }, uid), squares, html("span", { class: "reason" }, reason));
  row.fill = () => squares.firstChild || squares.append(...cells.map((cell) => square(cell, hotkey)));
  return row;
}

// A row gets its squares when it comes near the view, as most are never scrolled to.
function fillRows() {
  const first = Math.floor($("#grid").scrollTop / (grid.side + 1));
  for (const row of [...$("#grid").children].slice(first, first + FILLED_ROWS)) row.fill?.();
}

function headRow(rounds, side) {
  const every = Math.ceil((14 + 7 * String(rounds.at(-1)).length) / (side + 1));
  const isLabelled = (k) => (rounds.length - 1 - k) % every === 0;
  return html("div", { class: "row head" }, html("span", {}, "UID"),
    html("span", { class: "squares" }, ...rounds.map((round, k) => html("b", {}, isLabelled(k) && round))));
}

function drawLegend({ round, statuses }) {
  const key = (kind, text) => html("span", {}, html("i", { class: kind }), text);
  $("#legend").replaceChildren(
    html("span", { class: "quiet" }, `Round ${whole(round)}:`),
    ...Object.entries(statuses).map(([name, count]) => key(name, `${count} ${name}`)),
    ...(run.reviews_later ? [key("SUCCESS pending", "still to be judged"), key("SUCCESS refuted", "failed its probe")] : []));
}

async function drawGrid() {
  const drawing = ++grid.drawings, count = run.rounds.length, isNarrow = innerWidth < 700;
  const room = $("#grid").offsetWidth - LABELS_WIDTH - (isNarrow ? 24 : REASONS_WIDTH);
  const side = Math.max(isNarrow ? 18 : 12, Math.min(24, Math.floor(room / count) - 1));
  grid.columns = Math.max(1, Math.min(count, Math.floor(room / (side + 1))));
  const end = Math.min(count, Math.max(grid.columns, grid.lastShown ?? count));
  const rounds = run.rounds.slice(end - grid.columns, end).map((each) => each.round);
  $("#pager").hidden = grid.columns === count;
  Object.assign($("#window"), { min: grid.columns, max: count, value: end });

  const columns = await Promise.all(rounds.map(cellsOf));
  if (drawing !== grid.drawings) return;
  const uids = [...new Set(columns.flatMap((column) => [...column.keys()]))].sort((a, b) => a - b);
  const rows = uids.map((uid) => [uid, columns.map((column) => column.get(uid))]).filter((row) => isWanted(...row));
  Object.assign(grid, { rounds, side });
  $("#grid").style.setProperty("--side", `${side}px`);
  $("#grid").replaceChildren(headRow(rounds, side), ...rows.map((row) => uidRow(...row)));
  if (!rows.length) $("#grid").append(html("p", { class: "quiet" }, "No UID fits that in these rounds."));
  fillRows();
  drawLegend(run.rounds[end - 1]);
  await drawPicked();
}

async function drawPicked() {
  const { picked } = grid, cell = picked && (await cellsOf(picked.round)).get(picked.uid);
  const card = cell && await verdictCard(cell);
  if (picked !== grid.picked) return;
  $("#grid .picked")?.classList.remove("picked");
  $("#detail").classList.toggle("open", Boolean(picked));
  $("#steps").hidden = !picked;
  $("#detail-title").textContent = picked ? `UID ${picked.uid}, round ${picked.round}` : "Verdict";
  const hint = (text) => html("p", { class: "quiet" }, text);
  if (!picked) {
    const hints = ["Choose a square for its reason and its pay.", ...(run.reviews_later ? [HOW_PAY_FOLLOWS] : [])];
    return showVerdicts("#verdict", ...hints.map(hint));
  }
  $(`#grid [data-uid="${picked.uid}"] .squares`)?.children[grid.rounds.indexOf(picked.round)]?.classList.add("picked");
  showVerdicts("#verdict", card || hint("Nobody had this UID then."));
}

function showUpTo(end) {
  grid.lastShown = end >= run.rounds.length ? null : end;
  return drawGrid();
}

function pick(picked) {
  grid.picked = picked;
  if (!picked || grid.rounds.includes(picked.round)) return drawPicked();
  const index = run.rounds.findIndex((each) => each.round === picked.round);
  return showUpTo(index + Math.ceil(grid.columns / 2));
}

function step(by) {
  const { uid, round } = grid.picked;
  const other = run.rounds[run.rounds.findIndex((each) => each.round === round) + by];
  if (other) pick({ uid, round: other.round });
}

$("#grid").addEventListener("click", ({ target }) => {
  const uid = target.closest(".uid")?.dataset.uid;
  if (uid) pick({ uid: Number(uid), round: target.cell?.round ?? grid.rounds.at(-1) });
});
$("#grid").addEventListener("pointerover", ({ target }) => {
  const { cell } = target;
  if (cell) target.title = `UID ${cell.uid}, round ${cell.round}: ${cell.reason}. ${payOf(cell)}`;
});
$("#grid").addEventListener("scroll", fillRows);
$("#filter").addEventListener("input", drawGrid);
$("#window").addEventListener("input", ({ target }) => showUpTo(target.valueAsNumber));
$("#earlier").addEventListener("click", () => showUpTo($("#window").valueAsNumber - grid.columns));
$("#later").addEventListener("click", () => showUpTo($("#window").valueAsNumber + grid.columns));
$("#previous").addEventListener("click", () => step(-1));
$("#next").addEventListener("click", () => step(1));
$("#close").addEventListener("click", () => pick(null));
