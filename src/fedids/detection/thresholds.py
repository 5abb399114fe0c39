"""Every threshold of the behaviours, and the weight of each part of a score.

A site's settings may change any.
"""

from typing import Any

import numpy as np
from pydantic import Field

from fedids.core.records import Record
from fedids.detection.limits import DAY, ESTABLISHED_AFTER, HOUR, MINUTE


def _amount(default: float, description: str, least: float = 1, most: float = 1e15) -> Any:
    return Field(default, ge=least, le=most, strict=True, description=description)


def _share(default: float, description: str, most: float = 1) -> Any:
    return Field(default, gt=0, le=most, strict=True, description=description)


def _weight(default: float, description: str) -> Any:
    return Field(default, ge=0, le=3, strict=True, description=description)


class Weights(Record):
    """What each named part adds to a finding's score, in which 1 is medium and 2 is high.

    A stored finding has a bit for each of its parts, in this order. So add a new one only at the end.
    """

    regular: float = _weight(0.25, "The calls come by the clock.")
    burst: float = _weight(0.25, "Many calls to an unknown peer come within minutes.")
    same_size: float = _weight(0.25, "The calls have one size.")
    many_calls: float = _weight(0.25, "There have been many calls.")
    persistent: float = _weight(0.25, "Calls to an unknown peer persist, or a connection does.")
    no_timer: float = _weight(0.5, "Persistent calls of one size keep no round period such as five minutes.")
    fast: float = _weight(0.25, "Many persistent calls of one size come quickly.")
    relentless: float = _weight(0.5, "Quick calls to a nameless peer go on for hours, with no round period.")
    unusual_port: float = _weight(0.25, "Web, mail, chat, calls and VPNs do not use the port.")
    persistent_port: float = _weight(0.5, "The calls to such a port persist.")
    unknown_name: float = _weight(0.5, "The name is on no list of popular ones.")
    false_name: float = _weight(0.5, "The host's lookups or the certificate contradict a known name.")
    never_looked_up: float = _weight(0.5, "The host looks up its other peers, but never this one.")
    no_server_name: float = _weight(0.25, "The client asks for no name, or for an address.")
    self_signed: float = _weight(0.25, "The server's certificate is self-signed.")
    rare_client: float = _weight(0.25, "No other host here has the client's TLS fingerprint.")
    program: float = _weight(0.5, "The host has downloaded a program or script from an unknown peer.")
    chain: float = _weight(0.25, "The calls began amid a chain of such signs on the host.")
    bare_address: float = _weight(0.25, "In a chain, the host calls an address without using a name for it.")
    posted: float = _weight(0.25, "In a chain, the host posts unencrypted data to an unknown peer.")
    address_check: float = _weight(0.25, "In a chain, the host asks a service for its own public address.")
    several_peers: float = _weight(0.25, "A chain has three or more unknown peers.")
    carries_data: float = _weight(0.25, "Regular DNS lookups change their name, or ask for text or data.")
    rotation: float = _weight(0.25, "Calls without a round period go to several servers in turn.")
    stays_open: float = _weight(0.25, "A connection stays open for hours.")


