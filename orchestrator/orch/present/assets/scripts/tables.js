// Sorts a table by the header that is clicked, draws bars in one column, and folds a long table.

const MOST_ROWS_UNFOLDED = 16;
const ROWS_WHEN_FOLDED = 8;
const TREE_ROWS_WHEN_FOLDED = 14;
const NAME_COLUMNS = new Set(["name", "module", "function", "what", "line", "allocated at", "GPU"]);
const BYTE_UNITS = { kB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12 };

/** The first figure in a cell such as "1,214", "238 kB" or "rank 3". NaN if it has none. */
function figureIn(cell) {
  const found = /(-?\d+(?:,\d{3})*(?:\.\d+)?)(?: ([kMGT]B))?/.exec(cell.textContent);
  return found ? found[1].replaceAll(",", "") * (BYTE_UNITS[found[2]] ?? 1) : NaN;
}

/** Returns each row's parent. In a flat table, and at the top of a tree, that is undefined. */
function parentsOf(rows) {
  const path = [];
  return new Map(
    rows.map((row) => {
      const depth = Number(row.dataset.depth ?? 0);
      path[depth] = row;
      return [row, path[depth - 1]];
    }),
  );
}

/** In a tree, rows are sorted among their siblings and take their children along. */
function sortBy(header, parents) {
  const body = header.closest("table").tBodies[0];
  const isText = header.classList.contains("text");
  const order = header.getAttribute("aria-sort");
  const isRank = header.textContent === "rank";
  const ascending = order ? order === "descending" : isText || isRank;
  const sign = ascending ? 1 : -1;
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[header.cellIndex];
    return { row, key: isText ? cell.textContent : figureIn(cell) };
  });
  keyed.sort(({ key: a }, { key: b }) =>
    isText
      ? sign * a.localeCompare(b, "en", { numeric: true })
      : Number.isNaN(a) - Number.isNaN(b) || sign * (a - b) || 0,
  );
  const children = Map.groupBy(keyed, ({ row }) => parents.get(row));
  const below = (parent) => (children.get(parent) ?? []).flatMap(({ row }) => [row, ...below(row)]);
  body.replaceChildren(...below(undefined));
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
}

/** A full bar is 100 in a column of percentages, and else the column's largest figure. */
function drawBars(header) {
  const rows = [...header.closest("table").tBodies[0].rows];
  const cells = rows.map((row) => row.cells[header.cellIndex]);
  const isShare = header.textContent.endsWith("%");
  if (!isShare && rows.length < 2) return header.classList.remove("bar");
  const full = isShare ? 100 : Math.max(...cells.map((cell) => figureIn(cell) || 0));
  for (const cell of cells) {
    cell.classList.add("bar");
    cell.style.setProperty("--bar", Math.min(figureIn(cell) / full, 1) || 0);
  }
}

/** The rows that a fold leaves: the first, or in a tree the largest and those above them. */
function unfoldedRows(table, parents) {
  const rows = [...table.tBodies[0].rows];
  if (!rows[0].dataset.depth) return new Set(rows.slice(0, ROWS_WHEN_FOLDED));
  const sorted = table.querySelector("th[aria-sort]:not(.text)");
  const size = (row) => (sorted ? figureIn(row.cells[sorted.cellIndex]) || 0 : row.dataset.size);
  const kept = new Set(rows.sort((a, b) => size(b) - size(a)).slice(0, TREE_ROWS_WHEN_FOLDED));
  for (const row of kept) if (parents.get(row)) kept.add(parents.get(row));
  return kept;
}

/** Returns a function that folds the table again after a sort. Blamed ranks move up, to show. */
function fold(table, parents) {
  const body = table.tBodies[0];
  let isFolded = true;
  const draw = () => {
    const kept = unfoldedRows(table, parents);
    for (const row of body.rows) row.hidden = isFolded && !kept.has(row);
    const more = `Show ${short(body.rows.length - kept.size)} more rows`;
    button.textContent = isFolded ? more : "Show fewer";
  };
  const toggle = () => {
    isFolded = !isFolded;
    draw();
  };
  const button = html("button", { class: "more", onclick: toggle });
  body.prepend(...body.querySelectorAll("tr.blamed"));
  table.parentNode.after(button);
  draw();
  return draw;
}

/** On a phone a named row is a block: its names, and under them each figure with its header. */
function labelCells(table) {
  const headers = [...table.tHead.rows[0].cells].map((header) => header.textContent);
  for (const cell of table.querySelectorAll("td")) {
    cell.dataset.label = headers[cell.cellIndex];
    const isText = cell.classList.contains("text");
    cell.classList.toggle("name", isText && NAME_COLUMNS.has(cell.dataset.label));
    cell.classList.toggle("blank", ["", "-"].includes(cell.textContent));
  }
}

/** Fades the edge past which there are more columns, and says so. */
function markOverflow(scroller) {
  const hint = html("p", { class: "note sideways" }, "Scroll sideways for more columns →");
  const mark = () => {
    hint.hidden = scroller.scrollLeft + scroller.clientWidth > scroller.scrollWidth - 16;
    scroller.classList.toggle("has-more", !hint.hidden);
  };
  scroller.after(hint);
  scroller.addEventListener("scroll", mark);
  new ResizeObserver(mark).observe(scroller);
}

function enliven(table) {
  const rows = [...table.tBodies[0].rows];
  const parents = parentsOf(rows);
  markOverflow(table.parentNode);
  const refold = rows.length > MOST_ROWS_UNFOLDED ? fold(table, parents) : null;
  if (table.classList.contains("named")) labelCells(table);
  table.querySelectorAll("th.bar").forEach(drawBars);
  table.tHead.addEventListener("click", ({ target }) => {
    if (!target.closest("th")) return;
    sortBy(target.closest("th"), parents);
    refold?.();
  });
}
