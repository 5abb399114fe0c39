"""The console as a client meets it, through HTTP in this process."""

from copy import copy
from html.parser import HTMLParser
from urllib.parse import urljoin, urlsplit

from fastapi.testclient import TestClient

from fedids.console.app import build
from fedids.console.guard import Guard
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.store.database import Store

ORIGIN = "http://127.0.0.1:8000"
HOSTILE = "<img/src=x/onerror=\"document.title='run'\">{{7*7}}"


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.url, self.status, self.tags, self.links, pieces = (
            str(response.url),
            response.status_code,
            [],
            [],
            [],
        )
        self.handle_data = pieces.append
        self.html = response.text
        self.feed(self.html)
        self.text = " ".join(" ".join(pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [urljoin(self.url, value) for name, value in attributes if name in ("href", "src")]


class Visitor:
    """Someone who has opened the printed address."""

    def __init__(self, folder, url=None):
        self.guard = Guard(folder, url)
        self.origin, self.app = self.guard.origin or ORIGIN, build(folder, self.guard)
        self.client = self.stranger()
        self.first = Page(self.client.get(self.guard.entrance))

    def stranger(self):
        return TestClient(self.app, self.origin)

    def signed_in(self, name, password, wanted=""):
        """Another person at the same console."""
        other = copy(self)
        other.client, form = self.stranger(), {"name": name, "password": password, "wanted": wanted}
        address = f"{self.guard.entrance}sign-in"
        other.first = Page(other.client.post(address, data=form, headers={"Origin": self.origin}))
        return other

    def colleague(self, name, role="analyst"):
        return self.signed_in(name, self.guard.users.add(name, role, "test"))

    def get(self, path, **query):
        return Page(self.client.get(f"{self.guard.root}/{path}", params=query))

    def post(self, path, **form):
        return Page(self.client.post(f"{self.guard.root}/{path}", data=form, headers={"Origin": self.origin}))

    def tour(self):
        """Every page that links lead to, by path. Of those that differ only in their query, the first."""
        pages, waiting = {}, [self.first.url]
        while waiting:
            address = waiting.pop()
            path = urlsplit(address).path.removeprefix(self.guard.root)
            if path not in pages and not address.startswith("data:"):
                assert address.startswith(self.origin), "the console loads and links to nothing outside"
                pages[path] = Page(self.client.get(address))
                waiting += pages[path].links
        return pages


def incidents_in(site):
    with Store(site / "state") as store:
        return {one.host: one for one in store.incidents()}


def history_in(state):
    """The oldest change first."""
    with Store(state) as store:
        return Triage(store).history()[::-1]


def opt_in(site):
    """Let the site take and publish indicators with one witness."""
    settings = site / "site.toml"
    settings.write_text(settings.read_text().replace("one_witness = false", "one_witness = true"))
