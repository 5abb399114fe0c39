import csv
import json
import re
from dataclasses import replace
from datetime import datetime
from ipaddress import ip_address

import communityid
import jsonschema
import pycef
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fedids.detection.health.monitor import Health, Status
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.incident import Asset, Driver, Evidence, Incident, Sample
from fedids.detection.incidents.recording.samples import community_id
from fedids.flows import read_flows
from fedids.outputs.alerts import FORMATS
from tests.outputs.made_up import DEVICE, HOSTILE_NAMES, PROXY, by_name

AWKWARD = 'a|b=c\\d\ne\r"é\u2028 src=6.6.6.6'
WITH_EVERYTHING = by_name(
    *("10.0.0.7", "c2.example.org"),
    network="AS64500 Example Hosting, NL",
    parts={"new name": 0.25, "steady rhythm": 1},
    case="c" * 32,
    asset=Asset("payroll-db", "Finance", "critical"),
    **DEVICE,
)


def with_text(incident, text):
    sample = replace(incident.samples[0], src_ip=text, uid=text)
    evidence = Evidence(
        "beacon", "Beacon", text, 1, 1, incident.first, incident.last, sample.dst_ip, name=text
    )
    drivers = (Driver(text, text, text, text),)
    return replace(
        incident, host=text, samples=(sample,), drivers=drivers, evidence=(evidence,), sensors=(text,)
    )


def hostile(text):
    return by_name("10.0.0.7", text, network=text, parts={text: 1}, **dict.fromkeys(DEVICE, text))


def beaconing(incident, **changes):
    """As the behaviours find it: without a model, and with a peer that is in no sample flow."""
    evidence = Evidence(
        *("beacon", "Beacon", "123 calls, every 24 s", 2, 123, incident.first, incident.last),
        *("203.0.113.13", 443, "c2.example.org"),
        numbers={"period": 24, "jitter": float("nan")},
        times=(1234567.5,),
    )
    fields = {"model": "", "evidence": (evidence,), "home": True, "sensors": ("tap-1",)}
    return replace(incident, **fields | changes)


