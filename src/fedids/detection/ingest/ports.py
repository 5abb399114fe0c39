"""What the standard ports are for. These are the protocols' own, and none is any one malware's."""

import polars as pl

from fedids.detection.ingest.contacts import ICMP, ICMPV6, TCP, UDP

DNS = 53
# A flow without a protocol is taken for TCP, and one without a port for ordinary web traffic.
_PORT, _PROTOCOL = pl.col("dst_port").fill_null(443), pl.col("protocol").fill_null(TCP)
_SOURCE_PORT = pl.col("src_port")
IS_TCP, IS_UDP, IS_ICMP = _PROTOCOL == TCP, _PROTOCOL == UDP, _PROTOCOL.is_in([ICMP, ICMPV6])

REMOTE_LOGINS = {21: "FTP", 22: "SSH", 23: "Telnet", 2222: "SSH", 2323: "Telnet", 3389: "RDP", 5900: "VNC"}
# Clients of these log in again and again as part of their ordinary work.
ROUTINE_LOGINS = {
    **{110: "POP3", 995: "POP3", 143: "IMAP", 993: "IMAP", 465: "SMTP", 587: "SMTP", 139: "SMB", 445: "SMB"},
    **{1433: "SQL Server", 1521: "Oracle", 3306: "MySQL", 5432: "PostgreSQL", 5985: "WinRM", 5986: "WinRM"},
}
LOGIN = IS_TCP & _PORT.is_in([*REMOTE_LOGINS, *ROUTINE_LOGINS])
ADMINISTRATION = IS_TCP & _PORT.is_in([22, 23, 135, 139, 445, 3389, 5900, 5985, 5986])

_WEB = (80, 443)
_MAIL_CLIENTS = (110, 143, 465, 587, 993, 995)
_PUSH_AND_CHAT = (1883, 8883, 5222, 5223, 5228)  # MQTT, XMPP, and Apple's and Google's notifications
_CALLS_AND_TUNNELS = (500, 4500, 1194, 1723, 3544, 51820, 853, 5060, 5061, *range(3478, 3482), 19302)
WEB = _PORT.is_in(_WEB)
MAIL = IS_TCP & _PORT.is_in([25, 465, 587])
# Ordinary clients have no reason to keep calling any other port of an outside host.
UNUSUAL = (IS_TCP | IS_UDP) & ~_PORT.is_in(
    [21, 22, 25, *_WEB, *_MAIL_CLIENTS, *_PUSH_AND_CHAT, *_CALLS_AND_TUNNELS]
)
# DNS, DHCP, NTP, NetBIOS, SNMP, syslog, SSDP, mDNS and LLMNR; and the two time protocols that NTP replaced.
HOUSEKEEPING = (
    IS_UDP & _PORT.is_in([DNS, 67, 68, 123, 137, 138, 161, 162, 514, 546, 547, 1900, 5353, 5355])
) | _PORT.is_in([13, 37])
TRACEROUTE = IS_UDP & _PORT.is_between(33434, 33689)

# ICMP's type stands in the source port. Its other types are errors and replies.
_ICMP_REQUEST = _SOURCE_PORT.is_in([8, 13, 15, 17, 128]).fill_null(True)
# A sensor that missed a connection's start takes the server's next packet for the start of another.
_REVERSED = ((_SOURCE_PORT < 1024) & (_PORT >= 1024)).fill_null(False)
ASKS = pl.when(IS_ICMP).then(_ICMP_REQUEST).otherwise((IS_TCP | IS_UDP) & ~_REVERSED)
