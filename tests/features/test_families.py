import pytest

from fedids.features.families import FAMILIES, family_of, is_known

LABELS = {
    "benign": ["BENIGN", "normal", "0", "False", "From-Normal-V42-Stribrek", "DoS Hulk - Attempted"],
    "dos": ["DDOS attack-HOIC", "DoS slowloris", "DrDoS_DNS", "neptune", "SYN flood"],
    "scan": ["PortScan", "Reconnaissance", "PartOfAHorizontalPortScan", "Infiltration - Portscan", "satan"],
    "brute-force": ["SSH-Patator", "FTP-BruteForce", "password", "guess_passwd", "worm"],
    "web-attack": ["Web Attack - Brute Force", "Brute Force -XSS", "SQL Injection"],
    "botnet": ["Bot", "C&C-HeartBeat", "Backdoor", "Worms", "From-Botnet-V42-TCP-Attempt"],
    "exploit": ["Heartbleed", "Shellcode", "buffer_overflow", "alert: x (Attempted User Privilege Gain)"],
    "infiltration": ["Infilteration", "Theft"],
    "other": ["1", "true", "anomaly", "Malicious", "Generic"],
    None: ["Unknown", "-", "", "Background-UDP-Established", "NeedManualLabel", "CIC"],
}


@pytest.mark.parametrize("family", LABELS)
def test_known_labels(family):
    assert {label: (family_of(label), is_known(label)) for label in LABELS[family]} == dict.fromkeys(
        LABELS[family], (family, True)
    )


def test_a_family_is_its_own_label():
    assert tuple(map(family_of, FAMILIES)) == FAMILIES


@pytest.mark.parametrize(
    "label", ["Zeus", "not normal", "-1", "7", "From_benign-To_malicious", "login attempted"]
)
def test_an_unknown_name_is_an_attack_and_is_reported(label):
    assert (family_of(label), is_known(label)) == ("other", False)
