// One UID's round in words: the outcome and the pay first, and the figures folded away.
"use strict";

const REVIEWS = {
  unprobed: "The validators had no time to probe it.",
  unproven: "Its probe showed far less work than it claimed.",
  harmful: "Its probe showed that it raises the loss.",
  overshot: "It was too long, and its round was rolled back.",
};
const FAILED_REVIEWS = ["unproven", "harmful", "overshot"];
const HOW_PAY_FOLLOWS = "A status says what became of that round's update. Validators probe its "
  + "work while the next round is trained, so its review and its credit come with the next record.";

// A round's cells, by UID. The lists are those of `Cell` in chronicle.py.
async function cellsOf(round) {
  const sheet = await loadOnce(`grid-${Math.floor(round / run.sheet_rounds)}`);
  return new Map(sheet[round].map(([uid, holder, reason, claimed, credit, review]) =>
    [uid, { uid, round, hotkey: run.hotkeys[holder], reason, claimed, credit, review }]));
}

// Only the newest rounds have their evidence on the page.
async function explanationOf({ uid, round }) {
  if (round < run.explained_from) return null;
  return loadOnce(`verdicts-${round}`).then((all) => all[uid], () => null);
}

function payOf({ round, claimed, credit }) {
  if (credit === null && round < run.round) return "Credit not known, as the next record is missing";
  if (credit === null) return `${whole(claimed)} tokens to be judged`;
  return credit ? `${whole(credit)} tokens credited` : "No credit";
}

async function verdictCard(cell) {
  const told = await explanationOf(cell), meaning = run.meanings[cell.reason];
  const index = run.rounds.findIndex((each) => each.round === cell.round), next = run.rounds[index + 1];
  const sentence = (...parts) => parts.some(Boolean) && html("p", {}, parts.filter(Boolean).join(" "));
  const judged = cell.review && `Reviewed in ${next ? `the record of round ${next.round}` : "the closing record"}.`;
  const figures = Object.entries({
    Claimed: cell.claimed && plural(cell.claimed, "token"),
    Arrived: told?.arrived,
    Evidence: told ? told.evidence : `muster explain ${cell.uid} gives it for rounds as old as this.`,
    Hotkey: cell.hotkey,
  }).filter(([, text]) => text);
  const remedy = told ? told.remedy : meaning.status !== "SUCCESS" && meaning.remedy;
  return html("article", { class: "verdict" },
    html("p", { class: "outcome" },
      html("span", { class: `chip ${meaning.status}` }, meaning.status),
      html("strong", {}, payOf(cell))),
    html("p", {}, html("code", {}, cell.reason), ` ${told?.meaning ?? meaning.text}`),
    sentence(run.rounds[index]?.outcome === "rolled_back" && "The round was rolled back."),
    cell.credit === null
      ? sentence(!next && "Its review and its credit come with the next record.")
      : sentence(REVIEWS[cell.review], (cell.claimed || cell.credit) && told?.pay, judged),
    sentence(told?.banned_until && `Banned through round ${told.banned_until}.`),
    sentence(remedy && `To do: ${remedy}`),
    html("details", {}, html("summary", {}, "Figures"),
      html("dl", {}, ...figures.flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]))));
}

// Replaces verdicts, unless they say the same: the reader may have unfolded one.
function showVerdicts(selector, ...nodes) {
  const text = nodes.map((node) => node.textContent).join("");
  if ($(selector).textContent !== text) $(selector).replaceChildren(...nodes);
}
