// Every page uses this script. It posts forms to the API, and keeps the regions marked `data-live` current.

const REFRESH_MS = 3000;
const SESSION_CHECK_MS = 30000;
const STALE = 409;

const otherTabs = new BroadcastChannel("logout");

export const one = (selector, within = document) => within.querySelector(selector);
export const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Posts JSON or a form's files, and returns the answer. An error's message is meant for the user.
export async function post(url, body) {
  const headers = { "X-CSRF-Token": one("meta[name=csrf-token]").content };
  if (!(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(url, { method: "POST", headers, body }).catch(() => {
    throw new Error("The node does not answer, so this may not have been saved.");
  });
  if (response.status === 401) logInAgain();
  const answer = await response.json().catch(() => ({ detail: "The node failed. Its log says why." }));
  if (!response.ok) throw Object.assign(new Error(answer.detail), { status: response.status });
  return answer;
}

let toastTimer;

// Shows a message at the foot of the page for a few seconds.
export function say(message, failed = false) {
  const toast = Object.assign(one("#toast"), { textContent: message, hidden: !message });
  toast.classList.toggle("bad", failed);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), failed ? 15000 : 6000);
}

export function localTime(iso, length = 16) {
  const moment = new Date(iso);
  return new Date(moment - moment.getTimezoneOffset() * 60000).toISOString().replace("T", " ").slice(0, length);
}

function logInAgain() {
  sessionStorage.message = "Your session has ended. Log in again.";
  location.replace(`/login?next=${encodeURIComponent(location.pathname)}`);
}

function localise(within) {
  for (const time of all("time", within)) time.textContent = localTime(time.dateTime, time.dataset.length);
}

const bodyChanges = new WeakMap();

// Passes a form's values through `change` before they are posted.
export const sendWith = (form, change) => bodyChanges.set(form, change);

function bodyOf(form) {
  const data = new FormData(form);
  if (form.enctype === "multipart/form-data") return data;
  const values = Object.fromEntries([...data].filter(([name, value]) => value !== "" || name === form.dataset.keepEmpty));
  if (bodyChanges.has(form)) return bodyChanges.get(form)(values);
  return "asList" in form.dataset ? [values] : values;
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  const { confirm: question, then } = form.dataset;
  if (form.method !== "post") return;
  event.preventDefault();
  if (question && !confirm(question)) return;
  const output = one("output", form);
  const button = one("button", form);
  button.disabled = true;
  submitting.add(form);
  try {
    const { message, secret } = await post(form.getAttribute("action"), bodyOf(form));
    if ("logout" in form.dataset) otherTabs.postMessage("");
    if (then) {
      sessionStorage.message = message;
      return location.replace(then);
    }
    if (output) output.textContent = "";
    if (secret) reveal(message, secret);
    else say(message);
    if (!("live" in form.dataset)) form.reset();
    form.closest(".popup")?.removeAttribute("open");
    editedFields.delete(form);
    submitting.delete(form);
    await refresh();
  } catch (error) {
    submitting.delete(form);
    if (error.status === STALE) {
      say(error.message, true);
      await refresh(form);
    } else if (output) output.textContent = error.message;
    else say(error.message, true);
  } finally {
    button.disabled = false;
  }
});

function reveal(message, secret) {
  one("#secret").hidden = false;
  one("#secret p").textContent = message;
  Object.assign(one("#secret input"), { value: secret }).select();
  one("#secret").scrollIntoView({ block: "nearest" });
}

// This keeps each region's markup as the node last sent it, since scripts and readers change the page itself.
const sent = new Map(all("[data-live]").map((region) => [region.id, region.innerHTML]));
// This keeps the names of the fields that the user has changed in each form.
const editedFields = new WeakMap();
const submitting = new Set();

document.addEventListener("input", ({ target: { form, name } }) => {
  if (form) editedFields.set(form, new Set([...(editedFields.get(form) ?? []), name]));
});

const pathOf = (form) => form.getAttribute("action").split("?")[0];
const isInUse = (form) => editedFields.has(form) || Boolean(form.closest(".popup[open]"));

