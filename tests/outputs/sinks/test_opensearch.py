"""The bulk sink against a real OpenSearch, which the test starts on loopback.

It takes a minute, so it runs only if FEDIDS_OPENSEARCH names OpenSearch's start script. With conda-forge's
package, also set JAVA_HOME, and make the empty folder libexec/opensearch/plugins that the package leaves out.
"""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from fedids.outputs.alerts import FORMATS
from tests.detection.support import until
from tests.outputs.alerts.test_alerts import varied  # noqa: F401
from tests.outputs.made_up import incident
from tests.outputs.test_delivery import deliver

# OpenSearch wants an ordinary user.
USER = os.geteuid() or 65534


@pytest.fixture(scope="module")
def folder():
    """Outside pytest's folders, which other users cannot enter."""
    with tempfile.TemporaryDirectory() as name:
        shutil.chown(name, USER)
        yield Path(name)


@pytest.fixture(scope="module")
def opensearch(folder):
    if not (script := os.environ.get("FEDIDS_OPENSEARCH")):
        pytest.skip("needs FEDIDS_OPENSEARCH, the path of bin/opensearch")
    (folder / "opensearch.yml").touch()
    installed = Path(script).resolve().parents[1] / "config"
    shutil.copy(installed / "log4j2.properties", folder)
    options = (installed / "jvm.options").read_text().replace("logs/", f"{folder}/")
    (folder / "jvm.options").write_text(f"{options}\n-Xms512m\n-Xmx512m\n-XX:TieredStopAtLevel=1\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        "discovery.type": "single-node",
        "network.host": "127.0.0.1",
        "http.port": port,
        "transport.port": 0,
        "path.data": folder / "data",
        "path.logs": folder / "logs",
        "cluster.routing.allocation.disk.threshold_enabled": "false",
    }
    command = [script, *(f"-E{name}={value}" for name, value in settings.items())]
    environment = {**os.environ, "OPENSEARCH_PATH_CONF": str(folder)}
    with (
        subprocess.Popen(command, env=environment, user=USER, cwd=folder) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):

        def ready():
            assert process.poll() is None, "OpenSearch ended"
            with suppress(httpx.TransportError):
                return client.get("/_cluster/health").is_success

        try:
            until(ready, 240)
            yield client
        finally:
            process.terminate()


def documents(opensearch, index):
    opensearch.post(f"/{index}/_refresh")
    return [hit["_source"] for hit in opensearch.get(f"/{index}/_search?size=100").json()["hits"]["hits"]]


@pytest.mark.parametrize("format", FORMATS)
def test_every_kind_of_alert_is_indexed_once_though_sent_twice(format, opensearch, outbox, varied):  # noqa: F811
    alerts = [replace(one, id=f"{number:032x}") for number, one in enumerate(varied)]
    for _ in range(2):
        for alert in alerts:
            outbox.post(alert)
        assert deliver(outbox, f"{opensearch.base_url}/{format}/_bulk", format) == (None, [])
    assert len(documents(opensearch, format)) == 5 + len(alerts)


def test_a_data_stream_and_the_default_index(opensearch, outbox):
    opensearch.put("/_index_template/stream", json={"index_patterns": ["stream"], "data_stream": {}})
    assert deliver(outbox, f"{opensearch.base_url}/stream/_bulk") == (None, [])
    assert len(opensearch.get("/_data_stream/stream").json()["data_streams"]) == 1
    outbox.post(incident("10.0.0.9"))
    assert deliver(outbox, f"{opensearch.base_url}/_bulk") == (None, [])
    assert [len(documents(opensearch, index)) for index in ("stream", "fedids-alerts")] == [5, 1]


def test_an_item_that_the_mapping_refuses_is_kept_with_the_reason(opensearch, outbox):
    opensearch.put("/typed", json={"mappings": {"properties": {"fedids.host": {"type": "ip"}}}})
    outbox.post(incident("00:11:22:33:44:55"))
    outbox.post(incident("10.0.0.9"))
    failure, waiting = deliver(outbox, f"{opensearch.base_url}/typed/_bulk")
    assert (waiting, len(documents(opensearch, "typed"))) == (["00:11:22:33:44:55"], 6)
    assert "failed to parse field [fedids.host]" in failure


def test_alerts_wait_while_the_index_is_read_only(opensearch, outbox):
    opensearch.put("/locked", json={"settings": {"index.blocks.write": True}})
    failure, waiting = deliver(outbox, f"{opensearch.base_url}/locked/_bulk")
    assert (len(waiting), "blocked by" in failure) == (5, True)
    opensearch.put("/locked/_settings", json={"index.blocks.write": False})
    assert deliver(outbox, f"{opensearch.base_url}/locked/_bulk") == (None, [])
    assert len(documents(opensearch, "locked")) == 5
