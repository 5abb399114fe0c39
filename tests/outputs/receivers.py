"""Stand-ins for a SIEM, on loopback: an HTTP server, and the real rsyslog."""

import ipaddress
import json
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.detection.support import until

RSYSLOGD = shutil.which("rsyslogd") or shutil.which("rsyslogd", path="/usr/sbin")
RSYSLOG_HAS_TLS = any(any(Path("/usr").glob(f"{lib}/rsyslog/lmnsd_ossl.so")) for lib in ("lib*", "lib/*"))


def certificate(path):
    """A self-signed certificate for 127.0.0.1, in one file with its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.stem)])
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(signed.public_bytes(pem) + secret)
    return path


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        size = int(self.headers["Content-Length"])
        body = self.rfile.read(size).decode()
        answer = self.server.answer(body)
        status, reply, headers = (*answer, {})[:3] if isinstance(answer, tuple) else (answer, "", {})
        if status == 200 and len(body.encode()) == size:
            self.server.bodies.append(body)
        self.server.requests.append((self.path, self.headers))
        self.send_response(status)
        for name, value in {"Location": "/elsewhere", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    def log_message(self, *_):
        pass


@contextmanager
def http_receiver(pem=None):
    """`answer` gives a request's status, or its status, body and headers. `bodies` are those that got 200."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.bodies, server.requests = lambda _: 200, [], []
        server.handle_error = lambda *_: None  # senders are killed in mid-request on purpose
        server.url = f"{'https' if pem else 'http'}://127.0.0.1:{server.server_port}"
        if pem:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Rsyslog:
    """With `pem`, it speaks TLS and wants that same certificate from the sender."""

    def __init__(self, folder, pem=None):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.url = f"syslog{'+tls' if pem else ''}://127.0.0.1:{self._port}"
        self._folder, self._out, self.process = folder, folder / "received", None
        files = " ".join(f'DefaultNetstreamDriver{kind}File="{pem}"' for kind in ("CA", "Cert", "Key"))
        driver = 'StreamDriver.Name="ossl" StreamDriver.Mode="1" StreamDriver.AuthMode="x509/certvalid"'
        names = ("protocol-version", "pri", "app-name", "msgid", "msg")
        record = ' constant(value=",") '.join(
            f'property(name="{n}" outname="{n}" format="jsonf")' for n in names
        )
        (folder / "rsyslog.conf").write_text(f"""
            global(workDirectory="{folder}" {files if pem else ""})
            module(load="imtcp" {driver if pem else ""})
            input(type="imtcp" address="127.0.0.1" port="{self._port}" ruleset="alerts")
            template(name="json" type="list") {{ constant(value="{{") {record} constant(value="}}\\n") }}
            ruleset(name="alerts") {{ action(type="omfile" file="{self._out}" template="json") }}
        """)

    def start(self):
        command = [RSYSLOGD, "-n", "-f", self._folder / "rsyslog.conf", "-i", "NONE"]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        until(self._listens)
        return self

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def stop(self):
        self.process.terminate()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()

    @property
    def records(self):
        lines = self._out.read_text().split("\n")[:-1] if self._out.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def bodies(self):
        return [record["msg"] for record in self.records]
