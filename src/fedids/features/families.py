"""Maps every data set's labels to one set of families."""

import re
from functools import lru_cache

from fedids.flows.labels.tidying import BENIGN_WORDS, PLAIN_ATTACK_WORDS, UNLABELLED

FAMILIES = (
    "benign",
    "dos",
    "scan",
    "brute-force",
    "web-attack",
    "botnet",
    "exploit",
    "infiltration",
    "other",
)

MODEL_LABELLED = "model_labelled"
"""This column marks the rows whose label came from the behaviours."""

# These names are matched whole. NSL-KDD's DoS, Probe, R2L and U2R each get a family to themselves.
_NAMES = {
    "benign": " ".join(BENIGN_WORDS),
    "dos": "back land neptune pod smurf teardrop apache2 mailbomb processtable udpstorm",
    "scan": "ipsweep nmap portsweep satan mscan saint",
    "brute-force": "r2l ftpwrite guesspasswd imap multihop phf spy warezclient warezmaster named sendmail "
    "snmpgetattack snmpguess xlock xsnoop worm remoteaccess",
    "exploit": "u2r bufferoverflow loadmodule perl rootkit ps sqlattack xterm httptunnel",
    "other": "other generic fuzzers analysis mitm ransomware dnsspoofing mitmarpspoofing suspicious "
    + " ".join(PLAIN_ATTACK_WORDS),
}
_BY_NAME = {name: family for family, names in _NAMES.items() for name in names.split()}

# The first match wins: "Web Attack - Brute Force" is a web attack, and "Infiltration - Portscan" a scan.
_BY_WORDS = (
    ("benign", r"^((from|to) )?(benign|normal)( (?!to malicious)|$)"),
    ("web-attack", r"\bweb\b|webattack|xss|sql ?i|injection|browser ?hijack|uploading"),
    ("botnet", r"^mirai"),
    ("dos", r"\b(d|dr)?dos\b|denial of service|flood|slowloris|slowhttp|hulk|goldeneye"),
    ("scan", r"scan|\bprob(e|ing)|\brecon|sweep|information leak"),
    ("brute-force", r"brute|patator|password|dictionary"),
    (
        "botnet",
        r"\bbots?\b|botnet|backdoor|\bc ?c\b|\bc2\b|\bcnc\b|command (and )?control|beacon|trojan|malware"
        r"|\bworms\b|mirai|okiru|torii|filedownload",
    ),
    ("exploit", r"exploit|shellcode|heartbleed|privilege|overflow"),
    ("infiltration", r"infilte?ration|exfiltration|theft|keylog"),
)


def family_of(label: str | None) -> str | None:
    """Return the label's family, or None if it means unlabelled.

    An unknown name is an attack of family `other`.
    """
    if label is None or re.search(UNLABELLED, label.strip()):
        return None
    return _match(label) or "other"


def is_known(label: str) -> bool:
    """Return false for a label that counts as an attack only because nothing recognises it."""
    return family_of(label) is None or _match(label) is not None


@lru_cache(maxsize=4096)
def _match(label: str) -> str | None:
    if label.endswith(" - Attempted"):
        # The corrected CICIDS editions mark attempts that sent no payload. Their authors count them benign.
        return "benign"
    words = " ".join(re.findall(r"[^\W_]+", label.lower()))
    if label.strip() != "-1" and (family := _BY_NAME.get(words.replace(" ", ""))):
        return family
    return next((family for family, pattern in _BY_WORDS if re.search(pattern, words)), None)
