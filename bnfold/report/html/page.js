"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// These words stand where a number would, and sort as the highest. Other words sort as the lowest.
const HIGHEST = ["inf", "nan", "equal", "everything"];

function sortKey(cell) {
  const text = cell.textContent.trim();
  if (!cell.classList.contains("number")) return text;
  const number = parseFloat(text.split("->").pop().replaceAll(",", ""));
  if (!Number.isNaN(number)) return number;
  return HIGHEST.includes(text) ? Infinity : -Infinity;
}

const collator = new Intl.Collator("en", { numeric: true });
const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));

function makeSortable(table) {
  const titles = all("th", table), body = table.tBodies[0];
  table.classList.add("sortable");
  titles.forEach((title, column) => {
    const button = document.createElement("button");
    button.append(...title.childNodes);
    title.append(button);
    button.onclick = () => {
      const sign = title.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      titles.forEach((other) => other.removeAttribute("aria-sort"));
      title.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const keyed = [...body.rows].map((row) => [sortKey(row.cells[column]), row]);
      keyed.sort(([a], [b]) => sign * compare(a, b));
      body.replaceChildren(...keyed.map(([, row]) => row));
    };
  });
}

// A first letter can match thousands of rows, and showing them all would hold up the typing.
const MOST_MATCHES = 300;

function describeMatches(count, query) {
  if (count === 0) return `No row holds “${query}”. The report names only the nodes that were changed, measured or kept.`;
  const rest = count > MOST_MATCHES ? ` The first ${MOST_MATCHES} are shown.` : "";
  return `${count} ${count === 1 ? "row holds" : "rows hold"} “${query}”.${rest}`;
}

// Leaves only the rows that hold the text in one of their cells. Returns a function that ends the search.
function addSearch(bar) {
  const input = bar.querySelector("input"), message = document.getElementById("matches");
  const textOf = (element) => element?.textContent.toLowerCase() ?? "";
  const rows = all(".table").flatMap((table) => {
    const caption = textOf(table.querySelector(".caption"));
    return all("tbody tr", table).map((row) => ({ row, texts: [caption, ...all("td", row).map(textOf)] }));
  });
  // What the search opened, to close it again.
  let opened = [];

  function search() {
    const query = input.value.trim().toLowerCase(), isSearching = query !== "";
    const matches = rows.filter(({ texts }) => texts.some((text) => text.includes(query))).map(({ row }) => row);
    const shown = new Set(isSearching ? matches.slice(0, MOST_MATCHES) : matches);
    document.body.classList.toggle("searching", isSearching);
    for (const { row } of rows) row.hidden = !shown.has(row);
    for (const box of all(".table, section, .model")) box.hidden = isSearching && !box.querySelector("tbody tr:not([hidden])");
    message.textContent = isSearching ? describeMatches(matches.length, input.value.trim()) : "";

    // A list in a row opens if it holds the match, unless the row's own name does.
    const hidesMatch = (list) => textOf(list.lastElementChild).includes(query) && !textOf(list.closest("tr").cells[0]).includes(query);
    opened.forEach((details) => (details.open = false));
    opened = isSearching ? [...all(".model:not([hidden])"), ...all("tr:not([hidden]) details").filter(hidesMatch)] : [];
    opened = opened.filter((details) => !details.open);
    opened.forEach((details) => (details.open = true));
  }

  input.oninput = () => {
    search();
    message.scrollIntoView({ block: "nearest" });
  };
  bar.hidden = rows.length === 0;
  return () => {
    input.value = "";
    search();
  };
}

// Names the marker that is nearest to the pointer. A plot is one stop of the Tab key, and the arrow keys move within it.
function showValues(figure) {
  const plot = figure.querySelector(".plot"), caption = figure.appendChild(document.createElement("figcaption"));
  const markers = all("rect", plot), labels = new Map(markers.map((marker) => [marker, marker.textContent]));
  // A tooltip would name the topmost marker, which need not be the nearest.
  markers.forEach((marker) => marker.replaceChildren());
  // The markers of one layer share a label and a place, and are one stop.
  const place = (marker) => parseFloat(marker.getAttribute("x")), stopOf = (marker) => place(marker) + labels.get(marker);
  const stops = [...new Map(markers.map((marker) => [stopOf(marker), marker])).values()].sort((a, b) => place(a) - place(b));
  let current;

  function show(marker) {
    current?.classList.remove("current");
    current = marker;
    current.classList.add("current");
    caption.textContent = labels.get(current);
  }

  caption.textContent = "Point at the plot, or focus it and use the arrow keys, for a name and its values.";
  caption.setAttribute("aria-live", "polite");
  plot.setAttribute("tabindex", "0");
  plot.onpointermove = plot.onpointerdown = ({ clientX, clientY }) => {
    const distances = markers.map((marker) => {
      const { x, y, width, height } = marker.getBoundingClientRect();
      return Math.hypot(x + width / 2 - clientX, y + height / 2 - clientY);
    });
    show(markers[distances.reduce((nearest, distance, at) => (distance < distances[nearest] ? at : nearest), 0)]);
  };
  plot.onkeydown = (event) => {
    const at = current ? stops.findIndex((stop) => stopOf(stop) === stopOf(current)) : -1;
    const next = stops[{ ArrowLeft: Math.max(at - 1, 0), ArrowRight: at + 1, Home: 0, End: stops.length - 1 }[event.key]];
    if (!next) return;
    event.preventDefault();
    show(next);
    figure.scrollIntoView({ block: "nearest" });
  };
}

all("table:has(tbody tr:nth-child(5))").forEach(makeSortable);
all("figure").forEach(showValues);
const endSearch = addSearch(document.getElementById("search"));
for (const link of all("a")) {
  link.onclick = () => {
    endSearch();
    // Not every browser opens the details around a link's target.
    document.querySelector(link.hash).closest("details")?.setAttribute("open", "");
  };
}
