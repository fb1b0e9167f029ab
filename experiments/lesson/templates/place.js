// The reader's settings and places. Both live in the address, which is all that local files can share.
const settings = new URLSearchParams(location.search);
const REPORT_PAGE = /^(index|evidence|walkthrough)(\.zh)?\.html/;
const thisPage = root.dataset.page;

function replaceAddress() {
  const address = new URL(location);
  address.search = settings;
  try { history.replaceState(null, "", address); } catch { /* a preview pane may forbid it */ }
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
  // A figure of the lesson has only its folded method on the evidence page.
  const method = target?.querySelector("article:scope:not(:has(figure)) > details");
  if (method) method.open = true;
}
addEventListener("hashchange", showTarget);

// Each link to another page carries the reader's place in every page. A link with no target of its own leads there.
const links = [...document.links].filter(link => REPORT_PAGE.test(link.getAttribute("href")));
const withoutTarget = new Set(links.filter(link => !link.hash));

function updateLinks() {
  const place = currentPlace();
  const section = document.getElementById(idOf(place))?.closest("section");
  for (const link of contents.querySelectorAll("li a")) {
    link.ariaCurrent = link.hash === `#${section?.id}` ? "location" : null;
  }
  const carried = new URLSearchParams(settings);
  if (place) carried.set(thisPage, place);
  for (const link of links) {
    link.search = carried;
    if (link.dataset.follows === "notes") {
      link.hash = section?.hasAttribute("data-has-notes") ? section.id : "";
    } else if (withoutTarget.has(link)) {
      const file = link.pathname.split("/").pop();
      const [, page] = file.match(REPORT_PAGE);
      link.hash = idOf(carried.get(page) ?? "");
    }
  }
}

// A place is the same only if the same boxes are open as before, so the address holds them too.
const boxes = [...main.querySelectorAll("details")];
const openBoxes = `${thisPage}-open`;
main.addEventListener("toggle", () => {
  const numbers = [...boxes.keys()].filter(number => boxes[number].open);
  remember(openBoxes, numbers.join("."));
}, true);
for (const number of settings.get(openBoxes)?.split(".") ?? []) {
  if (boxes[number]) boxes[number].open = true;
}

const arrival = settings.get(thisPage) ?? "";
settings.delete(thisPage);
addEventListener("load", () => {
  const isFirstVisit = performance.getEntriesByType("navigation")[0]?.type === "navigate";
  const isReturn = arrival && location.hash === `#${idOf(arrival)}`;
  if (isFirstVisit && isReturn) goTo(arrival);
  else if (isFirstVisit) showTarget();
  replaceAddress();
});
addEventListener("scroll", updateLinks, { passive: true });
addEventListener("pageshow", updateLinks);
