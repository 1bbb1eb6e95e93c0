// Keeps a page current: fetches it again, and swaps in the parts of <main> that changed.
"use strict";

const PAUSE_MS = 2000;
const main = document.querySelector("main");
let shown = sources(main);

function sources(element) {
  return [...element.children].map((part) => part.outerHTML);
}

function showLocalTimes() {
  const style = { dateStyle: "medium", timeStyle: "medium" };
  for (const time of main.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString(undefined, style);
  }
}

function swap(part, fresh) {
  const scrolled = [...part.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  const link = part.contains(document.activeElement) && document.activeElement.href;
  part.replaceWith(fresh);
  fresh.querySelectorAll(".scroll").forEach((box, n) => (box.scrollLeft = scrolled[n] ?? 0));
  [...fresh.querySelectorAll("a")].find((a) => a.href === link)?.focus({ preventScroll: true });
}

async function refresh() {
  const response = await fetch(location.origin + location.pathname + location.search);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = [...page.querySelector("main").children];
  const latest = sources(page.querySelector("main"));
  if (latest.length !== shown.length) main.replaceChildren(...fresh);
  else [...main.children].forEach((part, n) => latest[n] !== shown[n] && swap(part, fresh[n]));
  shown = latest;
  showLocalTimes();
}

async function keepCurrent() {
  const started = performance.now();
  if (!document.hidden && getSelection().isCollapsed) {
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
  // A huge batch is asked for less often, so that a viewer never keeps the server busy.
  setTimeout(keepCurrent, Math.max(PAUSE_MS, 5 * (performance.now() - started)));
}

showLocalTimes();
setTimeout(keepCurrent, PAUSE_MS);
