// Labels images by keyboard. Every key has a button, which it presses.

import { all, one, post, say } from "./console.js";
import { current, frameOf, go, isShortcut, links, neighbour, showLabels } from "./lightbox.js";

const { url, pipeline, skip } = one("#review").dataset;
const followsQueue = skip !== "";
const labelNames = all("[data-label]").map((group) => group.dataset.label);
const completesReview = (name) => name === "unclear" || Boolean(one(`[data-label="${name}"][data-completes]`));

let anchor = null; // Where a run of images starts.
let saving = false;

function selected() {
  const ends = [anchor ?? current(), current()].map((link) => links().indexOf(link));
  return links().slice(Math.min(...ends), Math.max(...ends) + 1);
}

// What confirming would save. Null where the model made no call.
function modelsLabels() {
  const { suggested_labels: suggested, review } = frameOf(current());
  if (!Object.keys(suggested).length) return null;
  // A label that the reviewer has already given, such as the location, stays.
  return Object.fromEntries(Object.entries(suggested).filter(([name]) => completesReview(name) || review?.[name] == null));
}

function showChoices() {
  const run = selected(), reviews = run.map((link) => frameOf(link).review);
  for (const link of links()) link.classList.toggle("selected", run.length > 1 && run.includes(link));
  for (const button of all("[data-labels]")) {
    const [[name, value]] = Object.entries(JSON.parse(button.dataset.labels));
    button.setAttribute("aria-pressed", reviews.every((review) => review?.[name] === value));
  }
  const [first, last] = [run[0], run.at(-1)].map((link) => frameOf(link).position);
  one("#selection").textContent = `Your labels for ${run.length > 1 ? `images ${first} to ${last}` : `image ${first}`}`;
  one("#run").setAttribute("aria-pressed", anchor !== null);
  one("#confirm").disabled = run.length > 1 || one("#blind").checked || !modelsLabels();
}

function advance(from, skipped = 0) {
  anchor = null;
  if (followsQueue) {
    saving = true; // Keys that are pressed while the next page loads belong to no image.
    return location.assign(`/review/next?pipeline=${pipeline}&skip=${Number(skip) + skipped}`);
  }
  go(from);
  if (neighbour(1)) go(neighbour(1));
  else say("That was the study’s last image.");
}

async function save(labels, thenAdvance) {
  // A label is for an image that the reviewer has seen.
  if (saving || (thenAdvance && !one("#stage img")?.naturalWidth)) return;
  const run = selected(), shown = current();
  const frames = run.map(frameOf).map(({ image_id, frame }) => ({ image_id, frame }));
  saving = true;
  try {
    for (const saved of await post(url, { frames, labels })) {
      const link = run.find((each) => frameOf(each).image_id === saved.image_id && frameOf(each).frame === saved.frame);
      link.dataset.frame = JSON.stringify(saved);
    }
  } catch (error) {
    return say(`Not saved. ${error.message}`, true);
  } finally {
    saving = false;
  }
  anchor = null;
  showLabels();
  if (thenAdvance && current() === shown) advance(run.at(-1));
}

for (const button of all("[data-labels]")) {
  const labels = JSON.parse(button.dataset.labels);
  button.onclick = () => save(labels, Object.keys(labels).some(completesReview));
}
one("#confirm").onclick = () => save(modelsLabels(), true);
one("#skip").onclick = () => saving || advance(current(), 1);
one("#clear").onclick = () => save(Object.fromEntries(labelNames.map((name) => [name, null])), false);

let keepsRun = false; // For a touch screen, which has no Shift key.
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

// Before the lightbox moves.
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
addEventListener("pageshow", () => (saving = false));
document.addEventListener("shown", showChoices);
blind();
