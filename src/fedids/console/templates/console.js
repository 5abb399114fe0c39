// Every page works without this: it adds keyboard shortcuts, and keeps live parts fresh.
const REFRESH_MILLISECONDS = 3000;

// The cookie has the token by now, so it need not stay on the screen.
const address = new URL(location);
address.searchParams.delete("token");
history.replaceState(null, "", address);

document.addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  document.querySelector(`[data-key="${CSS.escape(event.key)}"]`)?.click();
});

// A part that is being used is left alone, so that a row never moves from under a click.
const inUse = (part) => part.matches(":focus-within") || part.querySelector("a:hover, button:hover") || !getSelection().isCollapsed;

async function refresh() {
  const parts = document.querySelectorAll("[data-live]");
  if (!parts.length) return;
  if (!document.hidden) {
    const response = await fetch(location.href).catch(() => null);
    document.getElementById("offline").hidden = Boolean(response?.ok);
    if (response?.ok) {
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      for (const part of parts) {
        const fresh = page.querySelector(`[data-live="${part.dataset.live}"]`);
        if (!fresh) location.reload();
        else if (!inUse(part) && !fresh.isEqualNode(part)) part.replaceWith(fresh);
      }
    }
  }
  setTimeout(refresh, REFRESH_MILLISECONDS);
}
setTimeout(refresh, REFRESH_MILLISECONDS);
