// Draws the page of a run, for a node and for `muster watch`, and keeps it current.
"use strict";

const REFRESH_MS = 3000, STATIC_REFRESH_MS = 30000;
const TIMINGS = {
  chain: () => "",
  observed: () => "Times are those at which a node applied the rounds.",
  assumed: () => `Times and speeds assume ${run.block_seconds} s a block.`,
};
let drawnRevision, drawnWidth = innerWidth;

function drawBadges(pairs) {
  $("#badges").replaceChildren(...pairs.filter(Boolean).map(([text, kind]) =>
    html("span", { class: `badge ${kind}` }, text)));
}

function drawHeader() {
  const { node, watch } = news, name = run.name ?? node?.run_name ?? "starting";
  document.title = `muster: ${name}`;
  $("#title").textContent = name;
  $("#about").textContent = [
    run.run && `muster run ${run.run.slice(0, 12)} on subnet ${run.netuid}`,
    watch?.static && watch.looked && `as of ${new Date(1000 * watch.looked).toLocaleString()}`,
  ].filter(Boolean).join(", ");
  drawBadges([
    ...(node ? nodeBadges(node) : []),
    watch && !watch.looked && ["reading the records", "plain"],
    watch?.looked && run.rounds.length && (watch.decided ? ["signed, and decided on chain", "good"] : ["signed, votes not checked", "plain"]),
    (node ? node.run_paused : run.paused) && ["run paused by its owner", "bad"],
    run.closing && ["judging the last round", "plain"],
    run.final && ["complete", "plain"],
  ]);
  const notes = watch?.notes ?? [];
  $("#notes").hidden = !notes.length;
  $("#notes").replaceChildren(...notes.map((note) => html("li", {}, note)));
}

function drawSummary() {
  const last = run.rounds.at(-1), uids = last && Object.values(last.statuses).reduce((a, b) => a + b);
  drawFigures("#figures", {
    "Rounds decided": shown(run.round, (round) => `${whole(round)} of ${whole(run.last_round)}`),
    "Held-out loss": shown(run.loss, (loss) => loss.toFixed(4)),
    "Tokens so far": shown(run.tokens, compact),
    [run.timing === "assumed" ? "Swarm tokens/s, assumed" : "Swarm tokens/s"]: shown(run.tokens_per_second, compact),
    "UIDs alive": shown(last, ({ statuses }) => `${uids - statuses.NOT_ALIVE} of ${uids}`),
    "Time left": shown((news.node?.seconds_left ?? run.seconds_left) || null, duration),
  });
}

async function drawHistory() {
  $("#empty").hidden = run.rounds.length > 0;
  $("#history").hidden = !run.rounds.length;
  if (!run.rounds.length) return;
  const gridDrawn = drawGrid(), voids = run.rounds.reduce((sum, each) => sum + each.void_before, 0);
  $("#timing").textContent = [
    run.amendments.length && "Dashed lines are amendments.",
    voids && `${plural(voids, "round")} decided nothing.`,
    TIMINGS[run.timing](),
  ].filter(Boolean).join(" ");
  drawTable("#amendments", run.amendments.map(({ number, holds_from: first, lines }) =>
    [`#${number}`, `${first > run.round + 1 ? "from" : "since"} round ${first}`, lines.join("\n")]).reverse());
  drawCharts();
  drawMiners();
  suggestSpeed();
  drawEstimate();
  await gridDrawn;
}

async function refresh() {
  try {
    news = await load("news", Date.now());
    const isNew = news.revision !== drawnRevision;
    if (isNew) {
      run = await load("run", news.revision);
      loaded.clear();
    }
    drawHeader();
    drawSummary();
    await Promise.all([isNew && drawHistory(), news.node && drawNode(news.node)]);
    drawnRevision = news.revision;
    document.body.className = "ready";
  } catch (error) {
    console.warn(error);
    document.body.className = "stale";
    drawBadges([[`the ${news?.node ? "node" : "server"} does not answer`, "bad"]]);
  }
  setTimeout(refresh, news?.watch?.static ? STATIC_REFRESH_MS : REFRESH_MS);
}

new ResizeObserver(resizeCharts).observe($("header"));
addEventListener("resize", () => {
  if (innerWidth !== drawnWidth && run?.rounds.length) drawGrid();
  drawnWidth = innerWidth;
});
refresh();
