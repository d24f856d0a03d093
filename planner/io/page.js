// Sorts and filters the shard map. Rows that are not shown are out of the document, which keeps
// thousands of tables quick.
const FIRST_ROWS = 300;
const element = (id) => document.getElementById(id);
const table = element("tables").querySelector("table");
const body = table.tBodies[0];
const rows = [...body.rows];
const collator = new Intl.Collator("en", { numeric: true });
let limit = FIRST_ROWS;

function isOnRank(row, rank) {
  return row.querySelector(".ranks").title.split(", ").some((run) => {
    const [first, last = first] = run.split("-").map(Number);
    return first <= rank && rank <= last;
  });
}

function show() {
  const words = element("words").value.toLowerCase().split(/\s+/);
  const rank = element("rank").valueAsNumber;
  const matches = rows.filter((row) => {
    const text = [".name", ".kind"].map((part) => row.querySelector(part).textContent).join(" ");
    const isNamed = words.every((word) => text.toLowerCase().includes(word));
    return isNamed && (Number.isNaN(rank) || isOnRank(row, rank));
  });
  body.replaceChildren();
  matches.slice(0, limit).forEach((row) => body.append(row));
  const [shown, all] = [body.rows.length, rows.length].map((count) => count.toLocaleString("en"));
  element("count").value = `${shown} of ${all} tables`;
  element("all").hidden = matches.length <= limit;
}

function sortBy(header) {
  const isNumber = header.classList.contains("number");
  const before = header.ariaSort ?? (isNumber ? "ascending" : "descending");
  for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
  header.ariaSort = before === "ascending" ? "descending" : "ascending";
  const sign = header.ariaSort === "ascending" ? 1 : -1;
  const keys = new Map(rows.map((row) => {
    const cell = row.cells[header.cellIndex];
    return [row, isNumber ? Number(cell.dataset.value) : cell.textContent];
  }));
  const compare = isNumber ? (left, right) => left - right : collator.compare;
  rows.sort((left, right) => sign * compare(keys.get(left), keys.get(right)));
  show();
}

for (const header of table.querySelectorAll("th:not(.wide)")) {
  if (header.textContent === "size") header.ariaSort = "descending";
  const button = document.createElement("button");
  button.append(...header.childNodes);
  header.append(button);
  header.addEventListener("click", () => sortBy(header));
}
element("controls").addEventListener("input", show);
element("all").addEventListener("click", () => {
  limit = Infinity;
  show();
});
element("controls").hidden = false;
show();
