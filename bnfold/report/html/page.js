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

// The rows of each table in the reader's order, to which they return after a search.
const orders = new Map(all("tbody").map((body) => [body, [...body.rows]]));

function arrange(body, rows) {
  if ([...body.rows].some((row, at) => row !== rows[at])) body.replaceChildren(...rows);
}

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
      const keyed = orders.get(body).map((row) => [sortKey(row.cells[column]), row]);
      keyed.sort(([a], [b]) => sign * compare(a, b));
      orders.set(body, keyed.map(([, row]) => row));
      arrange(body, orders.get(body));
    };
  });
}

// A first letter can match thousands of rows, and showing them all would hold up the typing.
const MOST_MATCHES = 300;

function describeMatches(count) {
  if (count === 0) return "No row holds this. The report names only the nodes that were changed, measured or kept.";
  const rest = count > MOST_MATCHES ? ` The first ${MOST_MATCHES} are shown.` : "";
  return `${count} ${count === 1 ? "row holds" : "rows hold"} this.${rest}`;
}

// The terminal puts a name in backticks, so they count for nothing on either side.
const plain = (text) => text.toLowerCase().replaceAll("`", "").trim();
const textOf = (element) => plain(element?.textContent ?? "");

// Dots stand for what the terminal or a plot left out of a name. Returns null if there is nothing to look for.
function parseQuery(typed) {
  const parts = plain(typed.replace(/`[,:;.]\s*$/, "")).split(/\.{2,3}|…/);
  const escaped = parts.map((part) => part.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  if (!parts.some(Boolean)) return null;
  const within = new RegExp(escaped.filter(Boolean).join(".*")), whole = new RegExp(`^${escaped.join(".*")}$`);
  return { isIn: (text) => within.test(text), is: (text) => whole.test(text) };
}

// The rows that match, each with its rank: the row of that very name, rows that mention it, and then the others.
function findRows(index, query) {
  const rankOf = ({ name, names }) => (query.is(name) ? 0 : names.some(query.is) ? 1 : 2);
  const matches = index.filter(({ texts }) => texts.some(query.isIn)).map((entry) => [entry.row, rankOf(entry)]);
  return new Map(matches.sort(([, a], [, b]) => a - b));
}

// Of rows that are sorted by rank, those that match as well as the first.
const bestOf = (rows, ranks) => rows.filter((row) => ranks.get(row) === ranks.get(rows[0]));

// The innermost part of the page that the reader is in, and where on the screen it starts.
function readersPlace() {
  const parts = all("body, .model, .model[open] section, body > section");
  return parts.map((part) => ({ part, top: part.getBoundingClientRect().top })).findLast(({ top }) => top < innerHeight / 2);
}

// Leaves only the rows that hold the text in one of their cells, and marks their layers in the plots.
// Returns a function that ends the search.
function addSearch(bar, plots) {
  const input = bar.querySelector("input"), message = document.getElementById("matches");
  const index = all(".table").flatMap((table) => {
    const caption = textOf(table.querySelector(".caption"));
    return all("tbody tr", table).map((row) => {
      const cells = all("td", row).map(textOf);
      return { row, name: cells[0], names: all("code", row).map(textOf), texts: [caption, ...cells] };
    });
  });
  // What the search opened and where it began, to undo both.
  let opened = [], place = null;

  function showRows(query, ranks) {
    const shown = new Set([...ranks.keys()].slice(0, MOST_MATCHES));
    const rankOf = (row) => ranks.get(row) ?? 2;
    for (const { row } of index) row.hidden = query !== null && !shown.has(row);
    for (const [body, rows] of orders) arrange(body, [...rows].sort((a, b) => rankOf(a) - rankOf(b)));
    for (const box of all(".table, section, .model")) box.hidden = query !== null && !box.querySelector("tbody tr:not([hidden])");

    // A list in a row opens if it holds the match, unless the row's own name does.
    const hidesMatch = (list) => query.isIn(textOf(list.lastElementChild)) && !query.isIn(textOf(list.closest("tr").cells[0]));
    opened.forEach((details) => (details.open = false));
    opened = query ? [...all(".model:not([hidden])"), ...all("tr:not([hidden]) details").filter(hidesMatch)] : [];
    opened = opened.filter((details) => !details.open);
    opened.forEach((details) => (details.open = true));
  }

  // Goes to the best match, and of several to one in the part that the reader was in.
  function goToMatch(ranks) {
    const best = bestOf(all("tbody tr:not([hidden])").sort((a, b) => ranks.get(a) - ranks.get(b)), ranks);
    const row = best.find((row) => place.part.contains(row)) ?? best[0];
    row?.closest("section").scrollIntoView();
    row?.scrollIntoView({ block: "nearest" });
  }

  function search() {
    const query = parseQuery(input.value), ranks = query ? findRows(index, query) : new Map();
    if (!query && !place) return;
    place ??= readersPlace();
    document.body.classList.toggle("searching", query !== null);
    message.textContent = query ? describeMatches(ranks.size) : "";
    showRows(query, ranks);
    for (const { section, mark } of plots) {
      const rows = [...ranks.keys()].filter((row) => section.contains(row));
      mark(new Set(bestOf(rows, ranks).map((row) => row.cells[0].textContent)));
    }
    measureBar();
    if (query) return goToMatch(ranks);
    scrollBy(0, place.part.getBoundingClientRect().top - place.top);
    place = null;
  }

  // The message under the box takes more lines on a phone, and the tables' headers stick below it.
  function measureBar() {
    document.documentElement.style.setProperty("--search-height", `${bar.offsetHeight}px`);
  }

  input.oninput = search;
  bar.hidden = index.length === 0;
  measureBar();
  addEventListener("resize", measureBar);
  return () => {
    input.value = "";
    search();
  };
}

const HINT = "Point at the plot, or focus it and use the arrow keys, for a name and its values.";

// Names the marker that is nearest to the pointer. A plot is one stop of the Tab key, and the arrow keys move within it.
// Returns the plot's section, and a function that marks the layers of some names.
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
    current?.classList.add("current");
    caption.textContent = labels.get(current) ?? HINT;
  }

  function mark(names) {
    markers.forEach((marker) => marker.classList.toggle("found", names.has(marker.dataset.node)));
    const [first] = names;
    show(stops.find((stop) => first && stop.dataset.node === first));
  }

  caption.textContent = HINT;
  caption.setAttribute("aria-live", "polite");
  plot.setAttribute("tabindex", "0");
  plot.onpointermove = plot.onpointerdown = ({ clientX, clientY }) => {
    const distances = markers.map((marker) => {
      const { x, y, width, height } = marker.getBoundingClientRect();
      return Math.hypot(x + width / 2 - clientX, y + height / 2 - clientY);
    });
    show(markers[distances.reduce((nearest, distance, at) => (distance < distances[nearest] ? at : nearest), 0)]);
  };
  // A browser leaves a plot where it is if any of it is on the screen, even behind the search bar.
  plot.addEventListener("focus", () => plot.matches(":focus-visible") && plot.scrollIntoView({ block: "nearest" }));
  plot.onkeydown = (event) => {
    const at = current ? stops.findIndex((stop) => stopOf(stop) === stopOf(current)) : -1;
    const next = stops[{ ArrowLeft: Math.max(at - 1, 0), ArrowRight: at + 1, Home: 0, End: stops.length - 1 }[event.key]];
    if (!next) return;
    event.preventDefault();
    show(next);
    figure.scrollIntoView({ block: "nearest" });
    // A low window doesn't hold the whole figure.
    next.scrollIntoView({ block: "nearest" });
  };
  return { section: figure.closest("section"), mark };
}

all("table:has(tbody tr:nth-child(5))").forEach(makeSortable);
const endSearch = addSearch(document.getElementById("search"), all("figure").map(showValues));
for (const link of all("a")) {
  link.onclick = () => {
    endSearch();
    // Not every browser opens the details around a link's target.
    document.querySelector(link.hash).closest("details")?.setAttribute("open", "");
  };
}
