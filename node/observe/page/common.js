// What all parts of the page share. Every string goes in through append() or textContent, and so
// stays text: much of it was written by strangers.
"use strict";

const LOAD_TIMEOUT_MS = 20000;
const $ = (selector) => document.querySelector(selector);

// The run's history, and what changes between rounds. page.js keeps both current.
let run, news;

function html(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

// Each file of data is a script that leaves its value on its own element.
function load(name, version) {
  return new Promise((resolve, reject) => {
    const script = html("script", { src: `data/${name}.js?${version}` });
    const timer = setTimeout(() => script.onerror(), LOAD_TIMEOUT_MS);
    script.onload = script.onerror = () => {
      clearTimeout(timer);
      script.remove();
      if (script.data) resolve(script.data);
      else reject(new Error(`${name} did not load`));
    };
    document.head.append(script);
  });
}

// Files that are loaded once for each revision of the history.
const loaded = new Map();
function loadOnce(name) {
  if (!loaded.has(name)) {
    loaded.set(name, load(name, news.revision));
    loaded.get(name).catch(() => loaded.delete(name));
  }
  return loaded.get(name);
}

const shown = (value, format) => (value === null || value === undefined ? "–" : format(value));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, count)) / 3));
  return `${Number((count / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function timeUnit(seconds) {
  if (seconds > 3 * 86400) return [86400, "days"];
  return seconds >= 7200 ? [3600, "h"] : seconds >= 180 ? [60, "min"] : [1, "s"];
}

function duration(seconds) {
  const [size, unit] = timeUnit(seconds);
  return `${(seconds / size).toFixed(seconds < 10 * size ? 1 : 0)} ${unit}`;
}

function drawFigures(selector, figures) {
  $(selector).replaceChildren(...Object.entries(figures).map(([name, value]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, value))));
}

// Fills an element that holds one table, and hides it while that is empty.
function drawTable(selector, rows) {
  $(selector).hidden = !rows.length;
  $(`${selector} tbody`).replaceChildren(...rows.map((cells) =>
    html("tr", {}, ...cells.map((text) => html("td", {}, text)))));
}
