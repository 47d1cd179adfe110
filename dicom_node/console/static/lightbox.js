// This script shows one of a study's images at a time. The address's fragment says which.

import { all, localTime, one } from "./console.js";

const PICTURES_AHEAD = 3;

const hiddenLayers = new Set();
// Only the review page names the reviewer who is logged in.
const { reviewer } = one("#review")?.dataset ?? {};

export const links = () => all(".strip a");
export const frameOf = (link) => JSON.parse(link.dataset.frame);
export const current = () => links().find((link) => link.hash === location.hash) ?? one(".strip [data-opens]") ?? links()[0];
export const ownReview = (link) => frameOf(link).reviews.find((review) => review.reviewer === reviewer);

export function go(link) {
  if (!link) return;
  history.replaceState(null, "", link.hash);
  show();
}

export const neighbour = (step) => links()[links().indexOf(current()) + step];

function picture(source, className = "") {
  return Object.assign(new Image(), { src: source, alt: "", className });
}

let preloaded = [];

// The elements are made anew, so that one image never shows under another's finding.
function showPicture(link) {
  const frame = frameOf(link);
  const { source } = link.dataset;
  const stage = one("#stage");
  const hasFailed = (image) => image.complete && !image.naturalWidth;
  const fetched = (wanted) => preloaded.find((each) => each.getAttribute("src") === wanted && !hasFailed(each));
  const image = fetched(source) ?? picture(source);
  image.alt = `Image ${frame.position}`;
  image.onerror = async () => {
    const answer = await fetch(source).then((response) => response.json()).catch(() => ({}));
    if (image.isConnected) stage.replaceChildren(answer.detail ?? "The image cannot be loaded.");
  };
  const layers = [frame.outline && "outline", frame.sites.length && "sites"].filter(Boolean);
  stage.replaceChildren(image, ...layers.map((layer) => picture(`${source}/${layer}`, `answer ${layer}`)));
  stage.dataset.source = source;
  const next = links().indexOf(link) + 1;
  const sources = links().slice(next, next + PICTURES_AHEAD).map((each) => each.dataset.source);
  preloaded = sources.map((each) => fetched(each) ?? picture(each));
}

function showReviews(frame) {
  const paragraph = (textContent, className) => Object.assign(document.createElement("p"), { textContent, className });
  const lines = frame.reviews.map((review) => {
    const isOwn = review.reviewer === reviewer;
    const name = isOwn ? "You" : review.reviewer.replace(/^account /, "");
    // A blind review hides the colleagues' answers along with the model's.
    return paragraph(`${name}, ${localTime(review.reviewed_at)}: ${review.summary.join(", ")}.`, isOwn ? "" : "answer");
  });
  if (frame.disputed.length) {
    lines.push(paragraph("The reviewers disagree. A disputed label is not used until they agree.", "notice bad answer"));
  }
  one("#reviewed").replaceChildren(...(lines.length ? lines : ["Not reviewed."]));
}

function centre(link) {
  const list = link?.closest("ol");
  if (list) list.scrollLeft = link.parentNode.offsetLeft - (list.clientWidth - link.clientWidth) / 2;
}

let centred;
function show() {
  const link = current();
  if (!link) return;
  const frame = frameOf(link);
  const stage = one("#stage");
  if (stage.dataset.source !== link.dataset.source) showPicture(link);
  for (const box of all("[data-layer]")) {
    box.checked = !hiddenLayers.has(box.dataset.layer);
    for (const layer of all(`.${box.dataset.layer}`, stage)) layer.hidden = !box.checked;
  }
  for (const each of all(".strip a, .bars a")) {
    each.setAttribute("aria-current", each.getAttribute("href") === link.hash);
  }
  if (centred !== link) all(".strip, .bars").forEach((list) => centre(one('[aria-current="true"]', list)));
  centred = link;
  one("#place").textContent = `Image ${frame.position} of ${links().length}`;
  one("#caption").textContent = frame.caption;
  one("#finding").replaceChildren(link.nextElementSibling.content.cloneNode(true));
  showReviews(frame);
  document.dispatchEvent(new Event("shown"));
}

// Writes the reviewers' labels on the thumbnails. A reviewer sees their own, and otherwise the agreed ones.
export function showLabels() {
  for (const link of links()) {
    const { review, disputed } = frameOf(link);
    const badge = one(".labelled", link);
    const caption = (ownReview(link) ?? review)?.caption ?? "";
    badge.textContent = disputed.length && !ownReview(link) ? "Disputed" : caption;
    badge.classList.toggle("disputed", disputed.length > 0);
    badge.classList.toggle("answer", !ownReview(link));
  }
  show();
}

// Goes to the next image that has a caption, and from the last such back to the first.
function goToCaption(caption) {
  const alike = links().filter((link) => frameOf(link).caption === caption);
  go(alike[(alike.indexOf(current()) + 1) % alike.length]);
}

function toggle(layers, visible) {
  for (const layer of layers) hiddenLayers[visible ? "delete" : "add"](layer);
  show();
}

export function isShortcut(event) {
  const isTyping = event.target.matches("input:not([type=checkbox]), select, textarea");
  return !(isTyping || event.ctrlKey || event.metaKey || event.altKey);
}

document.addEventListener("keydown", (event) => {
  if (!isShortcut(event) || !current()) return;
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) {
    event.preventDefault();
    go(neighbour(step));
  }
  if (event.key.toLowerCase() === "o") toggle(["outline", "sites"], hiddenLayers.size > 0);
});

document.addEventListener("click", (event) => {
  const { step, layer, caption } = event.target.dataset;
  const link = event.target.closest(".lightbox a[href^='#']");
  if (step) go(neighbour(Number(step)));
  if (caption) goToCaption(caption);
  if (layer) toggle([layer], event.target.checked);
  if (link) {
    event.preventDefault();
    go(links().find((each) => each.hash === link.getAttribute("href")));
  }
});

addEventListener("hashchange", show);
document.addEventListener("refreshed", showLabels);
showLabels();
