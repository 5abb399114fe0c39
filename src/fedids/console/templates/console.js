// Every page works without this. It adds keys, makes what is asked happen in order, and keeps live parts fresh.
const REFRESH_MILLISECONDS = 3000;
const TYPING_MILLISECONDS = 1500;
const FIELDS = "input:not([type=checkbox], [type=hidden]), textarea, select";

// Pages are fetched and swapped in, since a browser that navigates drops the request and the keys before it.
let queue = Promise.resolve();
let pending = 0;
let failures = 0;
let shown = tidy(location.href);
let typedAt = -Infinity;
const sending = new Set();
history.replaceState(null, "", shown);
focusOnContent();

// The cookie has the token by now, and a notice shows once.
function tidy(href) {
  const address = new URL(href);
  for (const name of ["token", "notice"]) address.searchParams.delete(name);
  return address.href;
}

function enqueue(step) {
  document.documentElement.ariaBusy = String(++pending > 0);
  queue = queue
    .then(step)
    .catch(() => {
      failures++;
      document.getElementById("unsent")?.removeAttribute("hidden");
    })
    .then(() => (document.documentElement.ariaBusy = String(--pending > 0)));
}

const parse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");
const isEdited = (field) => (field.options ? [...field.options].some((option) => option.selected !== option.defaultSelected && option.index) : field.value !== field.defaultValue);

async function visit(href, { body, form, back } = {}) {
  const response = await fetch(href, { method: body ? "POST" : "GET", body });
  const page = await parse(response);
  const problem = page.getElementById("problem");
  if (!response.ok || page.querySelector("#notices [role=alert]:not([hidden])")) failures++;
  if (body && problem) {
    // The page stays as it is, with all that was filled in.
    for (const old of document.querySelectorAll("#notices > :not([id=offline], [id=unsent])")) old.remove();
    document.getElementById("notices").append(problem);
    return problem.querySelector("button, a")?.focus();
  }
  const address = body && !response.redirected ? shown : tidy(response.url);
  const same = address === shown;
  const drafts = same && body ? [...document.querySelectorAll(FIELDS)].filter((field) => field.id && field.form !== form) : [];
  const focused = document.activeElement;
  if (!same && !back) {
    history.replaceState({ scroll: scrollY }, "");
    history.pushState(null, "", address);
  }
  shown = address;
  document.title = page.title;
  document.body.replaceWith(page.body);
  focusOnContent();
  for (const draft of drafts) {
    const field = document.getElementById(draft.id);
    if (field && isEdited(draft)) field.value = draft.value;
    if (draft === focused) field?.focus();
  }
  if (!same) scrollTo(0, back?.scroll ?? 0);
}

// The keyboard starts at a list's first item, and not at the top of the navigation.
function focusOnContent() {
  const start = ["[data-start]", "[data-live] [data-item]", "#heading"].map((one) => document.querySelector(one)).find(Boolean);
  start?.focus({ preventScroll: true });
}

// What a form holds is read at once, so a click always means the page that was clicked on.
function submission(form, button) {
  const values = new URLSearchParams(new FormData(form, button));
  const action = new URL(form.getAttribute("action") ?? shown, shown);
  if (form.method === "post") {
    const key = `${action} ${values}`;
    // A second Enter must not repeat a change, or replace the page that tells of the first.
    if (sending.has(key)) return () => {};
    sending.add(key);
    return () => visit(action, { body: values, form }).finally(() => sending.delete(key));
  }
  action.search = values;
  return () => visit(action);
}

// The bar of bulk actions counts the ticked rows, and never covers the one just ticked.
function showChosen(box) {
  const bar = box.form.querySelector(".bulk");
  bar.querySelector("output").value = `${box.form.querySelectorAll("[name=chosen]:checked").length} chosen`;
  const covered = box.closest("tr").getBoundingClientRect().bottom - bar.getBoundingClientRect().top;
  if (box.checked && covered > 0) scrollBy(0, covered + 8);
}

document.addEventListener("click", (event) => {
  typedAt = -Infinity;
  // By a double click's second half, another button may lie under the pointer.
  if (event.detail > 1 && event.target.closest("button, a")) return event.preventDefault();
  if (!event.target.closest("#notices")) document.querySelector("#notices #problem")?.remove();
  if (event.target.matches("[data-all]")) {
    for (const box of event.target.form.querySelectorAll("[name=chosen]")) box.checked = event.target.checked;
  }
  if (event.target.matches("[data-all], [name=chosen]")) showChosen(event.target);
  const link = event.target.closest("a[href]:not([data-plain], [href^='#'])");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  const href = link.href;
  enqueue(() => visit(href));
});

document.addEventListener("submit", (event) => {
  if (event.target.matches("[data-plain]")) return;
  event.preventDefault();
  typedAt = -Infinity;
  enqueue(submission(event.target, event.submitter));
});

addEventListener("popstate", (event) => {
  const href = location.href;
  if (href.split("#")[0] !== shown.split("#")[0]) enqueue(() => visit(href, { back: event.state ?? {} }));
});

// A key means the page that the steps before it lead to. After a failure the waiting keys are dropped.
document.addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || event.key.length > 1) return;
  // Words that go on after their field has been swapped away are no shortcuts either.
  if (event.target.matches(FIELDS) || event.timeStamp - typedAt < TYPING_MILLISECONDS) return void (typedAt = event.timeStamp);
  const before = failures;
  if (event.key === "/") event.preventDefault();
  enqueue(() => failures === before && press(event.key));
});

function press(key) {
  if (key === "b") return history.back();
  const step = { j: 1, k: -1 }[key];
  if (step) {
    const items = [...document.querySelectorAll("[data-item]")];
    const here = items.findLastIndex((item) => !(item.compareDocumentPosition(document.activeElement) & Node.DOCUMENT_POSITION_PRECEDING));
    return items[Math.max(here + step, 0)]?.focus();
  }
  const control = document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (!control) return;
  if (control.matches(FIELDS)) return control.focus();
  if (control.matches("[data-plain]")) return control.click();
  return control.form ? submission(control.form, control)() : visit(control.href);
}

// A part that is being used is left alone, so that a row never moves from under a click.
const inUse = (part) =>
  part.querySelector(":focus:not(a)") ||
  part.querySelector("a:hover, button:hover, tr:hover, input:checked, details[open]") ||
  [...part.querySelectorAll(FIELDS)].some(isEdited) ||
  !getSelection().isCollapsed;

async function refresh() {
  const body = document.body;
  if (document.hidden || pending || !body.querySelector("[data-live]")) return;
  const response = await fetch(shown).catch(() => null);
  const page = response?.ok && (await parse(response));
  if (pending || body !== document.body) return;
  document.getElementById("offline").hidden = Boolean(page);
  for (const part of page ? body.querySelectorAll("[data-live]") : []) {
    const fresh = page.querySelector(`[data-live="${part.dataset.live}"]`);
    if (!fresh) return enqueue(() => visit(shown));
    if (inUse(part) || fresh.isEqualNode(part)) continue;
    const focused = part.querySelector("a:focus")?.getAttribute("href");
    part.replaceWith(fresh);
    // The focus stays on its own link, wherever that has moved.
    if (focused) (fresh.querySelector(`a[href="${CSS.escape(focused)}"]`) ?? document.getElementById("heading")).focus({ preventScroll: true });
  }
}

const keepFresh = () => setTimeout(() => refresh().finally(keepFresh), REFRESH_MILLISECONDS);
keepFresh();
