// The server renders every page. This keeps one fresh, sends its actions, and shows a turn's deltas.
// Users' text reaches the document only as nodes that the server has escaped, or through textContent.
"use strict";

const REFRESH_MS = 2000;
const PATIENCE_MS = 8000;
const TOAST_MS = 6000;
const LONGEST_DRAFT = 100_000;

const root = document.documentElement;
const byId = (id) => document.getElementById(id);

// A browser may forbid storage, which costs only the theme and a message.
function stored(area, name, value) {
  try {
    if (value === undefined) return window[area].getItem(`coordinator ${name}`);
    window[area].setItem(`coordinator ${name}`, value);
  } catch {
    return null;
  }
}

// This runs before the first paint.
root.dataset.theme = stored("localStorage", "theme") ?? "";

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system ? "" : next;
  stored("localStorage", "theme", root.dataset.theme);
}

function toast(text, isBad) {
  const node = document.createElement("p");
  node.className = isBad ? "toast bad" : "toast";
  node.textContent = text;
  node.onclick = () => node.remove();
  byId("toasts").replaceChildren(node);
  if (!isBad) setTimeout(() => node.remove(), TOAST_MS);
}

// Refreshing. Nodes are changed in place, so focus, selection, scrolling and what was typed all stay.
// A node with an id is only ever matched with that id: what was typed for one question cannot move to another.

function update(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  if (node.hasAttribute("data-keep")) return;
  const isOurs = (name) => name === "open" || name === "aria-busy";
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && !isOurs(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value && !isOurs(name)) node.setAttribute(name, value);
  }
  const children = [...node.childNodes];
  const named = new Map(children.filter((child) => child.id).map((child) => [child.id, child]));
  const unnamed = children.filter((child) => !child.id);
  const wanted = [...fresh.childNodes].map((child) => {
    const at = child.id ? -1 : unnamed.findIndex((old) => old.nodeName === child.nodeName);
    const old = child.id ? named.get(child.id) : at < 0 ? null : unnamed.splice(at, 1)[0];
    if (old) update(old, child);
    return old ?? child;
  });
  const kept = new Set(wanted);
  for (const child of children) if (!kept.has(child)) child.remove();
  // Moving a node takes the focus from it, so the others are moved around that one.
  let place = node.firstChild;
  for (const child of wanted) {
    if (child === place || (child.parentNode === node && child.contains(document.activeElement))) {
      place = child.nextSibling;
    } else {
      node.insertBefore(child, place);
    }
  }
}

let freshAt = new Date();
let timer;
let refreshes = 0;

function showTrouble(text) {
  root.classList.toggle("stale", Boolean(text));
  byId("lost").hidden = !text;
  const whole = text && `${text} This page is as of ${freshAt.toLocaleTimeString()}.`;
  if (byId("lost").textContent !== whole) byId("lost").textContent = whole;
}

async function refresh() {
  clearTimeout(timer);
  const number = ++refreshes;
  if (document.hidden) return follow();
  let response, page;
  try {
    response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    page = null;
  }
  if (number !== refreshes) return; // A later one has begun, and its answer is newer.
  timer = setTimeout(refresh, REFRESH_MS);
  if (page?.getElementById("view")) {
    update(byId("view"), page.getElementById("view"));
    freshAt = new Date();
    showTrouble("");
    follow();
  } else if (response?.status === 401) {
    showTrouble("You are signed out. Reload to sign in.");
  } else {
    showTrouble(page?.getElementById("notice")?.textContent ?? "The connection is lost. Trying again.");
  }
}

// Deltas

let events = null;
let isRefreshDue = false;

function clearDraft(step = null) {
  const bubble = byId("draft").firstElementChild;
  for (const piece of [...bubble.children]) if (step === null || piece.step === step) piece.remove();
  byId("draft").hidden = !bubble.children.length;
}

function addDelta({ turn, step, text, aside }) {
  const draft = byId("draft");
  if (draft.turn !== turn) clearDraft();
  draft.turn = turn;
  const bubble = draft.firstElementChild;
  const piece = Object.assign(document.createElement("span"), { step, textContent: text ?? aside });
  if (text === undefined) piece.className = "aside";
  const last = bubble.lastElementChild;
  if (last?.step === step && !last.className && !piece.className) {
    last.textContent = (last.textContent + text).slice(-LONGEST_DRAFT);
  } else {
    bubble.append(piece);
  }
  while (bubble.children.length > 1 && bubble.textContent.length > LONGEST_DRAFT) bubble.firstChild.remove();
  draft.hidden = false;
}

function receive({ data }) {
  const event = JSON.parse(data);
  if (event.type === "delta") return addDelta(event);
  if (event.type === "reset") return clearDraft(event.step);
  if (event.type === "settlement" && byId("draft").turn === event.turn) byId("draft").hasSettled = true;
  if (isRefreshDue) return;
  isRefreshDue = true; // However many entries come, they cause a few refreshes a second.
  setTimeout(() => refresh().finally(() => (isRefreshDue = false)), 100);
}

