// This script shows what the node pushes for one room. Whenever that may be out of date, it shows no patient.

const SILENCE_MS = 7000; // The node sends the screen every 2 seconds.
const RETRY_MS = 2000;
const MAX_TRIES = 3;
const LOST = "No connection to the node. Trying again…";
const BASIS = { provisional: "Provisional", reported: "As in the report" };

const one = (selector, within = document) => within.querySelector(selector);
const stills = one("#stills");

// This holds each still that is on the screen, by its figure.
const shown = new WeakMap();
// This counts the failures of each path that could not be loaded.
const failures = new Map();
let source;
let timer;
let isLoading = false;

// The patient and the pictures change in one step, so that no picture is ever under another's name.
function show({ study = null, message = "", warnings = [] }) {
  for (const field of document.querySelectorAll("[data-field]")) setText(field, study?.[field.dataset.field] ?? "");
  const figures = (study?.stills ?? []).map(figureOf);
  if (figures.length !== stills.children.length || figures.some((each, place) => each !== stills.children[place])) {
    stills.replaceChildren(...figures);
  }
  if (!study) failures.clear();
  one("#patient").hidden = stills.hidden = !study;
  one("#research").hidden = !study || study.validated;
  one("#sites").hidden = !study?.sites_may_move;
  setText(one("#message"), message);
  const age = study ? `The last still is ${inWords(study.idle_seconds)} old.` : "";
  setText(one("#age"), age);
  setText(one("#warnings"), [...(study?.is_old ? [`${age} Check that this is the patient in the room.`] : []), ...warnings].join(" "));
  document.body.classList.remove("lost");
  loadPictures();
}

// A screen reader would repeat a text that is set again.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const inWords = (seconds) => (seconds < 60 ? `${seconds} s` : `${Math.floor(seconds / 60)} min`);

function figureOf(still) {
  const id = `still-${still.image_id}-${still.frame}`;
  const figure = document.getElementById(id) ?? one("#still").content.firstElementChild.cloneNode(true);
  const overlay = one(".overlay", figure);
  if (overlay.getAttribute("src") !== still.overlay) overlay.removeAttribute("src");
  if (!still.overlay && figure.dataset.missing === "overlay") delete figure.dataset.missing;
  figure.id = id;
  Object.assign(figure.dataset, { status: still.status, positive: still.positive });
  shown.set(figure, still);
  writeCaption(figure);
  return figure;
}

function writeCaption(figure) {
  const still = shown.get(figure);
  const fault = figure.dataset.missing ? `The ${figure.dataset.missing} cannot be shown. ` : "";
  setText(one(".position", figure), still.frame > 1 ? `${still.position}, frame ${still.frame}` : `${still.position}`);
  setText(one(".statement", figure), fault + still.statement);
  setText(one(".basis", figure), BASIS[still.status] ?? "");
}

// Yields each picture and overlay that has yet to be loaded, with those of the newest still first.
function* unloaded() {
  for (const figure of stills.children) {
    const { image_id, frame, overlay } = shown.get(figure);
    const paths = { picture: `/api/images/${image_id}/frames/${frame}?size=screen`, overlay };
    for (const [part, path] of Object.entries(paths)) {
      const isGivenUp = failures.get(path) >= MAX_TRIES;
      if (path && !isGivenUp && !one(`.${part}`, figure).hasAttribute("src")) yield { figure, part, path };
    }
  }
}

// The node draws one picture at a time, so a burst of requests would make the newest still wait.
async function loadPictures() {
  if (isLoading) return;
  isLoading = true;
  const failed = new Set(); // They are tried again with the next screen.
  for (let next; (next = [...unloaded()].find(({ path }) => !failed.has(path))); ) {
    const { figure, part, path } = next;
    const image = Object.assign(one(`.${part}`, figure), { src: path });
    try {
      await image.decode();
      if (figure.dataset.missing === part) delete figure.dataset.missing;
    } catch {
      if (image.hasAttribute("src")) figure.dataset.missing ??= part; // Otherwise its marks have changed.
      image.removeAttribute("src");
      failed.add(path);
      failures.set(path, (failures.get(path) ?? 0) + 1);
    }
    writeCaption(figure);
  }
  isLoading = false;
}

function connect() {
  source = new EventSource(document.body.dataset.events);
  source.onmessage = ({ data }) => {
    after(SILENCE_MS, disconnect);
    show(JSON.parse(data));
  };
  source.onerror = async () => {
    const wasRefused = source.readyState === EventSource.CLOSED;
    disconnect();
    if (wasRefused) await explainRefusal();
  };
  after(SILENCE_MS, disconnect);
}

function disconnect() {
  source.close();
  if (!document.body.classList.contains("lost")) showLoss(LOST);
  after(RETRY_MS, connect);
}

function showLoss(message) {
  show({ message });
  document.body.classList.add("lost");
}

// An EventSource does not tell why it was refused.
async function explainRefusal() {
  const signal = AbortSignal.timeout(RETRY_MS / 2);
  const response = await fetch(document.body.dataset.events, { headers: { "X-Background": "1" }, signal }).catch(() => null);
  if (response?.status === 401) {
    sessionStorage.message = "Your session has ended. Log in again.";
    location.replace(`/login?next=${encodeURIComponent(location.pathname)}`);
  } else if (response && !response.ok) {
    const { detail } = await response.json().catch(() => ({}));
    if (source.readyState === EventSource.CLOSED) showLoss(detail ?? LOST);
  }
}

function after(milliseconds, step) {
  clearTimeout(timer);
  timer = setTimeout(step, milliseconds);
}

// A browser keeps a page that was left, and would show it again as it was.
addEventListener("pagehide", disconnect);
connect();
