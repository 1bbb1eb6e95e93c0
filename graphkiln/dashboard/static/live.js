// Keeps a page current: fetches it again, and swaps in the parts of <main> that changed.
"use strict";

const PAUSE_MS = 2000, LONGEST_PAUSE_MS = 10000;
const SLOW_MS = 5000, GIVE_UP_MS = 60000;
const SILENT = "The dashboard's server is not answering.";
const ONCE = { once: true };
const main = document.querySelector("main");
const banner = document.getElementById("stale");
let shown = sources(main);
let currentAt = new Date();

function sources(element) {
  return [...element.children].map((part) => part.outerHTML);
}

function showLocalTimes() {
  const style = { dateStyle: "medium", timeStyle: "long" };
  for (const time of main.querySelectorAll("time")) {
    const local = new Date(time.dateTime).toLocaleString(undefined, style);
    if (time.textContent !== local) time.textContent = local;  // Writing would undo a selection.
  }
}

function swap(part, fresh) {
  const scrolled = [...part.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  const link = part.contains(document.activeElement) && document.activeElement.href;
  part.replaceWith(fresh);
  fresh.querySelectorAll(".scroll").forEach((box, n) => (box.scrollLeft = scrolled[n] ?? 0));
  [...fresh.querySelectorAll("a")].find((a) => a.href === link)?.focus({ preventScroll: true });
}

function isSelected(element) {
  return !getSelection().isCollapsed && getSelection().containsNode(element, true);
}

// Shows the fresh parts, but leaves those that hold selected text. Returns whether it showed all.
function update(fresh) {
  const latest = sources(fresh), parts = [...fresh.children];
  if (latest.length !== shown.length) {
    if (isSelected(main)) return false;
    main.replaceChildren(...parts);
    shown = latest;
  }
  [...main.children].forEach((part, n) => {
    if (latest[n] === shown[n] || isSelected(part)) return;
    swap(part, parts[n]);
    shown[n] = latest[n];
  });
  return latest.every((source, n) => source === shown[n]);
}

// Returns why the page is out of date, or nothing if it is current.
async function refresh() {
  let response, text;
  try {
    const address = location.origin + location.pathname + location.search;
    response = await fetch(address, { signal: AbortSignal.timeout(GIVE_UP_MS) });
    text = await response.text();
  } catch (error) {
    return error.name === "TimeoutError" ? SILENT : "The dashboard's server cannot be reached.";
  }
  const fresh = new DOMParser().parseFromString(text, "text/html").querySelector("main");
  if (!fresh) return `Something other than the dashboard answered, with status ${response.status}.`;
  if (!response.ok && String(sources(fresh)) !== String(shown)) {
    return fresh.querySelector("h1").textContent;  // That of the page that explains the error.
  }
  const whole = update(fresh);
  showLocalTimes();
  return whole ? "" : "Updates have paused while text is selected.";
}

function report(cause) {
  if (!cause) currentAt = new Date();
  banner.textContent = cause && `Not current since ${currentAt.toLocaleTimeString()}. ${cause}`;
  banner.hidden = !cause;
}

async function keepCurrent() {
  if (document.hidden) return document.addEventListener("visibilitychange", keepCurrent, ONCE);
  const started = performance.now();
  const alarm = setTimeout(report, SLOW_MS, SILENT);
  const cause = await refresh();
  clearTimeout(alarm);
  report(cause);
  // A huge batch is asked for less often, so that a viewer never keeps the server busy.
  const pause = Math.min(5 * (performance.now() - started), LONGEST_PAUSE_MS);
  setTimeout(keepCurrent, Math.max(pause, PAUSE_MS));
}

showLocalTimes();
setTimeout(keepCurrent, PAUSE_MS);