// A browser has few connections to one host, so a hidden tab gives its own back.
function follow() {
  const draft = byId("draft");
  if (!draft) return;
  const { events: address, turn } = byId("composer").dataset;
  // The draft stays until the page has the answer that takes its place.
  if (draft.turn !== turn && (draft.hasSettled || !events)) {
    draft.hasSettled = false;
    clearDraft();
  }
  const stop = () => {
    events?.close();
    events = null;
    root.classList.remove("following");
  };
  if (!address || document.hidden) return stop();
  if (events) return;
  events = new EventSource(address);
  events.onopen = () => {
    clearDraft(); // The stream begins with the draft so far.
    root.classList.add("following");
  };
  events.onmessage = receive;
  events.onerror = stop; // The next refresh connects again.
}

// Actions

function confirmed({ title, text, verb }) {
  const dialog = byId("confirm");
  dialog.querySelector("h2").textContent = title;
  dialog.querySelector("p").textContent = text;
  dialog.querySelector(".danger").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

async function act(form, submitter) {
  // While the outcome is in doubt the key stays, so that trying again cannot do it twice.
  form.key ??= crypto.getRandomValues(new BigUint64Array(2)).join("");
  const address = form.getAttribute("action");
  const box = form.elements.message;
  const typed = box?.value;
  const body = new URLSearchParams(new FormData(form, submitter));
  body.set("once", form.key); // The server's own, for a browser without this script, changes at each refresh.
  const post = async () => {
    const response = await fetch(address, { method: "POST", body, headers: { Accept: "application/json" } });
    return { status: response.status, ...(await response.json()) };
  };
  let answer = await post();
  if (answer.status === 428) {
    if (!(await confirmed(answer))) return;
    body.set("confirmed", "yes");
    answer = await post();
  }
  if (answer.status !== 200) return toast(answer.text, true);
  if (form.key === body.get("once")) form.reset();
  else if (box?.value.startsWith(typed)) box.setRangeText("", 0, typed.length); // They have typed on.
  form.key = null;
  if (answer.location) {
    stored("sessionStorage", "said", answer.text);
    location.assign(answer.location);
  } else {
    toast(answer.text);
    await refresh();
  }
}

addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.hasAttribute("data-action")) return;
  event.preventDefault();
  if (form.hasAttribute("aria-busy")) return;
  form.setAttribute("aria-busy", "true");
  act(form, event.submitter)
    .catch(() => toast("The connection was lost, so that may or may not have been done. It is safe to try again.", true))
    .finally(() => form.removeAttribute("aria-busy"));
});

addEventListener("input", ({ target }) => {
  if (target.form) target.form.key = null;
});

addEventListener("change", ({ target }) => {
  if (target.matches("#filters select")) target.form.requestSubmit();
});

addEventListener("click", (event) => {
  const { target } = event;
  // By the second click of a double one, the next row's button may have moved under the pointer.
  if (event.detail > 1 && target.closest("[data-action] button, #confirm button")) event.preventDefault();
  if (target.closest("[data-theme-switch]")) switchTheme();
  if (target.closest("[data-help]")) byId("help").showModal();
});

// Keys

let lastKey = "";

function moveAmongRows(by) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const at = rows.indexOf(document.activeElement);
  rows[at < 0 ? 0 : at + by]?.focus();
}

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (!byId("view") || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (target.matches("#composer textarea") && key === "Enter" && !event.shiftKey) {
    event.preventDefault();
    return target.form.querySelector("button").click();
  }
  if (target.closest("input, textarea, select, dialog")) return;
  const page = lastKey === "g" && [...document.querySelectorAll("[data-go]")].find((it) => it.dataset.go === key);
  lastKey = key;
  if (page) page.click();
  else if (key === "j" || key === "k") moveAmongRows(key === "j" ? 1 : -1);
  else if (key === "?") byId("help").showModal();
  else if (key === "/") byId("search") ? byId("search").focus() : location.assign("sessions#search");
  else return;
  event.preventDefault();
});

addEventListener("beforeunload", () => root.classList.add("loading"));
addEventListener("pageshow", () => root.classList.remove("loading"));

addEventListener("DOMContentLoaded", () => {
  // A link with a wrong token is answered with the sign-in form, and no redirect.
  if (new URLSearchParams(location.search).has("token")) history.replaceState(null, "", "./");
  const said = stored("sessionStorage", "said");
  if (said) toast(said);
  stored("sessionStorage", "said", "");
  if (!byId("view")) return;
  follow();
  timer = setTimeout(refresh, REFRESH_MS);
  document.addEventListener("visibilitychange", refresh);
});