// Moves what the user has entered from a form to its successor in a refreshed region.
// The form goes on naming the version for which it was begun, until the user has been told that this is stale.
function carryOver(form, successor, isToldStale) {
  for (const field of all("[name]", form)) {
    const twin = successor.elements.namedItem(field.name);
    const isKept = field.type === "hidden" ? !isToldStale : editedFields.get(form)?.has(field.name);
    if (twin && isKept) Object.assign(twin, { value: field.value, checked: field.checked });
  }
  if (!isToldStale) successor.setAttribute("action", form.getAttribute("action"));
  if (editedFields.has(form)) editedFields.set(successor, editedFields.get(form));
  if (form.closest(".popup[open]")) successor.closest(".popup")?.setAttribute("open", "");
}

function replaceRegion(region, fresh, staleForm) {
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  const successorOf = (form) => all("form[action]", fresh).find((each) => pathOf(each) === pathOf(form));
  sent.set(fresh.id, fresh.innerHTML);
  localise(fresh);
  region.replaceWith(fresh);
  for (const form of all("form[action]", region).filter(isInUse)) {
    if (successorOf(form)) carryOver(form, successorOf(form), form === staleForm);
  }
  if (focused?.form && focused.name) {
    successorOf(focused.form)?.elements.namedItem(focused.name)?.focus({ preventScroll: true });
  } else if (focused?.href) {
    all("a", fresh).find((link) => link.href === focused.href)?.focus({ preventScroll: true });
  }
  fresh.dispatchEvent(new Event("refreshed", { bubbles: true }));
}

let newestShownAt = 0;

// Fetches the page again, and replaces the regions that have changed. `staleForm` has just been refused.
async function refresh(staleForm = null) {
  const askedAt = performance.now();
  const response = await fetch(location.href, { headers: { "X-Background": "1" } }).catch(() => null);
  if (response?.status === 401) return logInAgain();
  if ([403, 404].includes(response?.status)) return location.reload(); // The patient may have been erased.
  one("#offline").hidden = Boolean(response) && response.status < 500;
  if (!response?.ok) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (askedAt < newestShownAt && !staleForm) return; // A slow network can deliver answers out of order.
  newestShownAt = askedAt;
  for (const fresh of all("[data-live]", page)) {
    const region = document.getElementById(fresh.id);
    if (!region) continue;
    const isAwaited = [...submitting].some((form) => region.contains(form));
    // A region that is a single form keeps the values from which the user's edits started.
    const isEditedForm = editedFields.has(region) && region !== staleForm;
    const isChanged = sent.get(fresh.id) !== fresh.innerHTML || region.contains(staleForm);
    if (isChanged && !isAwaited && !isEditedForm) replaceRegion(region, fresh, staleForm);
  }
  document.dispatchEvent(new CustomEvent("polled", { detail: { page, askedAt } }));
}

async function keepCurrent() {
  const changesOften = Boolean(one('[data-live=""]'));
  for (;;) {
    const wait = changesOften && !document.hidden ? REFRESH_MS : SESSION_CHECK_MS;
    await new Promise((wake) => setTimeout(wake, wait));
    await refresh().catch(() => (one("#offline").hidden = false));
  }
}

function closePopups(except = null) {
  for (const popup of all(".popup[open]").filter((each) => each !== except)) {
    if (popup.contains(document.activeElement)) one("summary", popup).focus();
    popup.open = false;
  }
}

// A new link that is opened in the tab of an old one changes only the fragment, and loads no page.
function readFragment() {
  for (const input of all("[data-from-fragment]")) {
    input.value = location.hash.slice(1);
    one("output", input.form).textContent = "";
  }
}

document.addEventListener("keydown", (event) => event.key === "Escape" && closePopups());
document.addEventListener("click", (event) => closePopups(event.target.closest(".popup")));
addEventListener("hashchange", readFragment);

localise(document);
readFragment();
say(sessionStorage.message ?? "");
sessionStorage.removeItem("message");
if ("loggedIn" in document.body.dataset) {
  keepCurrent();
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  otherTabs.onmessage = logInAgain;
}
