"use strict";

// These words stand where a number would, and sort as the highest or the lowest.
const EXTREMES = { inf: Infinity, nan: Infinity, equal: Infinity, everything: Infinity, "no valid result": -Infinity };

function sortKey(cell) {
  const text = cell.textContent.trim();
  if (!cell.classList.contains("number")) return text;
  const number = parseFloat(text.split("->").pop().replaceAll(",", ""));
  return Number.isNaN(number) ? EXTREMES[text] ?? -Infinity : number;
}

function makeSortable(table) {
  const titles = [...table.tHead.rows[0].cells];
  titles.forEach((title, column) => {
    const button = document.createElement("button");
    button.append(...title.childNodes);
    title.append(button);
    button.onclick = () => {
      const sign = title.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      titles.forEach((each) => each.removeAttribute("aria-sort"));
      title.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const keyed = [...table.tBodies[0].rows].map((row) => [sortKey(row.cells[column]), row]);
      keyed.sort(([a], [b]) => sign * (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : (a > b) - (a < b)));
      keyed.forEach(([, row]) => table.tBodies[0].append(row));
    };
  });
}

function addFilter(box) {
  const rows = [...box.querySelector("tbody").rows];
  const input = Object.assign(document.createElement("input"), { type: "search", placeholder: `Filter ${rows.length} rows` });
  input.setAttribute("aria-label", input.placeholder);
  input.oninput = () => rows.forEach((row) => (row.hidden = !row.textContent.toLowerCase().includes(input.value.toLowerCase())));
  box.before(input);
}

// One stop of the Tab key for each plot; the arrow keys go from point to point.
function showValues(figure) {
  const points = [...figure.querySelectorAll("circle")].sort((a, b) => a.getAttribute("cx") - b.getAttribute("cx"));
  const caption = figure.appendChild(document.createElement("figcaption"));
  caption.textContent = "Point at a dot, or focus the plot and use the arrow keys, for its name and value.";
  points[0]?.setAttribute("tabindex", "0");
  for (const kind of ["pointerover", "focusin"]) {
    figure.addEventListener(kind, ({ target }) => {
      if (points.includes(target)) caption.textContent = target.getAttribute("aria-label");
    });
  }
  figure.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) points[points.indexOf(event.target) + step]?.focus();
  });
}

function openLinkedModel() {
  const model = document.getElementById(location.hash.slice(1));
  if (model) model.open = true;
}

document.querySelectorAll(".table:has(tbody tr:nth-child(5)) table").forEach(makeSortable);
document.querySelectorAll(".table.long").forEach(addFilter);
document.querySelectorAll("figure").forEach(showValues);
addEventListener("hashchange", openLinkedModel);
openLinkedModel();
