"""Phrases about an incident's host and evidence, which outputs show beside its title and reasons."""

from fedids.detection.incidents.incident import Asset, Evidence, Incident

# Stored evidence has no field that says whether its text lists the parts of its score. This label shows it.
SCORE_LABEL = "score: "


def description_of(incident: Incident) -> str:
    """List the names, the owner, the MAC address and the tenant of an incident's host, as far as known."""
    tenant = f"tenant {incident.tenant}" if incident.tenant else None
    facts = [*facts_of(incident.asset), incident.host_name, incident.mac, tenant]
    return ", ".join(dict.fromkeys(filter(None, facts)))


def facts_of(asset: Asset | None) -> list[str]:
    """Put an asset in words, such as "pay-1", "owned by Finance" and "critical importance"."""
    if asset is None:
        return []
    facts = [asset.name] if asset.name else []
    if asset.owner:
        facts.append(f"owned by {asset.owner}")
    if asset.importance:
        facts.append(f"{asset.importance} importance")
    return facts


def described(text: str, incident: Incident) -> str:
    """Add the description of an incident's host in brackets, if it has one."""
    return f"{text} ({description})" if (description := description_of(incident)) else text


def parts_of(evidence: Evidence) -> str:
    """List the parts of a score, the largest first, such as "steady rhythm +1, new name +0.25"."""
    parts = sorted(evidence.parts.items(), key=lambda part: -part[1])
    return ", ".join(f"{name.replace('_', ' ')} {round(value, 2):+g}" for name, value in parts)


def details_of(evidence: Evidence) -> list[str]:
    """Return the facts that the evidence's own text leaves out."""
    score = None if SCORE_LABEL in evidence.text else parts_of(evidence)
    facts = {"name": evidence.name, "network": evidence.network, "score": score}
    return [f"{label}: {fact}" for label, fact in facts.items() if fact and fact not in evidence.text]
