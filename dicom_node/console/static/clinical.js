// The Clinical data page shows each import's account, and lists and removes the records that wait.

import { all, one, post, say } from "./console.js";

const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
const search = one("#waiting-search");

// These forms bypass the shared handler, whose message disappears too soon for an account.
for (const form of all("form[data-account]")) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    event.stopPropagation();
    const button = one("button", form);
    const data = new FormData(form);
    const filled = Object.fromEntries([...data].filter(([, value]) => value !== ""));
    button.disabled = true;
    one("output", form).textContent = "";
    one("#account").hidden = true;
    try {
      const answer = await post(form.getAttribute("action"), data.has("file") ? data : [filled]);
      one("#account div").replaceChildren(...[answer.message, ...answer.account].map((line) => element("p", line)));
      one("#account").hidden = false;
      one("#account").scrollIntoView({ block: "nearest" });
      form.reset();
      await listWaiting();
    } catch (error) {
      one("output", form).textContent = error.message;
    } finally {
      button.disabled = false;
    }
  });
}

function rowOf(record) {
  const row = element("tr");
  const cells = [record.patient_id, record.issuer, record.accession_number, record.sample_date, record.summary];
  const reason = `${record.nearly_matches ? "Nearly matches" : "Waits"}: ${record.reason}`;
  const button = element("button", "Remove");
  button.addEventListener("click", async () => {
    if (!confirm(`Remove this record of patient ${record.patient_id} for good?`)) return;
    try {
      say((await post("/api/clinical/waiting/remove", { ids: [record.id] })).message);
    } catch (error) {
      say(error.message, true);
    }
    await listWaiting();
  });
  row.append(...[...cells, reason, ""].map((text) => element("td", text ?? "")));
  row.lastChild.append(button);
  return row;
}

let latestRequest = 0;
async function listWaiting() {
  if (!search) return;
  const request = ++latestRequest;
  const response = await fetch(`/api/clinical/waiting?${new URLSearchParams(new FormData(search))}`).catch(() => null);
  const answer = response?.ok ? await response.json() : null;
  if (request !== latestRequest) return;
  one("#waiting tbody").replaceChildren(...(answer?.records ?? []).map(rowOf));
  one("#waiting table").hidden = !answer?.records.length;
  let note = "";
  if (!answer) note = "The list could not be loaded.";
  else if (answer.has_more) note = "More are waiting. Search for a Patient ID.";
  else if (!answer.records.length) note = "No record waits.";
  one("#waiting-note").textContent = note;
}

search?.addEventListener("submit", (event) => {
  event.preventDefault();
  listWaiting();
});
listWaiting();
