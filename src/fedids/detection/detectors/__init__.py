"""The detectors, in the order in which they see a batch."""

from dataclasses import replace

import polars as pl

from fedids.core.plugins import Registry
from fedids.detection.detector import Batch, Detector, Finding
from fedids.detection.detectors import anomaly, classifier, indicator
from fedids.detection.detectors.behaviours import behaviours

DETECTORS: Registry[Detector] = Registry(
    "detector",
    {
        "classifier": classifier.detect,
        "indicator": indicator.detect,
        "anomaly": anomaly.detect,
        "behaviours": behaviours,
    },
)


def findings_in(batch: Batch) -> list[Finding]:
    findings: list[Finding] = []
    for name, detect in DETECTORS.items():
        found = pl.concat([batch.contacts["serial"].clear(), *(one.flows["serial"] for one in findings)])
        contacts = batch.contacts.with_columns(found=pl.col("serial").is_in(found.implode()))
        for finding in detect(replace(batch, contacts=contacts)):
            findings.append(replace(finding, detector=finding.detector or name))
    return findings
