// Lets an administrator tick studies on the worklist, and apply one action to them all.

import { all, one, sendWith } from "./console.js";

const form = one("#bulk");
// Kept apart from the boxes, which are replaced whenever the list updates itself.
const ticked = new Set();
const boxes = () => all("[data-study]");
const numberOf = (box) => Number(box.dataset.study);
const field = (name) => form.elements.namedItem(name);
let newestSeen = 0;

function show() {
  const listed = new Set(boxes().map(numberOf));
  for (const study of ticked) if (!listed.has(study)) ticked.delete(study);
  for (const box of boxes()) box.checked = ticked.has(numberOf(box));
  if (listed.size) one("#tick-all").checked = ticked.size === listed.size;
  if (!ticked.size) newestSeen = Math.max(0, ...listed);
  form.hidden = !ticked.size;
  const [scope, action] = [field("scope"), field("action")];
  scope.options[0].text = `The ${ticked.size === 1 ? "ticked study" : `${ticked.size} ticked studies`}`;
  for (const input of all("[data-for]", form)) input.hidden = input.disabled = input.dataset.for !== action.value;
  const warning = action.value === "discard" ? " Their images and results are deleted from the node." : "";
  const studies = scope.selectedOptions[0].text.toLowerCase();
  form.dataset.confirm = `${action.selectedOptions[0].text} ${studies}?${warning}`;
}

if (form) {
  sendWith(form, ({ scope, ...values }) =>
    scope === "all" ? { ...values, before: newestSeen + 1 } : { ...values, studies: [...ticked] });
  document.addEventListener("change", ({ target }) => {
    for (const box of target.id === "tick-all" ? boxes() : target.dataset.study ? [target] : []) {
      ticked[target.checked ? "add" : "delete"](numberOf(box));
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
