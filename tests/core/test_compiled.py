import pytest

from fedids.core import compiled


def double(number):
    return 2 * number


@pytest.mark.parametrize("stale", [b"cfedids.gone\nTable\n.", b"cfedids.core\nGone\n.", b"\x80\x04cut short"])
def test_cached_code_that_cannot_be_loaded_is_compiled_again(tmp_path, monkeypatch, stale):
    monkeypatch.setattr(compiled, "_folders", lambda: [tmp_path])
    assert compiled.compiled(double)(2) == 4
    (cached,) = tmp_path.iterdir()
    cached.write_bytes(stale)
    assert compiled.compiled(double)(3) == 6
    assert cached.read_bytes() != stale
