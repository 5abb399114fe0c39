from fedids.detection.model.gain import gain_of
from fedids.detection.model.replay import Replay
from tests.detection.office import clock
from tests.detection.support import chat, flow, ordinary, write_log


def test_the_gain_names_what_the_model_finds_only_or_sooner_and_its_false_alarms(model, tmp_path):
    slow = [chat(at) for at in clock(300, 8, 0.3)]
    brief = [chat(61 * n, "10.0.7.8", "198.51.101.7") for n in range(9)]
    unknown = [flow(at, "10.0.7.9", "203.0.113.9") for at in clock(300, 8, 0.3)]
    incidents = Replay(write_log(tmp_path / "conn.log", ordinary(8), slow, brief, unknown)).incidents(model)
    assert gain_of(incidents, {"10.0.7.8": False}).sentences() == [
        "Alone, the behaviours name 2 hosts in these logs.",
        "Only the shared model names 10.0.7.8 (botnet traffic).",
        "The shared model names 10.0.7.7 at least 25 minutes sooner.",
        "It adds 1 false alarm.",
        "It also trained on these logs, so expect less on a new infection.",
    ]
    assert gain_of(incidents, {"10.0.7.8": True}).sentences()[3] == "It adds 0 false alarms."
    about_another_host = gain_of(incidents, {"10.0.7.9": False})
    assert about_another_host.sentences()[3] == "Nobody has judged whether those are false alarms."
    quiet = Replay(write_log(tmp_path / "quiet.log", ordinary(1))).incidents(model)
    assert gain_of(quiet, {}).sentences()[1:] == ["The shared model names no other host, and none sooner."]
