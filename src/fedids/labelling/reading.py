"""Reading logs with the labels that tickets and alerts give them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fedids.flows import Flows, ReadOptions, stream_flows
from fedids.flows.reading import Paths


def labelled_flows(paths: Paths, options: ReadOptions, home: Sequence[str] = ()) -> Iterator[Flows]:
    if not (options.label_file or options.alert_labels):
        return stream_flows(paths, options)
    from fedids.labelling.labels import with_doubt_unlabelled  # slow to import, and seldom needed

    kept: list[Flows] = []

    def read(options: ReadOptions) -> Iterable[Flows]:
        if all(
            Path(path).is_file() or Path(path).is_dir()
            for path in ([paths] if isinstance(paths, str | Path) else paths)
        ):
            return stream_flows(paths, options)
        # A pipe cannot be read twice.
        kept.extend(() if kept else stream_flows(paths, replace(options, quiet=False)))
        return kept

    return with_doubt_unlabelled(read, options, home)
