// Who has earned what, and what one more GPU would earn.
"use strict";

const FIRST_MINERS = 12;
let showsAllMiners = false;

function minerRow(miner) {
  const cell = (text, attributes = {}) => html("td", attributes, text), wide = { class: "wide" };
  const count = (tokens) => cell(compact(tokens), { title: whole(tokens) });
  return html("tr", { class: miner.hotkey === news.node?.hotkey ? "me" : "" },
    cell(miner.registered ? miner.uid : "–"),
    cell(miner.hotkey, { class: "hotkey", title: miner.hotkey }),
    cell(`${whole(miner.accepted)} of ${whole(miner.submitted)}`, wide),
    count(miner.tokens),
    count(miner.credit),
    cell(percent(miner.share)),
    cell(percent(miner.weight), wide),
    cell(shown(miner.emission_per_day, compact)));
}

function drawMiners() {
  const rows = run.miners.filter((miner, place) =>
    showsAllMiners || place < FIRST_MINERS || miner.hotkey === news.node?.hotkey);
  $("#miners tbody").replaceChildren(...rows.map(minerRow));
  $("#all-miners").hidden = run.miners.length <= FIRST_MINERS;
  $("#all-miners").textContent = showsAllMiners ? "Show fewer" : `Show all ${whole(run.miners.length)}`;
  $("#miners-note").textContent = [
    !run.complete && "Some records are missing here, so these totals are partial. muster ledger adds up the whole run.",
    run.rounds.at(-1).credit === null && `The tokens of round ${run.round} are credited in the next record.`,
    run.earnings.emission_per_day === null
      ? "The emission is not known without the chain."
      : "α is the subnet's token, at the rate of the chain's last epoch.",
  ].filter(Boolean).join(" ");
}

// The same sum as `Terms.estimate` in earnings.py, as static files have no server to ask.
function drawEstimate() {
  const terms = run.earnings, speed = Math.max(0, $("#gpu-speed").valueAsNumber || 0);
  const room = Math.min(terms.most_tokens, speed * terms.round_seconds, speed * terms.training_seconds + terms.overlap_tokens);
  const tokens = room >= terms.least_tokens ? Math.floor(room) : 0;
  const share = tokens / Math.max(1, tokens + terms.others_tokens);
  drawFigures("#estimate", {
    "Tokens a round": compact(tokens),
    "Share of the pay": percent(share),
    "α a day": shown(terms.emission_per_day, (pool) => compact(share * pool)),
  });
  const enough = Math.max(terms.most_tokens / terms.round_seconds, (terms.most_tokens - terms.overlap_tokens) / terms.training_seconds);
  $("#estimate-note").textContent = [
    run.final && "This run is over, so there is no more credit to earn.",
    tokens ? `Speed beyond ${compact(enough)} tokens a second earns nothing more.` : "That is too slow for one step a round.",
  ].filter(Boolean).join(" ");
}

// The field starts at the speed that `--speed` names, or else at one that keeps up with the others.
function suggestSpeed() {
  const terms = run.earnings, last = run.rounds.findLast((each) => each.round_tokens);
  const usual = last ? last.round_tokens / last.statuses.SUCCESS : terms.most_tokens;
  $("#gpu-speed").value ||= news.watch?.speed ?? Number((usual / terms.training_seconds).toPrecision(2));
}

$("#gpu-speed").addEventListener("input", drawEstimate);
$("#all-miners").addEventListener("click", () => {
  showsAllMiners = !showsAllMiners;
  drawMiners();
});
