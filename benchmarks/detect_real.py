"""Incidents on real logs, split by time: the budget, an attack spliced in, and transfer between networks.

python -m benchmarks.detect_real
"""

import tempfile
from collections import Counter
from pathlib import Path

import polars as pl
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

from benchmarks.detect_logs import FILES, real_log, train, write_log
from fedids.detection.detector import Batch
from fedids.detection.detectors import DETECTORS, findings_in
from fedids.detection.ingest.addresses import Home
from fedids.detection.ingest.contacts import contacts_of
from fedids.detection.ingest.events import events_of
from fedids.detection.model.calibration import calibrate, incidents_per_day
from fedids.detection.model.thresholds import Calibration
from fedids.detection.run import detect
from fedids.features.inputs import encode
from fedids.flows import read_flows
from fedids.models.model import class_names
from fedids.models.scoring import Scorer

BUDGET = 10
SEEDS = (0, 1, 2)
INFECTED = "192.168.1.195"


def halves(log, by):
    """Cut at the middle of the clock, or at the time that leaves half of the rows on each side."""
    times = log["ts"]
    cut = (times.min() + times.max()) / 2 if by == "clock" else times.median()
    return log.filter(times < cut), log.filter(times >= cut)


def spliced(host, guest):
    """Move the log `guest` in time to start with the log `host`, and interleave the two."""
    moved = guest.with_columns(pl.col("ts") + (host["ts"].min() - guest["ts"].min()))
    return pl.concat([host, moved]).sort("ts", maintain_order=True)


def copied(log):
    """Copy the infected host's flows to six addresses."""
    source = pl.col("id.orig_h")
    return pl.concat(log.with_columns(source.replace(INFECTED, f"192.168.1.{200 + n}")) for n in range(6))


def judged(model, path):
    """Return the scored log, and for each flow whether its label is an attack, or null if it has none."""
    scored = Scorer(model).score(read_flows(path))
    return scored, class_names(scored.table["label"], "binary") == "attack"


def flagged(model, scored):
    """Return the rows that the model and its anomaly score put into incidents."""
    batch = Batch(
        contacts_of(scored.table, events_of(scored.table, Home(), ""), ""),
        scored.table,
        scored,
        Calibration.of(model),
    )
    return pl.concat(finding.flows["serial"] for finding in findings_in(batch, DETECTORS.built_in))


def budget_and_attack(folder, by, seed):
    (benign_early, benign_late), (iot_early, iot_late) = (
        halves(real_log(n), by) for n in ("benign", "iot23")
    )
    model = train(folder, {"benign": benign_early, "iot23": iot_early}, seed)
    baseline = write_log(folder / "early.log", benign_early, labelled=True)
    site = calibrate(model, baseline, BUDGET)
    late = write_log(folder / "late.log", benign_late)
    days = (benign_late["ts"].max() - benign_late["ts"].min()) / 86400
    mixed = write_log(folder / "mixed.log", spliced(benign_late, iot_late), labelled=True)
    found = detect(site, mixed).incidents
    infected = Counter(incident.family for incident in found if incident.host == INFECTED)
    scored, attack = judged(site, mixed)
    caught = attack.gather(flagged(site, scored)).sum() / attack.sum()
    alone = len(detect(site, late).incidents)
    dirty = calibrate(
        model, write_log(folder / "dirty.log", spliced(benign_early, copied(iot_early))), BUDGET
    )
    still = attack.gather(flagged(dirty, scored)).sum() / attack.sum()
    print(
        f"| {by} | {seed} | {len(detect(model, late).incidents) / days:.1f} | {alone / days:.1f} ({alone}) "
        f"| {(len(found) - infected.total()) / days:.1f} "
        f"| {', '.join(f'{count} {family}' for family, count in infected.most_common())} | {caught:.1%} "
        f"| {still:.1%} |"
    )
    return site, baseline, mixed


def anomaly_quality(site, baseline, mixed):
    """Measure the anomaly score alone, beside an isolation forest fitted on the same baseline."""
    scored, attack = judged(site, mixed)
    known = attack.is_not_null().to_numpy()
    fitted, tested = (
        scored.view.scaling.apply(encode(scored.view.features, table))
        for table in (judged(site, baseline)[0].table, scored.table)
    )
    forest = IsolationForest(random_state=0).fit(fitted)
    ours, theirs = (
        Calibration.of(site).normal.anomaly_scores(scored.view.features, scored.table),
        -forest.score_samples(tested),
    )
    return [roc_auc_score(attack.drop_nulls(), scores[known]) for scores in (ours, theirs)]


def transfer(folder):
    print(
        "\n| trained on | run on | recall | false positives | incidents a day | calibrated: a day, recall |"
    )
    for source in ("iot23", "botnet"):
        model = train(folder, {source: real_log(source)})
        for target in (name for name in FILES if name != source):
            early, late = halves(real_log(target), "rows")
            log = write_log(folder / "late.log", late, labelled=True)
            site = calibrate(model, write_log(folder / "early.log", early), BUDGET)
            scored, attack = judged(site, log)
            said, rows = pl.Series(scored.attack), flagged(site, scored)
            recall, kept = "-", "-"
            if attack.any():
                recall, kept = (
                    f"{said.filter(attack).mean():.1%}",
                    f"{attack.gather(rows).sum() / attack.sum():.1%}",
                )
            print(
                f"| {source} | {target} | {recall} | {said.filter(~attack).mean():.1%} "
                f"| {incidents_per_day(model, log):.1f} | {incidents_per_day(site, log):.1f}, {kept} |"
            )


def main():
    print(
        "| cut | seed | benign a day, uncalibrated | calibrated (incidents) | with IoT-23 spliced in "
        "| incidents of the infected host | malicious flows in them | with six copies of it in the baseline |"
    )
    with tempfile.TemporaryDirectory() as name:
        for by in ("clock", "rows"):
            for seed in SEEDS:
                logs = budget_and_attack(Path(name), by, seed)
            print("anomaly score AUC {:.3f}, isolation forest {:.3f}".format(*anomaly_quality(*logs)))
        transfer(Path(name))


if __name__ == "__main__":
    main()
