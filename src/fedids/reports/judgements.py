"""Describing the sites' judgements of a run's model, and any investigation."""

from fedids.core.text import counted, listed
from fedids.reports.wording import Metrics


def sentences(metrics: Metrics) -> list[str]:
    """Describe the objections and any investigation.

    There is nothing to say if every site accepted the model.
    """
    objections = list((metrics.get("objections") or {}).items()) if metrics.get("usable", True) else []
    said = [f"{site} objects, and keeps the model that it had, since {why}." for site, why in objections[:3]]
    if more := [site for site, _ in objections[3:]]:
        said.append(f"Objecting too: {listed(more)}.")
    if not (investigation := metrics.get("investigation")):
        return said
    candidates = f"{counted(len(investigation['candidates']), 'candidate')}, each without some of the sites"
    if objected := investigation["objected"]:
        said.append(
            f"{listed(objected)} objected to the first model, so the training was investigated with "
            f"{candidates}. Each site uses those that it admitted."
        )
    if suspect := investigation["suspect"]:
        fate = "is barred from the next training" if investigation["barred"] else "is a suspect"
        said.append(f"Only the candidate without {suspect} is good, so that site {fate}.")
    return said
