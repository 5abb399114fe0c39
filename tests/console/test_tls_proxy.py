"""A team's console behind Debian's nginx, set up as the manual shows."""

import re
import shutil
import socket
import ssl
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from fedids.deployment.users import Users
from harness.processes import free_port
from tests.console.command import console_on
from tests.console.support import Page, history_in, incidents_in
from tests.detection.support import until
from tests.intelligence.support import SCANNER
from tests.paths import ROOT

pytestmark = pytest.mark.slow

MANUAL = ROOT / "docs/console.md"
NAME = "ids.example.org"


@contextmanager
def proxying(folder, port, console_port):
    """Run nginx with the manual's server block, and only its ports and its certificate's place changed."""
    if not (nginx := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        pytest.skip("needs Debian's nginx-light, which .ci/run installs")
    (server,) = re.findall(r"(?s)```nginx\n(.*?)```", MANUAL.read_text())
    for old, new in {
        "listen 443": f"listen 127.0.0.1:{port}",
        ":8600": f":{console_port}",
        "/etc/ssl": folder,
    }.items():
        assert old in server
        server = server.replace(old, str(new))
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    names = ["-subj", f"/CN={NAME}", "-addext", f"subjectAltName=DNS:{NAME}"]
    files = ["-keyout", "ids.key", "-out", "ids.pem"]
    subprocess.run([*request.split(), *names, *files], cwd=folder, check=True, capture_output=True)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    own = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
    one_process = "daemon off; master_process off; pid nginx.pid; events {}"
    (folder / "nginx.conf").write_text(f"{one_process} http {{ access_log off; {own} {server} }}")

    def listens():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            until(listens)
            yield ssl.create_default_context(cafile=folder / "ids.pem")
        finally:
            process.kill()


class ToLoopback(httpx.HTTPTransport):
    """Dials loopback in place of the name, which is still sent, and checked against the certificate."""

    def handle_request(self, request):
        assert (request.url.scheme, request.url.host) == ("https", NAME), "no link leads past the proxy"
        address, extensions = request.url.copy_with(host="127.0.0.1"), {"sni_hostname": NAME}
        sent = httpx.Request(request.method, address, headers=request.headers, stream=request.stream)
        sent.extensions = request.extensions | extensions
        return super().handle_request(sent)


@pytest.mark.parametrize("prefix", ["", "/fedids"])
def test_a_user_signs_in_reads_and_judges_through_the_proxy(site, tmp_path, prefix):
    password, incident = Users(site).add("ana", "analyst", "test"), incidents_in(site)[SCANNER]
    port, console_port = free_port(), free_port()
    origin = f"https://{NAME}:{port}"
    wanted = f"{origin}{prefix}/sites/north/incidents/{incident.id}"
    with (
        console_on(site, "--port", console_port, "--url", origin + prefix) as address,
        proxying(tmp_path, port, console_port) as trust,
        httpx.Client(transport=ToLoopback(trust), follow_redirects=True, timeout=60) as client,
    ):
        assert address == f"{origin}{prefix}/"
        asked = client.get(wanted)
        assert (asked.status_code, asked.headers["server"][:5], SCANNER in asked.text) == (
            401,
            "nginx",
            False,
        )
        action, going = (re.search(rf'{key}="(.*?)"', asked.text)[1] for key in ("action", '"wanted" value'))
        form = {"name": "ana", "password": password, "wanted": going}
        page = Page(client.post(origin + action, data=form, headers={"Origin": origin}))
        assert (page.url, page.status, SCANNER in page.text) == (wanted, 200, True)
        for link in (link for link in page.links if link.endswith((".css", ".js", "/hosts"))):
            assert client.get(link).status_code == 200

        verdict = {"mark": "true", "seen": "open"}
        elsewhere = client.post(
            f"{wanted}/verdict", data=verdict, headers={"Origin": "https://other.example"}
        )
        assert (elsewhere.status_code, incidents_in(site)[SCANNER].verdict) == (403, None)
        judged = client.post(f"{wanted}/verdict", data=verdict, headers={"Origin": origin})
        assert (judged.status_code, str(judged.url).startswith(origin + prefix)) == (200, True)
    assert (incidents_in(site)[SCANNER].verdict, history_in(site / "state")[-1].author) == ("true", "ana")
