"""Records analysts' verdicts, which turn an incident's flows into labelled rows for the site's
next training.
"""

from collections.abc import Iterable
from pathlib import Path

import polars as pl

from fedids.core.errors import FedidsError
from fedids.core.storage import check_format_version, replacing
from fedids.core.text import listed
from fedids.detection.incidents.cases import Case
from fedids.detection.incidents.incident import Evidence
from fedids.detection.incidents.triage.decisions import AlreadyJudged, Review, Triage, Verdict
from fedids.detection.incidents.triage.suppressions import Unconfirmed
from fedids.detection.store.database import Store
from fedids.detection.store.schema import FILE_NAME
from fedids.features.context import DOUBTFUL_PEER
from fedids.features.families import FAMILIES

LABELLED_FOLDER = "labelled"

FORMAT_VERSION = 1
_VERSION_KEY = "fedids.format_version"
# An outbreak's hosts repeat one another, so only this many of a case's incidents give rows.
_LABELLED_IN_A_CASE = 30
_SAME_FLOW = ("start", "src_ip", "src_port", "dst_ip", "dst_port", "protocol")


def give_verdict(
    state: Path | str,
    incident_id: str,
    verdict: Verdict,
    family: str | None = None,
    author: str | None = None,
    seen: str | None = None,
) -> int:
    """Mark an incident, or with None take the mark back. Return how many rows that labels.

    A true incident's rows get its own family, unless `family` corrects it. `seen` is as in `Triage.judge`.
    """
    _check(verdict, family)
    # The store's lock keeps two analysts' verdicts and rows from crossing.
    with Store(state) as store, store.transaction():
        return _label(store, Triage(store, author).judge(incident_id, verdict, family, seen))


def judge_case(
    state: Path | str,
    case_id: str,
    verdict: Verdict,
    family: str | None = None,
    author: str | None = None,
    host: str | None = None,
    seen: str | None = None,
    confirmed: bool = False,
) -> tuple[int, int]:
    """Mark a case's open incidents, or with None take its verdicts back. Return (incidents, rows).

    With a `host`, only that host's incidents change. `seen` is the `Case.mark` that the author saw. A false
    verdict on a whole case must be `confirmed` if a part of it is true, or few hosts have some finding.
    """
    _check(verdict, family)
    with Store(state) as store, store.transaction():
        case, triage = Case(store, store.cases.current(case_id)), Triage(store, author)
        if seen not in (None, case.mark):
            raise AlreadyJudged("your verdict was not stored, because the case has a new finding or verdict")
        if verdict == "false" and not (host or confirmed):
            if rare := case.rare_findings:
                raise Unconfirmed(f"that would also clear {listed(rare, 5)}, which most hosts do not show")
            if case.is_confirmed:
                raise Unconfirmed(
                    "a part of this case has been marked true, and its later days may fall silent"
                )
        ids = case.ids(judged=verdict is None, host=host)
        reviews = [triage.judge(id, verdict, family) for id in ids]
        labelled = reviews[:_LABELLED_IN_A_CASE] if verdict else reviews
        return len(ids), sum(_label(store, review) for review in labelled)


def _check(verdict: Verdict, family: str | None) -> None:
    if family is not None and verdict != "true":
        raise FedidsError("only a true incident can be given a family")
    if family not in (None, *FAMILIES[1:]):
        raise FedidsError(f"there is no family of attack '{family}'. Choose from: {', '.join(FAMILIES[1:])}")


def _label(store: Store, review: Review) -> int:
    """Write the rows that an incident's verdict labels, or remove them if it has none. Return how many."""
    incident = review.incident
    path = _rows_file(store.folder, incident.id)
    tables = [flows.table for flows in store.flows(incident.id)] if incident.verdict else []
    rows = pl.concat(tables, how="diagonal_relaxed") if tables else pl.DataFrame()
    # Peers that an earlier false verdict excused are not part of the attack.
    if incident.verdict == "true" and "dst_ip" in rows:
        excused = _peers_in(item for item in incident.evidence if item.excused is not None)
        accused = _peers_in(item for item in incident.evidence if item.excused is None)
        rows = rows.remove(pl.col("dst_ip").cast(pl.String).is_in(list(excused - accused)))
    if rows.is_empty():
        path.unlink(missing_ok=True)
        return 0
    attack = review.family if review.family in FAMILIES else "other"
    rows = rows.with_columns(label=pl.lit(attack if incident.verdict == "true" else "benign"))
    with replacing(path, private=True) as stream:
        rows.write_parquet(stream, metadata={_VERSION_KEY: str(FORMAT_VERSION)})
    return rows.height


def _peers_in(evidence: Iterable[Evidence]) -> set[str]:
    return {peer for item in evidence for peer in (item.peer, *item.ends) if peer is not None}


def label_of(state: Path, incident_id: str) -> str | None:
    """Return the label that a verdict gave an incident's rows, if it has any."""
    path = _rows_file(state, incident_id)
    return str(_read(path)["label"][0]) if path.exists() else None


def with_verdicts(table: pl.DataFrame, state: Path) -> pl.DataFrame:
    """Append the rows that analysts labelled to a site's rows, which must already have their host context.

    Where a flow is in both, the log's label is removed, so that only the analyst's counts.
    """
    paths = sorted((state / LABELLED_FOLDER).glob("*.parquet"))
    if paths and (state / FILE_NAME).is_file():
        with Store(state) as store:  # the detector may have reopened an incident since its verdict
            paths = [path for path in paths if not (one := store.incident(path.stem)) or one.verdict]
    if not paths:
        return table
    judged = pl.concat(map(_read, paths), how="diagonal_relaxed")
    if DOUBTFUL_PEER not in table:  # a column that only these rows had would give their labels away
        judged = judged.drop(DOUBTFUL_PEER, strict=False)
    if {*_SAME_FLOW, "label"} <= {*table.columns} & {*judged.columns}:
        marks = judged.select(_SAME_FLOW).drop_nulls("start").unique().with_columns(judged=True)
        found = table.select(_SAME_FLOW).join(
            marks, _SAME_FLOW, "left", nulls_equal=True, maintain_order="left"
        )
        table = table.with_columns(label=pl.when(found["judged"].is_null()).then("label"))
    return pl.concat([table, judged], how="diagonal_relaxed")


def _rows_file(state: Path, incident_id: str) -> Path:
    return state / LABELLED_FOLDER / f"{incident_id}.parquet"


def _read(path: Path) -> pl.DataFrame:
    try:
        content = path.read_bytes()
        check_format_version(path, int(pl.read_parquet_metadata(content)[_VERSION_KEY]), FORMAT_VERSION)
        return pl.read_parquet(content)
    except (pl.exceptions.PolarsError, KeyError, ValueError):
        raise FedidsError(
            f"{path} does not hold a verdict's rows. Remove it, or mark the incident again."
        ) from None
