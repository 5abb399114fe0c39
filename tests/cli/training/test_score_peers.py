"""`score` and `evaluate` give a model the doubt about each peer, as `detect` does."""

import json

from fedids.models.file import save_model
from tests.detection.office import HOST, SERVER, browsing, calls, write_conns, write_lookups
from tests.detection.support import HOUR, peer_model


def test_score_and_evaluate_read_the_names_beside_the_flows(fedids, tmp_path):
    logs, model, labels = tmp_path / "logs", tmp_path / "model.safetensors", tmp_path / "labels.csv"
    write_conns(logs / "conn.log", [*browsing(1), *calls([HOUR + 70 * n for n in range(6)])])
    write_lookups(logs / "dns.log", [(HOUR - 1, HOST, "c2.rare.example", "NOERROR", SERVER)])
    labels.write_text(f"address,family\n{SERVER},botnet\n")
    save_model(peer_model(), model)
    assert "6 are flagged" in fedids("score", model, logs, "--out", tmp_path / "scores.csv").stderr
    figures = json.loads(fedids("evaluate", model, logs, "--label-file", labels, "--json").stdout)
    assert (figures["recall"], figures["false_positive_rate"]) == (1, 0)
