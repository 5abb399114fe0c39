"""The families of incidents, the names of the detectors, and the ATT&CK technique of each."""

from dataclasses import dataclass

ANOMALY, INDICATOR, HEALTH = "anomaly", "indicator", "health"
# This family holds what other sites have shared but not confirmed. See `fedids.detection.detectors.leads`.
LEAD = "lead"
LISTED_LOOKUP, LISTED_CLIENT, ONE_WITNESS = "listed-lookup", "listed-client", "one-witness"
SUSPECTED_NAME = "suspected-name"
# These detectors' findings are a model's opinion.
CLASSIFIERS = ("classifier", "lowered-classifier", "common-classifier", "weak-classifier", "recognised-calls")
OF_THE_MODEL = (*CLASSIFIERS, ANOMALY)
# These detectors count the logins and web requests in hosts' own logs, and not flows.
OF_SYSTEM_LOGS = ("failed-logins", "spraying", "guessed-login", "web-probing", "injection", "login-posts")
# These detectors find DNS lookups, and not connections. "dns-volume" counts connections to port 53.
OF_LOOKUPS = ("dns-tunnel", "dns-beacon", "generated-names", LISTED_LOOKUP)
OF_DNS = (*OF_LOOKUPS, "dns-volume")
SEVERITIES = ("low", "medium", "high", "critical")
# This is the detector's name in `Incident.rest`.
THE_REST = "the-rest"


@dataclass(frozen=True)
class Technique:
    """An entry of MITRE ATT&CK Enterprise."""

    id: str
    name: str
    tactic_id: str
    tactic: str


@dataclass(frozen=True)
class Kind:
    """How a family's incidents are presented. `number` is its signature id in a SIEM, so never reuse one."""

    number: int
    title: str
    severity: str
    technique: Technique | None = None


_DENIAL = Technique("T1498", "Network Denial of Service", "TA0040", "Impact")
_DISCOVERY = Technique("T1046", "Network Service Discovery", "TA0007", "Discovery")
_GUESSING = Technique("T1110", "Brute Force", "TA0006", "Credential Access")
_PUBLIC_EXPLOIT = Technique("T1190", "Exploit Public-Facing Application", "TA0001", "Initial Access")
_CONTROL = Technique("T1071", "Application Layer Protocol", "TA0011", "Command and Control")
_REMOTE_EXPLOIT = Technique("T1210", "Exploitation of Remote Services", "TA0008", "Lateral Movement")

# These behaviours have a technique other than their family's.
TECHNIQUES = {
    "background": Technique("T1595", "Active Scanning", "TA0043", "Reconnaissance"),
    "bulk-mail": Technique("T1496", "Resource Hijacking", "TA0040", "Impact"),
    "dns-tunnel": Technique("T1048", "Exfiltration Over Alternative Protocol", "TA0010", "Exfiltration"),
    "chain": Technique("T1105", "Ingress Tool Transfer", "TA0011", "Command and Control"),
    "icmp-tunnel": Technique("T1095", "Non-Application Layer Protocol", "TA0011", "Command and Control"),
    "generated-names": Technique("T1568", "Dynamic Resolution", "TA0011", "Command and Control"),
    "lateral-movement": Technique("T1021", "Remote Services", "TA0008", "Lateral Movement"),
    "rotation": Technique("T1008", "Fallback Channels", "TA0011", "Command and Control"),
    "spraying": Technique("T1110.003", "Password Spraying", "TA0006", "Credential Access"),
    "guessed-login": Technique("T1078", "Valid Accounts", "TA0001", "Initial Access"),
    "web-probing": Technique("T1595", "Active Scanning", "TA0043", "Reconnaissance"),
    "upload": Technique("T1041", "Exfiltration Over C2 Channel", "TA0010", "Exfiltration"),
}

KINDS = {
    "dos": Kind(1_900_001, "Denial of service", "medium", _DENIAL),
    "scan": Kind(1_900_002, "Scan", "low", _DISCOVERY),
    "brute-force": Kind(1_900_003, "Brute force", "medium", _GUESSING),
    "web-attack": Kind(1_900_004, "Web attack", "medium", _PUBLIC_EXPLOIT),
    "botnet": Kind(1_900_005, "Botnet traffic", "high", _CONTROL),
    "exploit": Kind(1_900_006, "Exploit", "high", _REMOTE_EXPLOIT),
    "infiltration": Kind(1_900_007, "Infiltration", "high"),
    "other": Kind(1_900_008, "Attack traffic", "medium"),
    ANOMALY: Kind(1_900_009, "Unusual traffic", "low"),
    INDICATOR: Kind(1_900_010, "Traffic with a listed address", "medium"),
    HEALTH: Kind(1_900_011, "Detector health", "medium"),
    LEAD: Kind(1_900_012, "Lead from another site", "medium"),
}
