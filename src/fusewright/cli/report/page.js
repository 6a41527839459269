const MOST_RESULTS = 100, MOST_LINKS = 4;
const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const [input, output, pane] = ["input", "output", "aside"].map((name) => document.querySelector(name));
const entries = JSON.parse(byId("entries").textContent).map(
  ([name, kind, fate, kernels, results]) => ({ name, kind, fate, kernels, results }),
);
const selection = () => (byId("kernel" + location.hash.slice(1)) ? Number(location.hash.slice(1)) : -1);
let matches = [], current = -1;

// Names go into the page as text nodes, never as markup.
function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

function show() {
  const number = selection(), details = byId("details" + number), box = byId("kernel" + number);
  for (const old of all(".selected, .marked")) old.classList.remove("selected", "marked");
  for (const cursor of all(".cursor")) cursor.setAttribute("x", details ? number : -2);
  const chosen = details ? [details, box, ...all(`[data-kernels~="${number}"]`)] : [byId("overview")];
  for (const part of chosen) part.classList.add("selected");
  for (const row of details?.querySelectorAll(".operators tr") ?? []) {
    row.classList.toggle("marked", row.lastChild.textContent === matches[current]?.name);
  }
  const source = details && byId(details.dataset.source);
  if (source) details.append(source);
  pane.scrollTop = 0;
  source?.scrollTo(0, 0);

  // The whole graph is one stop for the Tab key, and the arrow keys move within it.
  for (const old of all(".kernel[tabindex='0']")) old.tabIndex = -1;
  (box ?? byId("kernel0"))?.setAttribute("tabindex", 0);
  if (document.activeElement.matches(".kernel")) box?.focus({ preventScroll: true });
  const graph = byId("graph"), top = box?.offsetTop - graph.scrollTop;
  if (top < 0 || top + box?.offsetHeight > graph.clientHeight) graph.scrollTop = box.offsetTop - graph.clientHeight / 2;
}

// An exact name is best, then an exact type or tensor, then any part of them.
function rank({ name, kind, results }, words) {
  const [own, ...others] = [name, kind, ...results].map((text) => text.toLowerCase());
  const lower = words.toLowerCase();
  const tests = [name === words, own === lower, others.includes(lower), own.includes(lower)];
  return [...tests, others.some((text) => text.includes(lower))].indexOf(true);
}

function result({ name, kind, fate, kernels, results, place }, words) {
  const tensor = place > 1 && results.find((text) => text.toLowerCase().includes(words.toLowerCase()));
  const isOwn = /a kernel$/.test(fate), links = kernels.slice(0, MOST_LINKS).flatMap(
    (number) => [" ", element("a", { href: "#" + number, tabIndex: -1 }, "kernel " + number)],
  );
  const where = isOwn ? fate.replace(/ a kernel$/, "") : fate + (links.length ? "; used by" : "");
  return element(
    "li", {}, element(place < 2 ? "mark" : "span", {}, name), " ",
    element("small", {}, `${kind}${tensor && tensor !== name ? ` giving ${tensor}` : ""}, ${where}`), ...links,
    kernels.length > MOST_LINKS ? ` and ${kernels.length - MOST_LINKS} more` : "",
  );
}

function search() {
  const words = input.value.trim(), ranked = words ? entries.map((x) => ({ ...x, place: rank(x, words) })) : [];
  matches = ranked.filter((x) => x.place >= 0).sort((a, b) => a.place - b.place);
  current = -1;
  const found = new Set(matches.flatMap((x) => x.kernels));
  all(".kernel").forEach((box, number) => box.classList.toggle("unmatched", words !== "" && !found.has(number)));
  const more = matches.length > MOST_RESULTS ? `, the first ${MOST_RESULTS} listed` : "";
  const hint = matches.length > 1 ? "; Enter goes to the next" : "; Enter shows it";
  output.value = words && `${matches.length} found${more}${matches.length ? hint : ""}`;
  byId("results").replaceChildren(...matches.slice(0, MOST_RESULTS).map((x) => result(x, words)));
}

function choose(number) {
  current = number;
  [...byId("results").children].forEach((item, n) => item.classList.toggle("current", n === number));
  document.querySelector(".current")?.scrollIntoView({ block: "nearest" });
  location.hash = matches[number].kernels[0] ?? "";
  show();
}

addEventListener("hashchange", show);
input.addEventListener("input", search);
addEventListener("submit", (event) => {
  event.preventDefault();
  if (matches.length) choose((current + 1) % matches.length);
});
addEventListener("click", ({ target }) => {
  const item = target.closest("#results li");
  if (item) choose([...item.parentNode.children].indexOf(item));
  // In a narrow window the details lie below the graph.
  if (target.closest("a") && pane.offsetLeft === 0) setTimeout(() => pane.scrollIntoView());
});
addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "Escape") location.hash = "";
  if (event.key === "/" && event.target !== input) {
    event.preventDefault();
    input.focus();
  }
  if (step && !pane.contains(event.target) && byId("kernel" + (selection() + step))) {
    event.preventDefault();
    location.hash = selection() + step;
  }
});
show();
