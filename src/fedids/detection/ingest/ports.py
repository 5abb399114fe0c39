"""What the standard ports are for. All are the protocols' own, and none is particular to some malware."""

import numpy as np

ICMP, TCP, UDP, ICMPV6 = 1, 6, 17, 58
FTP, SMTP, DNS = 21, 25, 53
# Any program may use the ports from HIGH on. Clients are given those from EPHEMERAL on.
HIGH, EPHEMERAL = 1024, 32768

REMOTE_LOGINS = {21: "FTP", 22: "SSH", 23: "Telnet", 2222: "SSH", 2323: "Telnet", 3389: "RDP", 5900: "VNC"}
# Clients of these log in again and again as part of their ordinary work.
ROUTINE_LOGINS = {
    **{110: "POP3", 995: "POP3", 143: "IMAP", 993: "IMAP", 465: "SMTP", 587: "SMTP", 139: "SMB", 445: "SMB"},
    **{1433: "SQL Server", 1521: "Oracle", 3306: "MySQL", 5432: "PostgreSQL", 5985: "WinRM", 5986: "WinRM"},
}
_WEB = (80, 443)
WEB_SERVERS = (*_WEB, 3000, 5000, 8000, 8008, 8080, 8081, 8443, 8888)
_MAIL_CLIENTS = (110, 143, 465, 587, 993, 995)
_PUSH_AND_CHAT = (1883, 8883, 5222, 5223, 5228)  # MQTT, XMPP, and Apple's and Google's notifications
_CALLS_AND_TUNNELS = (500, 4500, 1194, 1723, 3544, 51820, 853, 5060, 5061, *range(3478, 3482), 19302)
_MONITORING = (161, 162, 514)  # SNMP and syslog
# Every host uses these regularly: DNS, DHCP, NTP, NetBIOS, SSDP, mDNS, LLMNR, and the two time protocols that
# NTP replaced. Each has the most bytes of one request packet. A larger packet carries other data.
_HOUSEKEEPING = {
    TCP: {13: 80, 37: 80},
    UDP: {13: 80, 37: 80, 123: 140, DNS: 160, 137: 160, 5355: 160}
    | dict.fromkeys((67, 68, 138, 546, 547, 1900, 5353), 1500),
}

# A port's uses are the low bits of an event's flags.
LOGIN, REMOTE_LOGIN, ADMINISTRATION, WEB, MAIL, UNUSUAL, TRACEROUTE = (1 << bit for bit in range(7))
PORT = np.dtype([("uses", np.uint16), ("housekeeping_bytes", np.uint16)])


def _table() -> np.ndarray:
    table = np.zeros((2, 1 << 16), PORT)
    both, tcp, udp = table["uses"], *table["uses"]
    # Ordinary clients have no reason to keep calling any other port of an outside host.
    both[:] = UNUSUAL
    both[:, [FTP, 22, SMTP, *_WEB, *_MAIL_CLIENTS, *_PUSH_AND_CHAT, *_CALLS_AND_TUNNELS]] = 0
    udp[list(_MONITORING)] = 0
    both[:, _WEB] |= WEB
    tcp[[*REMOTE_LOGINS, *ROUTINE_LOGINS]] |= LOGIN
    tcp[list(REMOTE_LOGINS)] |= REMOTE_LOGIN
    tcp[[22, 23, 135, 139, 445, 3389, 5900, 5985, 5986]] |= ADMINISTRATION
    tcp[[SMTP, 465, 587]] |= MAIL
    udp[33434:33690] |= TRACEROUTE
    for row, sizes in zip(table["housekeeping_bytes"], _HOUSEKEEPING.values(), strict=True):
        row[list(sizes)] = list(sizes.values())
    return table


PORTS = _table()
"""A row of `PORT` for each port: TCP's at index 0, and UDP's at index 1."""
