// What every page shares: forms that post to the API, and regions that keep themselves current.

const REFRESH_MS = 3000;
const SESSION_CHECK_MS = 30000;

export const one = (selector, within = document) => within.querySelector(selector);
export const all = (selector, within = document) => [...within.querySelectorAll(selector)];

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
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

let toastTimer;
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

// Has a form's values pass through `change` before they are posted.
export const sendWith = (form, change) => bodyChanges.set(form, change);

function bodyOf(form) {
  const data = new FormData(form);
  if (form.enctype === "multipart/form-data") return data;
  const values = Object.fromEntries([...data].filter(([name, value]) => value !== "" || name === form.dataset.keepEmpty));
  if (bodyChanges.has(form)) return bodyChanges.get(form)(values);
  return "asList" in form.dataset ? [values] : values;
}

document.addEventListener("submit", async (event) => {
  const form = event.target, { confirm: question, then } = form.dataset;
  if (form.method !== "post") return;
  event.preventDefault();
  if (question && !confirm(question)) return;
  const output = one("output", form), button = one("button", form);
  button.disabled = true;
  try {
    const { message, secret } = await post(form.getAttribute("action"), bodyOf(form));
    if (then) {
      sessionStorage.message = message;
      return location.replace(then);
    }
    if (output) output.textContent = "";
    if (secret) reveal(message, secret);
    else say(message);
    if (!("live" in form.dataset)) form.reset();
    form.closest(".popup")?.removeAttribute("open");
    await refresh(true);
  } catch (error) {
    if (output) output.textContent = error.message;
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

// Each region's text as the node last sent it, since scripts and readers change the page itself.
const sent = new Map(all("[data-live]").map((region) => [region.id, region.innerHTML]));
const edited = new WeakSet();
document.addEventListener("input", (event) => edited.add(event.target.form?.closest("[data-live]") ?? document));

async function refresh(afterAction = false) {
  const response = await fetch(sent.size ? location.href : "/api/me", { headers: { "X-Background": "1" } })
    .catch(() => null);
  if (response?.status === 401) return logInAgain();
  one("#offline").hidden = response?.ok ?? false;
  if (!response?.ok || !sent.size) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const fresh of all("[data-live]", page)) {
    const region = document.getElementById(fresh.id);
    const inUse = region && (edited.has(region) || one(".popup[open]", region));
    if (!region || sent.get(fresh.id) === fresh.innerHTML || (inUse && !afterAction)) continue;
    const focused = region.contains(document.activeElement) && document.activeElement.getAttribute("href");
    sent.set(fresh.id, fresh.innerHTML);
    localise(fresh);
    region.replaceWith(fresh);
    all("a", fresh).find((link) => link.getAttribute("href") === focused)?.focus({ preventScroll: true });
    fresh.dispatchEvent(new Event("refreshed", { bubbles: true }));
  }
}

async function keepCurrent() {
  const isBusy = sent.size && !one("[data-live=on-action]");
  for (;;) {
    await new Promise((wake) => setTimeout(wake, isBusy && !document.hidden ? REFRESH_MS : SESSION_CHECK_MS));
    await refresh().catch(() => (one("#offline").hidden = false));
  }
}

localise(document);
say(sessionStorage.message ?? "");
sessionStorage.removeItem("message");
for (const input of all("[data-from-fragment]")) input.value = location.hash.slice(1);
if ("loggedIn" in document.body.dataset) {
  keepCurrent();
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}
