// This script lets an administrator tick studies on the worklist, and apply one action to them all.

import { all, one, sendWith } from "./console.js";

const form = one("#bulk");
// This holds each ticked study's etag as it was then. The boxes are replaced whenever the list updates itself.
const ticked = new Map();
const boxes = () => all("[data-study]");
const numberOf = (box) => Number(box.dataset.study);
const field = (name) => form.elements.namedItem(name);
let newestSeen = 0;

function show() {
  const listed = new Set(boxes().map(numberOf));
  for (const study of ticked.keys()) if (!listed.has(study)) ticked.delete(study);
  for (const box of boxes()) box.checked = ticked.has(numberOf(box));
  if (listed.size) one("#tick-all").checked = ticked.size === listed.size;
  if (!ticked.size) newestSeen = Math.max(0, ...listed);
  form.hidden = !ticked.size;
  const scope = field("scope");
  const action = field("action");
  scope.options[0].text = `The ${ticked.size === 1 ? "ticked study" : `${ticked.size} ticked studies`}`;
  for (const input of all("[data-for]", form)) input.hidden = input.disabled = input.dataset.for !== action.value;
  const warning = action.value === "discard" ? " Their images and results are deleted from the node." : "";
  const studies = scope.selectedOptions[0].text.toLowerCase();
  form.dataset.confirm = `${action.selectedOptions[0].text} ${studies}?${warning}`;
}

if (form) {
  sendWith(form, ({ scope, ...values }) =>
    scope === "all"
      ? { ...values, before: newestSeen + 1 }
      : { ...values, studies: [...ticked.keys()], etags: Object.fromEntries(ticked) });
  document.addEventListener("change", ({ target }) => {
    const changed = boxes().filter((box) => target.id === "tick-all" || box === target);
    for (const box of changed) {
      if (target.checked) ticked.set(numberOf(box), box.dataset.etag);
      else ticked.delete(numberOf(box));
    }
    show();
  });
  form.addEventListener("reset", () => {
    ticked.clear();
    setTimeout(show);
  });
  document.addEventListener("refreshed", show);
  show();
}
