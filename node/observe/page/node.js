// What a node adds to the page of its run: its own state.
"use strict";

function nodeBadges(node) {
  return [
    [node.healthy ? "healthy" : "stalled", node.healthy ? "good" : "bad"],
    [node.in_sync ? "in sync" : "not in sync", node.in_sync ? "good" : "bad"],
    node.paused && ["paused", "bad"],
    node.reachable === false && ["port closed", "bad"],
  ];
}

function drawPhases(node) {
  const phases = Object.entries(node.phase_seconds).filter(([, seconds]) => seconds > 0);
  const total = phases.reduce((sum, [, seconds]) => sum + seconds, 0);
  $("#phases").replaceChildren(...phases.map(([name, seconds]) => {
    const meter = html("span", { class: "meter" });
    meter.style.width = percent(seconds / total);
    const share = `${duration(seconds)}, ${Math.round((100 * seconds) / total)}%`;
    return html("div", {}, html("span", {}, name), meter, html("span", {}, share));
  }));
}

function drawTraffic({ traffic }) {
  const columns = ["round", "sent", "received"].map((key) => traffic.map((row) => row[key]));
  drawChart("#traffic", "traffic", columns, {
    height: 150,
    scales: { x: { time: false }, y: { range: (plot, least, most) => [0, 1.1 * most || 1] } },
    cursor: { y: false, drag: { x: false } },
    axes: [ruler(whole, { size: 26, incrs: WHOLE_STEPS }), ruler(bytes, { size: 56, space: 24 })],
    series: [line("Round", "", whole), line("sent", colour("--accent"), bytes), line("received", SOURCE_COLOURS[0], bytes)],
  });
}

// The newest verdict and, while its pay is still to come, the one before it.
async function drawOwnVerdicts(node) {
  const parts = [];
  for (const { round } of run.rounds.slice(-2).reverse()) {
    const cell = [...(await cellsOf(round)).values()].find((each) => each.hotkey === node.hotkey);
    if (!cell) break;
    parts.push(html("div", {}, html("h3", {}, `Round ${round}`), await verdictCard(cell)));
    if (cell.credit !== null) break;
  }
  showVerdicts("#own-verdicts", ...(parts.length ? parts : [html("p", { class: "quiet" }, "No verdict yet.")]));
}

async function drawNode(node) {
  $("#node").hidden = false;
  const device = node.device && `on ${node.device} (${node.hardware})`;
  $("#who").textContent = [node.role, `UID ${node.uid ?? "–"}`, node.hotkey, device].filter(Boolean).join(", ");
  drawFigures("#node-figures", {
    [`Round ${node.round}`]: node.phase,
    "Tokens/s": shown(node.tokens_per_second, whole),
    "Chain weight": shown(node.last_verdict?.weight, percent),
  });
  drawPhases(node);
  drawTraffic(node);
  const troubles = Object.entries(node.troubles).sort((a, b) => b[1].time - a[1].time);
  drawTable("#troubles", troubles.map(([task, { error, remedy, time }]) =>
    [new Date(1000 * time).toLocaleString(), task, remedy ? `${error}. To do: ${remedy}` : error]));
  await drawOwnVerdicts(node);
}
