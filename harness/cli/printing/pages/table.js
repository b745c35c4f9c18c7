const table = document.getElementById("sortable");
const rows = [...table.tBodies[0].rows];
const headers = [...table.tHead.rows[0].cells];

document.getElementById("filter").addEventListener("input", (event) => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
});

headers.forEach((header, column) => {
  header.addEventListener("click", () => {
    const isNumber = header.classList.contains("number");
    const descends = header.ariaSort ? header.ariaSort === "ascending" : isNumber;
    const compare = ({ cells: a }, { cells: b }) =>
      isNumber
        ? a[column].dataset.value - b[column].dataset.value
        : a[column].textContent.localeCompare(b[column].textContent, undefined, { numeric: true });
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = descends ? "descending" : "ascending";
    table.tBodies[0].append(...[...rows].sort((a, b) => (descends ? -1 : 1) * compare(a, b)));
  });
});
