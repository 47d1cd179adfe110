// This script labels images by keyboard. Every key has a button, which it presses.
// A key takes effect at once, and its labels join a queue that is saved in order, so a slow network loses none.

import { all, one, post, say } from "./console.js";
import { current, frameOf, go, isShortcut, links, neighbour, ownReview, showLabels } from "./lightbox.js";

const { url, pipeline, skip } = one("#review").dataset;
const followsQueue = skip !== "";
const labelNames = all("[data-label]").map((group) => group.dataset.label);
const answerNames = [...all("[data-completes]").map((group) => group.dataset.label), "unclear"];
// Only the last question leads on. After an earlier one, the next key may still be meant for this image.
const leadingOn = answerNames.slice(-2);

let anchor = null; // A run of images starts at this link.
let isLeaving = false;
let saving = Promise.resolve(true); // This settles when all is sent, to whether the last change was saved.
let savedAt = 0;
const unsaved = [];
const failedPositions = new Set();

function selected() {
  const ends = [anchor ?? current(), current()].map((link) => links().indexOf(link));
  return links().slice(Math.min(...ends), Math.max(...ends) + 1);
}

// Returns the reviewer's labels for an image, with those that are still on their way.
function ownLabels(link) {
  const waiting = unsaved.filter(({ run }) => run.includes(link)).map(({ labels }) => labels);
  return Object.assign({}, ownReview(link), ...waiting);
}

function isAnswered(link) {
  const { unclear, ...labels } = ownLabels(link);
  return Boolean(unclear) || answerNames.some((name) => labels[name] != null);
}

// Returns the labels that confirming would save. One that the reviewer has given, such as the location, stays.
function modelsLabels() {
  const own = ownLabels(current());
  return Object.fromEntries(Object.entries(frameOf(current()).suggested_labels).filter(([name]) => own[name] == null));
}

function showChoices() {
  const run = selected();
  const reviews = run.map(ownLabels);
  for (const link of links()) link.classList.toggle("selected", run.length > 1 && run.includes(link));
  for (const button of all("[data-labels]")) {
    const [[name, value]] = Object.entries(JSON.parse(button.dataset.labels));
    button.setAttribute("aria-pressed", reviews.every((review) => review[name] === value));
  }
  const [first, last] = [run[0], run.at(-1)].map((link) => frameOf(link).position);
  one("#selection").textContent = `Your labels for ${run.length > 1 ? `images ${first} to ${last}` : `image ${first}`}`;
  one("#saving").hidden = !unsaved.length;
  one("#unsaved").hidden = !failedPositions.size;
  one("#unsaved").textContent = `Not saved: image ${[...failedPositions].join(", ")}. Label again.`;
  one("#run").setAttribute("aria-pressed", anchor !== null);
  const canConfirm = run.length === 1 && !one("#blind").checked && Object.keys(modelsLabels()).length > 0;
  one("#confirm").disabled = !canConfirm && !isAnswered(current());
  one("#confirm span").textContent = isAnswered(current()) ? "Keep mine, and go on" : "Confirm";
}

async function advance(from) {
  anchor = null;
  if (!followsQueue) {
    go(from);
    if (neighbour(1)) go(neighbour(1));
    else say("That was the study’s last image.");
    return;
  }
  isLeaving = true;
  const skipped = isAnswered(from) ? 0 : 1; // An image that has an answer has left the queue.
  const wasSaving = unsaved.length > 0;
  if ((await saving) || !wasSaving) location.assign(`/review/next?pipeline=${pipeline}&skip=${Number(skip) + skipped}`);
  else isLeaving = false;
}

// Stores what the node says of some frames on their thumbnails.
function update(frames) {
  const byPlace = new Map(frames.map((frame) => [`${frame.image_id} ${frame.frame}`, frame]));
  for (const link of links()) {
    const shown = frameOf(link);
    const { review, reviews, disputed } = byPlace.get(`${shown.image_id} ${shown.frame}`) ?? shown;
    link.dataset.frame = JSON.stringify({ ...shown, review, reviews, disputed });
  }
  showLabels();
}

async function send({ run, labels, picture }) {
  const frames = run.map(frameOf);
  let saved = [];
  try {
    await (picture?.decode() ?? Promise.reject()).catch(() => {
      throw new Error("The image could not be shown.");
    });
    saved = await post(url, { frames: frames.map(({ image_id, frame }) => ({ image_id, frame })), labels });
    for (const { position } of frames) failedPositions.delete(position);
  } catch (error) {
    for (const { position } of frames) failedPositions.add(position);
    say(`Not saved. ${error.message}`, true);
  }
  unsaved.shift();
  savedAt = performance.now();
  update(saved);
  return saved.length > 0;
}

function save(labels, thenAdvance) {
  if (isLeaving) {
    sessionStorage.message = "A key came before this image was shown, and was not used.";
    return;
  }
  const change = { run: selected(), labels, picture: one("#stage img") };
  unsaved.push(change);
  saving = saving.then(() => send(change));
  anchor = null;
  showChoices();
  if (thenAdvance) advance(change.run.at(-1));
}

for (const button of all("[data-labels]")) {
  const labels = JSON.parse(button.dataset.labels);
  button.onclick = () => save(labels, leadingOn.some((name) => name in labels));
}
one("#skip").onclick = () => isLeaving || advance(current());
one("#confirm").onclick = () => (isAnswered(current()) ? one("#skip").click() : save(modelsLabels(), true));
one("#clear").onclick = () => save(Object.fromEntries(labelNames.map((name) => [name, null])), false);

// Colleagues' labels come with the page's refreshes. One that began before the last save is out of date.
document.addEventListener("polled", ({ detail: { page, askedAt } }) => {
  if (askedAt > savedAt) update(all(".strip a", page).map(frameOf));
});
addEventListener("beforeunload", (event) => unsaved.length && event.preventDefault());

let keepsRun = false; // A touch screen has no Shift key to hold.
one("#run").onclick = () => {
  anchor = anchor ? null : current();
  keepsRun = anchor !== null;
  showChoices();
};

function blind() {
  localStorage.blind = one("#blind").checked;
  document.body.classList.toggle("blind", one("#blind").checked);
  showChoices();
}
one("#blind").checked = localStorage.blind === "true";
one("#blind").onchange = blind;

// This listens in the capture phase, to note where a run starts before the lightbox moves.
function extend(event) {
  if (event.type === "keydown" ? !event.key.startsWith("Arrow") : !event.target.closest(".strip a, [data-step]")) return;
  keepsRun &&= anchor !== null;
  anchor = event.shiftKey || keepsRun ? (anchor ?? current()) : null;
}
document.addEventListener("keydown", extend, true);
document.addEventListener("click", extend, true);

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase().replace("backspace", "delete");
  const pressesControl = [" ", "enter"].includes(key) && event.target.matches("a:not(.strip a), button, input");
  if (!isShortcut(event) || pressesControl) return;
  if (key === "b" && followsQueue) history.back();
  const control = all("[data-key]").find((each) => each.dataset.key === key);
  if (!control) return;
  event.preventDefault();
  if (!event.repeat) control.click();
});

// A button that was clicked keeps no focus, or Enter would press it again on the next image.
document.addEventListener("pointerup", () => setTimeout(() => document.activeElement.blur()));
addEventListener("pageshow", () => (isLeaving = false));
document.addEventListener("shown", showChoices);
blind();