class Thresholds(Record):
    """The behaviours' thresholds. Times are in seconds, sizes in bytes, and counts per day unless said."""

    # What is ordinary here.
    popular_among: float = _amount(2, "A service is popular if this many other hosts use it harmlessly.")
    popular_share: float = _share(0.005, "Those hosts must also be this share of the site.")
    established_after: float = _amount(ESTABLISHED_AFTER, "A service is established after this long in use.")
    new_after: float = _amount(DAY, "A service can be new once the detector has watched for this long.")
    new_bonus: float = _weight(0.25, "A finding on a new service gains this much.")
    rare_among: float = _amount(5, "A service or a TLS client can be rare only among this many hosts.")
    rare_bonus: float = _weight(0.25, "A finding on a service that no other host uses gains this much.")
    chronic_after: float = _amount(14 * DAY, "A medium finding rises one step after this long.")

    # Roles.
    clients_of_a_server: float = _amount(5, "A resolver or mail server has this many clients.")
    server_hours: float = _amount(3, "It must have them in this many different hours.")
    least_mail_bytes: float = _amount(1000, "A client that hands in mail sends this much.")
    resolver_networks: float = _amount(30, "A resolver may instead ask name servers in this many networks.")
    resolver_hours: float = _amount(6, "It must ask them in this many different hours.")
    gateway_networks: float = _amount(400, "A gateway reaches web servers in this many networks in an hour.")
    gateway_hours: float = _amount(2, "It must do so in this many different hours.")
    peer_ports: float = _amount(25, "A host that shares files is answered on this many high ports.")
    peer_periods: float = _amount(3, "It must have them in this many ten-minute periods.")
    least_clients: float = _amount(
        3, "Before it has a role, a host with this many clients has traffic excused."
    )
    explained_by_a_client: float = _amount(20, "Each client excuses this many servers or failures.")
    queries_for_a_client: float = _amount(500, "Each client excuses this many DNS queries an hour.")

    # Names.
    looked_up_peers: float = _amount(
        3, "A host's lookups count as visible once they explain this many peers."
    )
    looked_up_share: float = _share(0.6, "They must also explain this share of its recent new peers.")
    cached_for: float = _amount(HOUR, "An answer from before the log began may be in use for this long.")

    # Beacons.
    jitter: float = _share(0.35, "A gap between calls is on time within this share of the period.", 0.6)
    standard_errors: float = _amount(3, "The gaps on time exceed chance by this many standard errors.")
    errors_a_call: float = _share(0.075, "A late rhythm needs this many more standard errors for each call.")
    most_standard_errors: float = _amount(4.5, "A rhythm never needs more standard errors than this.")
    crowded: float = _share(0.8, "It needs no extra ones if this share of gaps is within half the jitter.")
    least_on_time: float = _share(0.6, "At least this share of the gaps is on time.")
    steady_calls: float = _amount(17, "From this many calls on, a rhythm may be loose.", 8, 64)
    steady_variation: float = _share(
        0.25, "A loose rhythm's gaps vary this much, where random ones vary by 1."
    )
    exact_jitter: float = _share(0.1, "Six calls to a never looked up address suffice within this jitter.")
    beacon_calls: float = _amount(8, "A beacon has this many calls.", 6, 64)
    beacon_span: float = _amount(20 * MINUTE, "Its calls go on for this long.")
    unknown_name_calls: float = _amount(12, "An unknown name alone counts from this many calls.")
    burst_calls: float = _amount(60, "A burst has this many calls.", 8, 64)
    burst_span: float = _amount(10 * MINUTE, "They come within this time.")
    stream_rate: float = _amount(16_000, "Calls that fetch this many bytes a second are a stream of media.")
    stream_part: float = _amount(32_000, "Each of those calls must also fetch this much.")
    same_share: float = _share(0.7, "Calls have one size if this share of them lies near their median.")
    same_size: float = _share(0.15, "Near means within this share of it.", 0.9)
    a_while: float = _amount(40 * MINUTE, "A page in a browser may poll for this long.")
    persistent_calls: float = _amount(24, "A beacon that lasts longer is persistent from this many calls.")
    persistent_span: float = _amount(12 * HOUR, "It is also persistent after this long.")
    many_calls: float = _amount(100, "A beacon has many calls from this number on.")
    fast_period: float = _amount(2 * MINUTE, "Calls are quick if their period is at most this.")
    relentless_span: float = _amount(4 * HOUR, "Quick calls are relentless after this long.")
    rotation_servers: float = _amount(3, "Calls in rotation go to this many networks or domains.")
    rotation_share: float = _share(0.6, "None of those gets more than this share of the calls.")
    sampled_calls: float = _amount(
        8, "In a sample, persistent calls are this many connections to one service."
    )
    sampled_hours: float = _amount(4, "They fall in this many different hours.")

    # Chains.
    chain_window: float = _amount(20 * MINUTE, "The signs of a chain lie within this time.")
    weak_chain: float = _weight(0.75, "Signs other than a program or a false name add up to this at most.")

    # ICMP.
    ping_bytes: float = _amount(128, "An ordinary ping's packets have at most this size.")
    icmp_packets: float = _amount(100, "An ICMP tunnel has this many larger packets, with unlike replies.")
    icmp_bytes: float = _amount(1e7, "With replies of the same size, it is low from this much.")

    # A model's findings.
    recognised_share: float = _share(0.6, "The model must be confident of this share of a service's calls.")
    recognised_minutes: float = _amount(3, "This many must be answered, each a minute after the last.")
    recognised_strength: float = _weight(1.75, "Five such calls have this strength, and fewer are medium.")
    web_share: float = _share(0.9, "On a web port it must be confident of this share.")
    web_minutes: float = _amount(3, "On a web port this many must be answered, each a minute apart.")
    web_pause: float = _amount(
        20 * MINUTE, "Unless the peer is unfamiliar, no pause may be longer than this."
    )
    web_peers: float = _amount(8, "It may be confident of at most this many of a host's web peers in a day.")
    anonymous_minutes: float = _amount(
        2, "An unfamiliar peer that shows no identity needs only this many calls."
    )
    suspected_hosts: float = _amount(10, "This many hosts a day get a low incident for a mere suspicion.")

    # Dead servers.
    dead_share: float = _share(0.4, "A ten-minute period counts if this share of its calls failed.")
    dead_periods: float = _amount(6, "Calls to a dead server are reported from this many such periods.")
    dead_for_long: float = _amount(24, "They are medium from this many periods.")
    dead_calls: float = _amount(200, "They are also medium from this many failed calls.")

    # Scans. One try in five minutes reaches the first two in three hours or so.
    swept_hosts: float = _amount(36, "A sweep tries this many hosts that do not accept.")
    scanned_ports: float = _amount(36, "A port scan tries this many ports that do not accept.")
    failed_share: float = _share(0.7, "Those must be this share of all that were tried.")
    large_scan: float = _amount(1000, "A scan is one step more severe from this many.")
    pooled_hosts: float = _amount(
        200, "A sweep of time servers, name servers or VPN peers needs this many hosts."
    )
    background_sources: float = _amount(10, "Probes from this many outside addresses are background.")

    # Password guessing.
    least_try_bytes: float = _amount(400, "A try at a password sends at least this much.")
    most_try_bytes: float = _amount(8000, "It sends at most this much.")
    try_seconds: float = _amount(2 * MINUTE, "It lasts for at most this long.")
    tries_an_hour: float = _amount(100, "Guessing is high from this many tries in an hour.")
    tries_a_day: float = _amount(30, "It is medium from this many in a day.")
    tries_before_success: float = _amount(10, "A session after this many tries may follow a right guess.")
    session_ratio: float = _amount(8, "A session moves this many times the bytes of a try.")
    session_seconds: float = _amount(10 * MINUTE, "It may instead last for this long.")

    # System logs.
    failed_logins: float = _amount(
        10, "Guessing is this many failed logins. It is medium if they come from inside in ten minutes."
    )
    many_failed_logins: float = _amount(100, "Such guessing is high from this many.")
    sprayed_accounts: float = _amount(5, "Spraying fails on this many accounts.")
    sprayed_tries: float = _amount(3, "It has at most this many failures for each.")
    many_accounts: float = _amount(20, "From inside it is high from this many accounts.")
    login_posts: float = _amount(50, "Guessing at a web form posts it this many times in ten minutes.")
    sensitive_pages: float = _amount(
        8, "Web probing asks in vain for this many secret or administrative pages."
    )
    missing_pages: float = _amount(50, "It may instead ask for this many missing pages in an hour.")
    injections: float = _amount(3, "Injection is reported from this many different attempts.")
    processed_injections: float = _amount(20, "It is one step more severe if the server processed this many.")

    # Floods.
    flood_flows: float = _amount(1000, "A flood has this many unanswered flows a minute to one target.")
    answered_flood_flows: float = _amount(3000, "It may instead have this many answered ones.")
    flood_packets: float = _amount(100_000, "It may instead have this many unanswered packets.")
    flood_rate: float = _amount(2000, "Those must come at this many a second.")
    flood_packets_a_second: float = _amount(20_000, "A volumetric flood has this many packets a second.")
    flood_bits_a_second: float = _amount(1e8, "It may instead have this many bits a second.")
    flood_seconds: float = _amount(1.5, "It brings as much as that rate does in this time.", 1, 60)
    flood_rise: float = _amount(4, "It is this many times the target's usual rate.")
    flood_samples: float = _amount(24, "A sensor that samples has seen this many of its packets.")

    # Mail.
    mail_servers_an_hour: float = _amount(30, "Bulk mail goes to this many outside servers in an hour.")
    mail_servers_a_day: float = _amount(100, "It may instead go to this many networks in a day.")

    # Uploads and long connections.
    low_upload: float = _amount(1e8, "An upload to one outside service is reported from this size.")
    medium_upload: float = _amount(1e9, "It is medium from this size.")
    high_upload: float = _amount(1e10, "It is high from this size.")
    upload_ratio: float = _amount(10, "It must be this many times what came back.")
    long_connection: float = _amount(8 * HOUR, "A connection is reported once it has been open this long.")
    long_on_unusual_port: float = _amount(2 * HOUR, "On an unusual port, this long is enough.")

    # Lateral movement.
    administered_hosts: float = _amount(
        8, "Lateral movement reaches this many new hosts' administrative ports.", 1, 256
    )
    few_clients: float = _amount(4, "A target with fewer clients than this is no shared server.")

    # DNS.
    tunnel_names: float = _amount(
        100, "A tunnel has this many long names or requests for data in one domain."
    )
    tunnel_characters: float = _amount(24, "A long name has this many characters before its domain.")
    short_tunnel_names: float = _amount(300, "Of short names in an unknown domain, it needs this many.")
    names_in_use: float = _amount(3000, "If the host also connects to that domain, it needs this many.")
    large_tunnel: float = _amount(1000, "A tunnel is high from this many names.")
    missing_domains: float = _amount(30, "Generated names are this many domains that do not exist.")
    many_missing_domains: float = _amount(200, "They are high from this many.")
    queries_an_hour: float = _amount(1000, "A host's DNS volume is unusual from this many queries an hour.")
    queries_a_connection: float = _amount(
        20, "They must also be this many for each of its other connections."
    )
    many_queries: float = _amount(20_000, "The volume is medium from this many.")
    queries_rise: float = _amount(20, "It is also medium at this many times the host's quietest hour.")

    weights: Weights = Weights()

    def as_record(self) -> Any:
        """Return the thresholds as a NumPy record.

        Compiled code reads that, so new values need no compiling.
        """
        figures = self.model_dump()
        weights = list(figures.pop("weights").values())
        # Sizes are compared by their logarithms.
        figures |= {"smaller_size": np.log2(1 - self.same_size), "larger_size": np.log2(1 + self.same_size)}
        kind = np.dtype([*((name, "f8") for name in figures), ("weights", "f8", len(weights))])
        return np.array([(*figures.values(), weights)], kind)[0]
