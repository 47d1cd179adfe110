// This script asks before a new program takes the name, and so ends the token, of one that exists.

import { all, one } from "./console.js";

const form = one("#add-program");

function askIfTaken() {
  const name = form.elements.namedItem("name").value.normalize("NFKC").trim().toLowerCase();
  const taken = all("[data-program]").find((row) => row.dataset.program === name);
  form.dataset.confirm = taken ? `${name} has a token, which will stop working. Replace it?` : "";
  form.setAttribute("action", `/api/accounts/tokens?etag=${taken?.dataset.etag ?? "none"}`);
}

// This listener on the form runs before the one on the document, which posts it.
form.addEventListener("submit", askIfTaken);
