// The reader's settings and places. Both live in the address, which is all that local files can share.
const settings = new URLSearchParams(location.search);
const REPORT_PAGE = /^(index|evidence|walkthrough)(\.zh)?\.html/;
const thisPage = root.dataset.page;

function replaceAddress(state = history.state) {
  const address = new URL(location);
  address.search = settings;
  try { history.replaceState(state, "", address); } catch { /* a preview pane may forbid it */ }
}

function remember(name, value) {
  settings.set(name, value);
  replaceAddress();
  updateLinks();
}

// Back within this page brings an older address, while the page keeps its settings.
addEventListener("popstate", () => replaceAddress());

// A place is an id, and the share of the way from there to the next one. So it fits both languages and any width.
function landmarks() {
  const all = document.querySelectorAll("main :is(section, article, .place, .claim, .definition)[id]");
  return [...all].filter(element => !element.closest("details:not([open])"));
}

function stretchOf(landmark, all) {
  const top = landmark.getBoundingClientRect().top;
  const next = all[all.indexOf(landmark) + 1]?.getBoundingClientRect().top ?? main.getBoundingClientRect().bottom;
  return { top, height: Math.max(next - top, 1) };
}

const readingLine = () => innerHeight / 4;

function currentPlace() {
  const all = landmarks();
  const landmark = all.findLast(element => element.getBoundingClientRect().top <= readingLine());
  if (!landmark || !scrollY) return "";
  const { top, height } = stretchOf(landmark, all);
  return `${landmark.id}_${((readingLine() - top) / height).toFixed(3)}`;
}

const idOf = place => place.replace(/_[\d.]+$/, "");

function goTo(place) {
  const landmark = document.getElementById(idOf(place));
  if (!landmark) return;
  reveal(landmark);
  const { top, height } = stretchOf(landmark, landmarks());
  scrollBy(0, top + height * Number(place.split("_").pop()) - readingLine());
}

// Not every browser opens the glossary for a link into it. Returns whether it was closed.
function reveal(target) {
  const closed = target?.closest("details:not([open])");
  if (closed) closed.open = true;
  return Boolean(closed);
}

function showTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (reveal(target)) target.scrollIntoView();
}
addEventListener("hashchange", showTarget);

// Each link to another page carries the reader's place in every page. A link with no target of its own leads there.
const links = [...document.links].filter(link => REPORT_PAGE.test(link.getAttribute("href")));
const withoutTarget = new Set(links.filter(link => !link.hash));
let place = "";

function updateLinks() {
  if (!contents.open || wide.matches) place = currentPlace();  // on a phone, the open list pushes the text down
  const section = document.getElementById(idOf(place))?.closest("section");
  for (const link of contents.querySelectorAll("li a")) {
    link.ariaCurrent = link.hash === `#${section?.id}` ? "location" : null;
  }
  const carried = new URLSearchParams(settings);
  if (place) carried.set(thisPage, place);
  for (const link of links) {
    link.search = carried;
    if (link.dataset.follows === "notes") link.hash = section?.hasAttribute("data-has-notes") ? section.id : "";
    else if (withoutTarget.has(link)) link.hash = idOf(carried.get(link.getAttribute("href").match(/(\w+)(\.zh)?\.html/)[1]) ?? "");
  }
}

// A browser comes back to a distance from the top. That is another place, unless the same boxes are open as before.
const boxes = [...main.querySelectorAll("details")];
main.addEventListener("toggle", () => replaceAddress({ open: boxes.map(box => box.open) }), true);
history.state?.open.forEach((isOpen, index) => { if (boxes[index]) boxes[index].open = isOpen; });

const arrival = settings.get(thisPage) ?? "";
settings.delete(thisPage);
addEventListener("load", () => {
  const isFirstVisit = performance.getEntriesByType("navigation")[0]?.type === "navigate";
  if (isFirstVisit) showTarget();
  if (isFirstVisit && arrival && location.hash === `#${idOf(arrival)}`) goTo(arrival);
  replaceAddress();
});
addEventListener("scroll", updateLinks, { passive: true });
addEventListener("pageshow", updateLinks);
