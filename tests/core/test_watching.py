from fedids.core.storage import write_file
from fedids.core.watching import FileWatch


def test_each_change_to_any_file_is_told_once(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    watch = FileWatch(first, second)
    changes = [
        lambda: None,  # nothing has been read yet
        lambda: second.write_text("a"),
        lambda: second.write_text("longer"),
        lambda: write_file(second, b"LONGER"),
        lambda: first.write_text("a"),
        second.unlink,
    ]
    for change in changes:
        change()
        assert [watch.changed(), watch.changed()] == [True, False]
