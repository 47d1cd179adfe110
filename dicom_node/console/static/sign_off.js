// This script runs the sign-off page: the images, the drawing tools and the report form.

import { all, one, post, say } from "./console.js";
import { Easel } from "./easel.js";

const STALE_CHECK_MS = 5000;

const { url } = one("#sign-off").dataset;
const report = JSON.parse(one("#sign-off").dataset.report);
const form = one("#signature");
const thumbnails = all(".thumbnails button");
const signed = report.verification;

let entries = { ...(signed?.entries ?? report.model_entries) };
const touched = new Set(); // The clinician has set these items, so no other item changes them.
let drawings = Object.fromEntries((signed?.drawings ?? []).map((drawing) => [drawing.position, drawing]));
const undoStack = [];
let position = report.opens_at;
let isEdited = false;
let checking = Promise.resolve();

const easel = new Easel(one("#easel canvas"), changeDrawing);
const rejects = () => form.elements.reject.checked;

function showImage(next) {
  const thumbnail = thumbnails.find((each) => Number(each.dataset.position) === next);
  if (!thumbnail) return;
  position = next;
  for (const each of thumbnails) each.setAttribute("aria-current", each === thumbnail);
  const strip = one(".thumbnails");
  strip.scrollLeft = thumbnail.offsetLeft - (strip.clientWidth - thumbnail.clientWidth) / 2;
  one("#caption").textContent = thumbnail.dataset.caption;
  easel.load(thumbnail.dataset.source).catch(() => {
    if (position === next) say(`Image ${next} cannot be shown.`, true);
  });
  showMarks();
}

function showMarks() {
  const models = rejects() ? null : report.marks.find((marks) => marks.position === position);
  const own = drawings[position];
  const marks = { outline: own?.outline ?? models?.outline ?? [], sites: own?.sites ?? models?.sites ?? [] };
  easel.show(marks, Boolean(own?.outline));
  if (one("#undo")) one("#undo").disabled = !undoStack.length;
}

function changeDrawing(change) {
  undoStack.push({ position, drawings });
  drawings = { ...drawings, [position]: { ...drawings[position], position, ...change } };
  isEdited = true;
  showMarks();
  showForm();
}

function showForm() {
  for (const item of all("[data-item]")) {
    for (const button of all("button", item)) {
      button.setAttribute("aria-pressed", JSON.parse(button.dataset.value) === entries[item.dataset.item]);
    }
  }
  const differs = Object.entries(report.model_entries).some(([name, value]) => entries[name] !== value);
  const isAmended = differs || Object.keys(drawings).length > 0;
  one("#sign").textContent = rejects() ? "Reject and sign" : isAmended ? "Sign as amended" : "Accept and sign";
}

// The node works out totals and implied values, so that the page shows all that will be signed.
function check() {
  const asked = entries;
  checking = post(`${url}/check`, { entries: asked }).then(
    (answer) => {
      if (entries !== asked) return;
      entries = answer.entries;
      showCheck(answer.totals, "");
    },
    (error) => entries === asked && showCheck({}, error.message),
  );
  showForm();
}

function showCheck(totals, problem) {
  one("output", form).textContent = problem;
  for (const total of all("[data-total]")) {
    const value = totals[total.dataset.total];
    total.textContent = value === undefined ? "" : `Total ${value} of ${total.dataset.maximum}`;
  }
  showForm();
}

function choose(name, value) {
  const next = { ...entries, [name]: value };
  touched.add(name);
  if (entries[name] === value) {
    delete next[name];
    touched.delete(name);
  }
  for (const { dataset } of all("[data-item]")) {
    if (dataset.follows.split(" ").includes(name) && !touched.has(dataset.item)) delete next[dataset.item];
  }
  entries = next;
  isEdited = true;
  check();
}

for (const item of all("[data-item]")) {
  for (const button of all("button", item)) {
    button.onclick = () => choose(item.dataset.item, JSON.parse(button.dataset.value));
  }
}

form.elements.reject.checked = signed?.decision === "rejected";
form.elements.reject.onchange = () => {
  const own = Object.fromEntries(Object.entries(entries).filter(([name]) => touched.has(name)));
  entries = rejects() ? own : { ...report.model_entries, ...own };
  isEdited = true;
  showMarks();
  check();
};
form.elements.comment.value = signed?.comment ?? "";
form.elements.comment.oninput = () => (isEdited = true);

form.onsubmit = async (event) => {
  event.preventDefault();
  one("#sign").disabled = true;
  try {
    await checking;
    const comment = form.elements.comment.value.replaceAll("\t", " ");
    const signature = { version: report.version, reject: rejects(), entries, comment, drawings: Object.values(drawings) };
    sessionStorage.message = (await post(url, signature)).message;
    isEdited = false;
    location.replace("/?state=unsigned");
  } catch (error) {
    one("output", form).textContent = error.message;
    one("#sign").disabled = false;
  }
};

for (const thumbnail of thumbnails) thumbnail.onclick = () => showImage(Number(thumbnail.dataset.position));
for (const button of all("[data-move]")) button.onclick = () => showImage(position + Number(button.dataset.move));
document.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step && !event.target.matches("textarea") && !event.altKey) showImage(position + step);
});

for (const button of all("[data-tool]")) {
  button.onclick = () => {
    easel.tool = easel.tool === button.dataset.tool ? null : button.dataset.tool;
    for (const each of all("[data-tool]")) each.setAttribute("aria-pressed", each.dataset.tool === easel.tool);
    easel.canvas.classList.toggle("drawing", easel.tool !== null);
  };
}
one("#clear")?.addEventListener("click", () => changeDrawing({ outline: [], sites: [] }));
one("#undo")?.addEventListener("click", () => {
  const before = undoStack.pop();
  drawings = before.drawings;
  showImage(before.position);
  showForm();
});

// A colleague's signature or a late image is announced before the clinician has done all the work.
setInterval(async () => {
  const response = await fetch(url.replace(/\/sign-off$/, ""), { headers: { "X-Background": "1" } }).catch(() => null);
  const study = response?.ok && (await response.json());
  if (!study || (study.reports.at(-1)?.version === report.version && study.summary && !study.outdated)) return;
  one("#stale").textContent = "This study has changed since you opened it, so this version cannot be signed. Reload the page.";
  one("#stale").hidden = false;
}, STALE_CHECK_MS);

addEventListener("beforeunload", (event) => isEdited && event.preventDefault());
showImage(position);
check();
