// Conveniences only: the page is complete without them.
"use strict";

const filter = document.getElementById("filter");
filter.hidden = false;
filter.addEventListener("input", () => {
  const wanted = filter.value.toLowerCase();
  for (const module of document.querySelectorAll(".module")) {
    const rows = [...module.querySelectorAll("tbody tr")];
    for (const row of rows) row.hidden = !row.cells[0].textContent.toLowerCase().includes(wanted);
    if (wanted) module.open = rows.some((row) => !row.hidden);
  }
});

for (const heading of document.querySelectorAll(".sortable th")) {
  const button = document.createElement("button");
  button.append(...heading.childNodes);
  heading.append(button);
  button.addEventListener("click", () => {
    const body = heading.closest("table").tBodies[0];
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    for (const other of heading.parentNode.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const key = (row) => {
      const text = row.cells[heading.cellIndex].textContent;
      return heading.cellIndex === 0 ? text : Number(text.replace(/[,%]/g, ""));
    };
    const rows = [...(body?.rows ?? [])].map((row) => [key(row), row]);
    rows.sort(([a], [b]) => sign * ((a > b) - (a < b)));
    body?.append(...rows.map(([, row]) => row));
  });
}

function openLinkedBranch() {
  const branch = document.querySelector("details:target");
  for (let part = branch; part; part = part.parentNode.closest("details")) part.open = true;
  branch?.scrollIntoView();
}
addEventListener("hashchange", openLinkedBranch);
openLinkedBranch();
