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
history.replaceState(null, "", shown);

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
  if (body && problem && form.isConnected) {
    // The form stays as it was filled in.
    for (const old of document.querySelectorAll("#notices > :not([id=offline], [id=unsent])")) old.remove();
    return document.getElementById("notices").append(problem);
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
  for (const draft of drafts) {
    const field = document.getElementById(draft.id);
    if (field && isEdited(draft)) field.value = draft.value;
    if (draft === focused) field?.focus();
  }
  if (!same) scrollTo(0, back?.scroll ?? 0);
}

// What a form holds is read at once, so a click always means the page that was clicked on.
function submission(form, button) {
  const values = new URLSearchParams(new FormData(form, button));
  const action = new URL(form.getAttribute("action") ?? shown, shown);
  if (form.method === "post") return () => visit(action, { body: values, form });
  action.search = values;
  return () => visit(action);
}

document.addEventListener("click", (event) => {
  typedAt = -Infinity;
  // By a double click's second half, another button may lie under the pointer.
  if (event.detail > 1 && event.target.closest("button, a")) return event.preventDefault();
  if (!event.target.closest("#notices")) document.querySelector("#notices #problem")?.remove();
  if (event.target.matches("[data-all]")) {
    for (const box of event.target.form.querySelectorAll("[name=chosen]")) box.checked = event.target.checked;
  }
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
  enqueue(() => {
    const control = failures === before && document.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
    if (control) return control.form ? submission(control.form, control)() : visit(control.href);
  });
});

// A part that is being used is left alone, so that a row never moves from under a click.
const inUse = (part) =>
  part.matches(":focus-within") ||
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
    if (!inUse(part) && !fresh.isEqualNode(part)) part.replaceWith(fresh);
  }
}

const keepFresh = () => setTimeout(() => refresh().finally(keepFresh), REFRESH_MILLISECONDS);
keepFresh();
