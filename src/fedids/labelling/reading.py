"""Reads logs with the labels that tickets and alerts give them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fedids.flows import Flows, ReadOptions, stream_flows
from fedids.flows.reading import Paths
from fedids.models.model import Model


def can_be_read_twice(paths: Paths) -> bool:
    """Return whether all the paths are files or folders. A pipe can be read only once."""
    named = [paths] if isinstance(paths, str | Path) else paths
    return all(Path(path).is_file() or Path(path).is_dir() for path in named)


def labelled_flows(paths: Paths, options: ReadOptions, home: Sequence[str] | None = ()) -> Iterator[Flows]:
    """Yield the logs' flows.

    Unless `home` is None, a flow of a strong finding is never labelled benign by default.
    """
    if home is None or not (options.label_file or options.alert_labels):
        return stream_flows(paths, options)
    from fedids.labelling.labels import with_doubt_unlabelled  # It is slow to import, and seldom needed.

    kept: list[Flows] = []

    def read(options: ReadOptions) -> Iterable[Flows]:
        if can_be_read_twice(paths):
            return stream_flows(paths, options)
        kept.extend(() if kept else stream_flows(paths, replace(options, quiet=False)))
        return kept

    return with_doubt_unlabelled(read, options, home)


def with_peers(
    model: Model, batches: Iterable[Flows], paths: Paths, options: ReadOptions, home: Sequence[str] = ()
) -> Iterator[Flows]:
    """Add the input for doubtful peers to the batches of these logs, if the model reads it."""
    if not (model.reads_peers and can_be_read_twice(paths)):
        return iter(batches)
    from fedids.labelling.doubtful_peers import DoubtfulPeers  # It is slow to import, and seldom needed.

    doubts = DoubtfulPeers.of_logs(paths, options, home)
    return (replace(flows, table=doubts.extend(flows.table)) for flows in batches)
