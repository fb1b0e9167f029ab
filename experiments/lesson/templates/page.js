// What every page does: the theme, the contents, a term's meaning, saving a figure, and printing.
const root = document.documentElement;
const main = document.querySelector("main");
const contents = document.getElementById("contents");
const wide = matchMedia("(min-width: 1100px)");

document.getElementById("theme").addEventListener("click", () => {
  root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark";
  remember("theme", root.dataset.theme);
  try { localStorage.theme = root.dataset.theme; } catch { /* the address has it */ }
});

contents.open = wide.matches;
wide.addEventListener("change", () => { contents.open = wide.matches; });
contents.addEventListener("click", event => {
  if (event.target.closest("a")) contents.open = wide.matches;
});

// A term's meaning opens under its line, and the page stays where it is.
const meaning = document.getElementById("meaning");
let explained = null;
function explain(term) {
  if (explained) explained.ariaExpanded = "false";
  explained = term === explained ? null : term;
  meaning.hidden = !explained;
  if (!explained) return;
  term.ariaExpanded = "true";
  const name = document.createElement("strong");
  name.textContent = term.textContent;
  meaning.replaceChildren(name, " ", term.title);
  const line = term.getBoundingClientRect();
  const column = main.getBoundingClientRect();
  const fitsBelow = line.bottom + meaning.offsetHeight + 8 < innerHeight;
  meaning.style.top = `${(fitsBelow ? line.bottom + 4 : line.top - meaning.offsetHeight - 4) - column.top}px`;
  meaning.style.left = `${Math.max(8, Math.min(line.left - column.left, column.width - meaning.offsetWidth - 8))}px`;
}
addEventListener("click", event => {
  const term = event.target.closest("a.term");
  if (term) event.preventDefault();
  if (!meaning.contains(event.target)) explain(term);
});
addEventListener("keydown", event => { if (event.key === "Escape") explain(null); });

for (const link of document.querySelectorAll("a.save-figure")) {
  link.href = link.closest("article").querySelector("img").src;
}

let openedForPrint = [];
addEventListener("beforeprint", () => {
  openedForPrint = [...document.querySelectorAll(":is(.answer, #terms):not([open])")];
  openedForPrint.forEach(answer => { answer.open = true; });
});
addEventListener("afterprint", () => openedForPrint.forEach(answer => { answer.open = false; }));
