// Shows one of a study's images at a time. The address's fragment says which.

import { all, localTime, one } from "./console.js";

const hiddenLayers = new Set();

export const links = () => all(".strip a");
export const frameOf = (link) => JSON.parse(link.dataset.frame);
export const current = () => links().find((link) => link.hash === location.hash) ?? links()[0];

export function go(link) {
  if (!link) return;
  history.replaceState(null, "", link.hash);
  show();
}

export const neighbour = (step) => links()[links().indexOf(current()) + step];

function picture(source, className = "") {
  return Object.assign(new Image(), { src: source, alt: "", className });
}

let ahead;
function show() {
  const link = current();
  if (!link) return;
  const frame = frameOf(link), { source } = link.dataset, stage = one("#stage");
  if (stage.dataset.source !== source) {
    // New elements, so that one image never shows under another's finding.
    const image = ahead?.getAttribute("src") === source && ahead.naturalWidth ? ahead : picture(source);
    image.alt = `Image ${frame.position}`;
    image.onerror = async () => {
      const answer = await fetch(source).then((response) => response.json()).catch(() => ({}));
      if (image.isConnected) stage.replaceChildren(answer.detail ?? "The image cannot be loaded.");
    };
    const layers = [frame.outline && "outline", frame.sites.length && "sites"].filter(Boolean);
    stage.replaceChildren(image, ...layers.map((layer) => picture(`${source}/${layer}`, `answer ${layer}`)));
    stage.dataset.source = source;
    ahead = neighbour(1) && picture(neighbour(1).dataset.source);
  }
  for (const box of all("[data-layer]")) {
    box.checked = !hiddenLayers.has(box.dataset.layer);
    for (const layer of all(`.${box.dataset.layer}`, stage)) layer.hidden = !box.checked;
  }
  for (const each of all(".strip a, .bars a")) {
    each.setAttribute("aria-current", each.getAttribute("href") === link.hash);
  }
  one(".strip").scrollLeft = link.parentNode.offsetLeft - (one(".strip").clientWidth - link.clientWidth) / 2;
  one("#place").textContent = `Image ${frame.position} of ${links().length}`;
  one("#finding").replaceChildren(link.nextElementSibling.content.cloneNode(true));
  const labels = described(frame.review).join(", ");
  one("#reviewed").textContent = labels
    ? `Reviewed by ${frame.review.reviewer.replace(/^account /, "")}, ${localTime(frame.review.reviewed_at)}: ${labels}.`
    : "Not reviewed.";
  document.dispatchEvent(new Event("shown"));
}

const described = (review) => review?.summary ?? [];

export function showLabels() {
  for (const link of links()) {
    const labels = described(frameOf(link).review);
    one(".labelled", link).textContent = labels.join(" · ").replace(/(no )?active UC · (?=Mayo)|active | colon/g, "");
  }
  show();
}

function toggle(layers, visible) {
  for (const layer of layers) hiddenLayers[visible ? "delete" : "add"](layer);
  show();
}

export function isShortcut(event) {
  const isTyping = event.target.matches("input:not([type=checkbox]), select");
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
  const { step, layer } = event.target.dataset, link = event.target.closest(".lightbox a[href^='#']");
  if (step) go(neighbour(Number(step)));
  if (layer) toggle([layer], event.target.checked);
  if (link) {
    event.preventDefault();
    go(links().find((each) => each.hash === link.getAttribute("href")));
  }
});

addEventListener("hashchange", show);
document.addEventListener("refreshed", showLabels);
showLabels();
