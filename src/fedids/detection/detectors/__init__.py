"""The detectors that score each flow alone, and the registry that plug-ins add theirs to.

The behaviours work on summaries instead, and `fedids.detection.detectors.loops` runs those.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import polars as pl

from fedids.core.errors import FedidsError
from fedids.core.plugins import Registry
from fedids.detection.detector import Batch, Detector, Finding
from fedids.detection.detectors import anomaly, classifier, indicator
from fedids.detection.incidents.families import HEALTH, KINDS, OF_THE_MODEL
from fedids.detection.state.marks import GROUPINGS

DETECTORS: Registry[Detector] = Registry(
    "detector", {"indicator": indicator.detect, "classifier": classifier.detect, "anomaly": anomaly.detect}
)
# The built-in detectors read only these columns of `Batch.contacts`. The others are made only for plug-ins.
BUILT_IN_COLUMNS = ("serial", "src_ip", "dst_ip", "name", "from_home", "to_home", "failed", "one_way")


def findings_in(
    batch: Batch, names: Iterable[str], broken: Callable[[str, Exception], None] = lambda name, error: None
) -> list[Finding]:
    """Run the named detectors on a batch, and return their findings.

    A plug-in that fails finds nothing, and `broken` is called with its name and its error. A model's
    detectors run last, so that no other skips a flow because a model has flagged it.
    """
    findings: list[Finding] = []
    for name in sorted(names, key=OF_THE_MODEL.__contains__):
        found = pl.lit(False)
        if findings:
            found = pl.col("serial").is_in(pl.concat(one.flows["serial"] for one in findings).implode())
        given = replace(batch, contacts=batch.contacts.with_columns(found=found))
        if name in DETECTORS.built_in:
            own = list(DETECTORS[name](given))
        else:
            try:
                own = [_checked(finding, batch) for finding in DETECTORS[name](given) or ()]
            except (Exception, pl.exceptions.PanicException) as error:
                broken(name, error)
                continue
        findings += [replace(one, detector=one.detector or name) for one in own if one.flows.height]
    return findings


def _checked(finding: Finding, batch: Batch) -> Finding:
    """Validate a plug-in's finding and copy out what the engine reads, so that no fault can show later."""
    if finding.family not in KINDS or finding.family == HEALTH or finding.grouping not in GROUPINGS:
        raise FedidsError(f"there is no family {finding.family!r}, or no grouping {finding.grouping!r}")
    if not 0 <= finding.strength < 100:
        raise FedidsError(f"{finding.strength} is not a strength")
    figures = (
        pl.col(name).cast(pl.Float32).fill_nan(None).fill_null(1)
        for name in ("score", "rank")
        if name in finding.flows
    )
    flows = finding.flows.select(pl.col("serial").cast(pl.UInt64), *figures)
    if not flows["serial"].is_in(batch.contacts["serial"].implode()).all(ignore_nulls=False):
        raise FedidsError("a finding's flows are not those of its batch")
    return replace(
        finding,
        title=str(finding.title),
        text=str(finding.text),
        detector=str(finding.detector),
        flows=flows.unique("serial", maintain_order=True),
        peer=str(finding.peer) if finding.peer else None,
        port=None if finding.port is None else int(finding.port),
        name=str(finding.name) if finding.name else None,
        users=int(finding.users),
        numbers={str(name): float(value) for name, value in finding.numbers.items()},
        least_flows=None if finding.least_flows is None else int(finding.least_flows),
    )
