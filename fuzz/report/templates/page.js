// Everything can be read without this script, which adds filtering and copying.
const all = (selector) => [...document.querySelectorAll(selector)];
const findings = all(".finding");
const filters = all(".filter");
const search = document.querySelector("input[type=search]");
const isPressed = (button) => button.getAttribute("aria-pressed") === "true";

function applyFilters() {
  const kinds = filters.filter(isPressed).map((button) => button.dataset.kind);
  const words = search.value.toLowerCase().split(/\s+/);
  for (const finding of findings) {
    const parts = [...finding.querySelectorAll("summary, .failure pre, .graph title")];
    const text = parts.map((part) => part.textContent).join(" ").toLowerCase();
    const wanted = !kinds.length || kinds.includes(finding.dataset.kind);
    finding.hidden = !(wanted && words.every((word) => text.includes(word)));
  }
  document.getElementById("no-match").hidden = findings.some((finding) => !finding.hidden);
}

function reveal(hash) {
  const finding = findings.find((each) => `#${each.id}` === hash);
  if (finding) {
    Object.assign(finding, { open: true, hidden: false });
    finding.scrollIntoView();
  }
}

// A script opens at its program, past its imports.
function scrollToProgram({ target: finding }) {
  const script = finding.querySelector(".script pre");
  const lines = script?.textContent.trimEnd().split("\n") ?? [];
  const first = lines.findIndex((line) => line.startsWith("def "));
  if (finding.open && first > 0) script.scrollTop = (script.firstChild.offsetHeight * first) / lines.length;
}

async function copy(button) {
  const code = button.closest(".block").querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // a page served over plain HTTP has no clipboard
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

document.addEventListener("click", ({ target }) => {
  if (target.closest(".copy")) {
    copy(target);
  } else if (target.closest(".filter")) {
    const button = target.closest(".filter");
    button.setAttribute("aria-pressed", !isPressed(button));
    applyFilters();
  } else if (target.id === "expand") {
    const open = target.textContent === "Expand all";
    for (const finding of findings) finding.open = open;
    target.textContent = open ? "Collapse all" : "Expand all";
  } else if (target.closest("a")) {
    reveal(target.closest("a").getAttribute("href"));
  }
});
for (const finding of findings) finding.addEventListener("toggle", scrollToProgram);
if (findings.length) scrollToProgram({ target: findings[0] });
search?.addEventListener("input", applyFilters);
for (const control of all(".toolbar, .copy")) control.hidden = false;
reveal(location.hash);