@pytest.fixture(scope="module")
def varied(incidents):
    health = Health(Status())
    health.report("silent", "Nothing arrives.")
    bot = incidents[0]
    over_ipv6 = replace(bot.samples[0], src_ip="2001:db8::1", dst_ip="2001:db8::2", protocol=58)
    return [
        *incidents,
        *health.alerts,
        with_text(bot, AWKWARD),
        beaconing(bot),
        WITH_EVERYTHING,
        replace(WITH_EVERYTHING, role="target", samples=()),
        replace(WITH_EVERYTHING, host="10.0.0.0/24", asset=Asset(owner="Finance")),
        by_name("10.0.0.7", "c2.example.org", None),
        *(hostile(text) for text in HOSTILE_NAMES.values()),
        beaconing(bot, role="target", samples=(), home=False),
        replace(bot, family="anomaly", revision=2, samples=(over_ipv6,)),
        replace(bot, host=None, role="many", samples=(Sample(),), peers={}),
        beaconing(bot, host=None, role="many", samples=(), hosts=("10.0.0.1", "fd00::1", "pc"), host_count=3),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@given(text=st.text(max_size=3000) | st.just(AWKWARD * 200))
def test_any_text_gives_one_printable_line_with_the_id(format, incidents, text):
    line = FORMATS[format](with_text(incidents[0], text))
    assert line.isprintable()
    assert incidents[0].id in line
    assert format != "cef" or len(line.encode()) < 1900


def test_an_incident_survives_storage(varied):
    stored = [incident.to_json() for incident in varied]
    assert [Incident.from_json(text).to_json() for text in stored] == stored
    assert Incident.from_json(stored[0]) == varied[0]


def test_the_peer_its_port_and_its_name_are_in_each_standards_own_fields(incidents):
    lines = {name: render(beaconing(incidents[0])) for name, render in FORMATS.items()}
    ecs, ocsf, eve = (json.loads(lines[name]) for name in ("ecs", "ocsf", "eve"))
    cef, endpoint = pycef.parse(lines["cef"]), ocsf["evidences"][0]["dst_endpoint"]
    assert {
        (ecs["destination"]["ip"], ecs["destination"]["port"], ecs["destination"]["domain"]),
        (endpoint["ip"], endpoint["port"], endpoint["hostname"]),
        (eve["dest_ip"], eve["dest_port"], *eve["alert"]["metadata"]["peer_name"]),
        (cef["dst"], int(cef["dpt"]), cef["dhost"]),
    } == {("203.0.113.13", 443, "c2.example.org")}
    assert {ecs["source"]["ip"], eve["src_ip"], cef["src"]} == {incidents[0].host}
    assert {"host", "role", "family", "severity", "count", "home", "evidence"} <= set(ecs["fedids"])
    assert "version" not in ecs["rule"]
    assert all("tap-1" in lines[name] for name in ("ecs", "ocsf", "eve", "cef"))
    assert not [line for line in lines.values() if "1234567.5" in line or "NaN" in line]


def test_the_device_the_network_and_the_parts_are_in_each_standards_own_fields():
    lines = {name: render(WITH_EVERYTHING) for name, render in FORMATS.items()}
    ecs, ocsf, eve = (json.loads(lines[name]) for name in ("ecs", "ocsf", "eve"))
    cef, evidence, metadata = pycef.parse(lines["cef"]), ocsf["evidences"][0], eve["alert"]["metadata"]
    assert {
        (
            ecs["source"]["domain"],
            ecs["source"]["mac"].lower().replace("-", ":"),
            ecs["organization"]["name"],
        ),
        (
            evidence["src_endpoint"]["hostname"],
            evidence["src_endpoint"]["mac"],
            ocsf["metadata"]["tenant_uid"],
        ),
        (*metadata["host_name"], eve["ether"]["src_mac"], *metadata["tenant"]),
        (cef["shost"], cef["smac"], cef["customerExternalID"]),
    } == {tuple(DEVICE.values())}
    assert ecs["source"]["mac"] == "02-00-5E-00-53-0A"
    assert ecs["destination"]["as"] == {"number": 64500, "organization": {"name": "Example Hosting, NL"}}
    assert evidence["dst_endpoint"]["autonomous_system"] == {"number": 64500, "name": "Example Hosting, NL"}
    assert [cef["peerNetwork"]] == metadata["peer_network"] == ["AS64500 Example Hosting, NL"]
    assert (
        ecs["fedids"]["evidence"][0]["parts"]
        == evidence["data"]["parts"]
        == WITH_EVERYTHING.evidence[0].parts
    )
    assert all("steady rhythm +1, new name +0.25" in lines[name] for name in ("eve", "cef", "text"))
    assert all(fact in lines["text"] for fact in (*DEVICE.values(), "c2.example.org", "AS64500"))


def test_the_case_and_the_asset_are_in_every_format():
    lines = {name: render(WITH_EVERYTHING) for name, render in FORMATS.items()}
    ecs, ocsf, eve = (json.loads(lines[name]) for name in ("ecs", "ocsf", "eve"))
    cef, (resource,), metadata = pycef.parse(lines["cef"]), ocsf["resources"], eve["alert"]["metadata"]
    expected = (WITH_EVERYTHING.case, "payroll-db", "Finance", "critical")
    assert {
        (ecs["fedids"]["case"], *(ecs["fedids"]["asset"][key] for key in ("name", "owner", "importance"))),
        (
            ocsf["metadata"]["correlation_uid"],
            resource["name"],
            resource["owner"]["name"],
            resource["criticality"],
        ),
        tuple(metadata[key][0] for key in ("case", "asset_name", "asset_owner", "asset_importance")),
        tuple(cef[f"fedids{key}"] for key in ("Case", "AssetName", "AssetOwner", "AssetImportance")),
    } == {expected}
    assert all(fact in lines["text"] for fact in expected)
    bare = replace(WITH_EVERYTHING, case=None, asset=None)
    assert not any(re.search("(?i)asset|case", render(bare)) for render in FORMATS.values())


def test_the_risk_score_follows_the_severity(varied):
    for incident in varied:
        ecs, ocsf = (json.loads(FORMATS[name](incident)) for name in ("ecs", "ocsf"))
        # These are the bands of Elastic Security.
        band = sum(ecs["event"]["risk_score"] > top for top in (21, 47, 73))
        assert (SEVERITIES[band], ocsf["risk_score"]) == (incident.severity, ecs["event"]["risk_score"])
    assert "confidence_score" not in json.loads(FORMATS["ocsf"](WITH_EVERYTHING))


def test_behind_a_proxy_the_destination_is_the_name_and_not_the_proxy():
    lines = {name: render(by_name("10.0.0.7", "c2.example.org", None)) for name, render in FORMATS.items()}
    ecs, ocsf = json.loads(lines["ecs"]), json.loads(lines["ocsf"])
    assert ecs["destination"] == {"address": "c2.example.org", "domain": "c2.example.org", "port": 443}
    assert ecs["related"]["ip"] == ["10.0.0.7"]
    assert ocsf["evidences"][0]["dst_endpoint"] == {"hostname": "c2.example.org", "port": 443}
    assert pycef.parse(lines["cef"])["dhost"] == "c2.example.org"
    assert not any(PROXY in lines[name] for name in ("eve", "cef", "text"))


def test_two_names_at_one_address_each_stay_with_their_own_evidence():
    first, second = (by_name("10.0.0.7", name) for name in ("a.example", "b.example"))
    ocsf = json.loads(FORMATS["ocsf"](replace(first, evidence=first.evidence + second.evidence, samples=())))
    assert [one["dst_endpoint"]["hostname"] for one in ocsf["evidences"]] == ["a.example", "b.example"]


@pytest.mark.parametrize("text", HOSTILE_NAMES.values(), ids=HOSTILE_NAMES)
def test_a_hostile_name_stays_one_value_in_every_format(text):
    lines = {name: render(hostile(text)) for name, render in FORMATS.items()}
    assert all(line.isprintable() and line.encode() for line in lines.values())
    ecs, ocsf, eve = (json.loads(lines[name]) for name in ("ecs", "ocsf", "eve"))
    assert ecs["destination"]["domain"] == ocsf["evidences"][0]["dst_endpoint"]["hostname"] == text
    assert eve["alert"]["metadata"]["peer_name"] == [text]
    keys = [
        re.findall(r"[ |](\w+)=", re.sub(r"\\.", "_", FORMATS["cef"](one)))
        for one in map(hostile, (text, "a"))
    ]
    assert keys[0] == keys[1]
    assert len(lines["cef"].encode()) < 1900


def test_the_peer_of_a_target_is_the_source(incidents):
    ecs = json.loads(FORMATS["ecs"](beaconing(incidents[0], role="target")))
    assert (ecs["source"]["domain"], ecs["destination"]["ip"]) == ("c2.example.org", incidents[0].host)


@pytest.mark.parametrize(
    ("format", "schema"), [("ocsf", "ocsf-1.8.0-detection_finding"), ("eve", "suricata-eve")]
)
def test_json_schemas(format, schema, varied, shared):
    schema = json.loads((shared / f"formats/schemas/{schema}.schema.json").read_text())
    validator = jsonschema.validators.validator_for(schema)(schema)
    for incident in varied:
        validator.validate(json.loads(FORMATS[format](incident)))


def test_what_the_ocsf_schema_does_not_check(varied):
    for incident in varied:
        finding = json.loads(FORMATS["ocsf"](incident))
        assert finding["time"] == pytest.approx(incident.last.timestamp() * 1000, abs=1)
        assert (finding["activity_id"], finding["type_uid"]) == (
            incident.revision,
            200400 + incident.revision,
        )


def leaves(value, name=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, f"{name}.{key}".lstrip("."))
    else:
        yield name, value


def test_ecs_names_types_and_values(varied, shared):
    with (shared / "formats/schemas/ecs-9.4.0-fields.csv").open() as file:
        fields = {row["Field"]: row for row in csv.DictReader(file)}
    event = yaml.safe_load((shared / "formats/schemas/ecs-9.4.0-event.yml").read_text())[0]["fields"]
    allowed = {
        f"event.{f['name']}": [v["name"] for v in f["allowed_values"]] for f in event if "allowed_values" in f
    }
    checks = {"ip": ip_address, "date": datetime.fromisoformat, "long": int.bit_length, "float": float.hex}
    for incident in varied:
        document = json.loads(FORMATS["ecs"](incident))
        del document["fedids"]
        assert {"@timestamp", "ecs", "event"} <= set(document)
        for name, value in leaves(document):
            assert isinstance(value, list) == (fields[name]["Normalization"] == "array"), name
            for item in value if isinstance(value, list) else [value]:
                checks.get(fields[name]["Type"], str.strip)(item)
                assert item in allowed.get(name, [item])


def test_cef_as_another_parser_reads_it(incidents):
    bot = incidents[0]
    parsed = pycef.parse(FORMATS["cef"](bot))
    assert (parsed["Name"], parsed["Severity"], parsed["externalId"]) == ("Botnet traffic", "10", bot.id)
    assert (parsed["src"], parsed["dpt"], parsed["cnt"], parsed["model"]) == (
        "10.0.7.7",
        "6667",
        "12",
        bot.model,
    )
    awkward = pycef.parse(FORMATS["cef"](with_text(bot, AWKWARD)))
    assert "src" not in awkward
    assert set(awkward) - set(parsed) <= {"dhost", "deviceExternalId", "detectors"}
    unescaped = re.sub(r"\\(.)", lambda m: {"n": "\n", "r": "\r"}.get(m[1], m[1]), awkward["zeekUids"])
    assert unescaped == AWKWARD.replace("\u2028", "\ufffd")


@given(
    protocol=st.sampled_from([1, 6, 17, 47, 58, 132]),
    addresses=st.lists(st.sampled_from(["10.0.0.1", "9.0.0.2", "2001:db8::1", "printer", None]), min_size=2),
    ports=st.lists(st.sampled_from([0, 3, 8, 128, 129, 443, 70000, None]), min_size=2),
)
def test_community_ids_match_the_reference_library(protocol, addresses, ports):
    used = ports[:2] if protocol in communityid.algo.PORT_PROTOS else []
    try:
        expected = communityid.CommunityID().calc(communityid.FlowTuple(protocol, *addresses[:2], *used))
    except communityid.FlowTupleError:
        expected = None
    assert community_id(Sample(None, addresses[0], ports[0], addresses[1], ports[1], protocol)) == expected


def test_community_ids_match_the_published_vectors_and_zeek(shared):
    for case in json.loads((shared / "formats/schemas/community-id-seed0.json").read_text()):
        flow = Sample(None, case["saddr"], case["sport"], case["daddr"], case["dport"], case["proto"])
        assert community_id(flow) == case["communityid"]
    row = read_flows(shared / "formats/nfstream/http-get.csv").table.row(0, named=True)
    flow = Sample(None, row["src_ip"], row["src_port"], row["dst_ip"], row["dst_port"], row["protocol"])
    assert community_id(flow) in (shared / "formats/pcap/http-get.community-id.txt").read_text()


def test_a_line_for_people_names_the_asset_once():
    line = FORMATS["text"](WITH_EVERYTHING)
    assert " Asset: payroll-db, owned by Finance, critical importance." in line
    assert line.count("Finance") == 1
