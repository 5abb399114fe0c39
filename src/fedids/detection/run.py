"""The entry points of detection: `detect` reads complete logs, and `follow` runs on live ones."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.detection.engine import AddressLookup, Engine
from fedids.detection.health.exporters import ExporterHealth
from fedids.detection.health.monitor import Status
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.incident import Incident
from fedids.detection.ingest.following import FollowedInput, inputs_of
from fedids.detection.ingest.reading import Group, lookups_in, reading_options_for, unread
from fedids.detection.live import LiveInputs, begin_inputs
from fedids.detection.model.watch import ModelWatch
from fedids.detection.pipeline import process_all
from fedids.detection.settings import Settings, settings_from
from fedids.detection.store.database import Store
from fedids.detection.store.lock import detector_lock
from fedids.flows import ReadCounts, ReadOptions, raise_if_damaged
from fedids.flows.following.live import name_of
from fedids.flows.reading import Paths
from fedids.flows.record import SYSTEM_LOG
from fedids.listening.listener import Listener
from fedids.listening.ports import Exporters, is_url, ports_in
from fedids.models.file import load_model
from fedids.models.model import Model
from fedids.outputs.delivery import Dispatcher
from fedids.outputs.response.enforcing import refreshing
from fedids.outputs.response.responder import Responder
from fedids.outputs.sinks.sink import Destination

# Old incidents are pruned at this interval, in seconds.
_PRUNE = 3600.0


@dataclass(frozen=True)
class Summary:
    """The result of one run of `detect`."""

    incidents: list[Incident]
    """The incidents that this run opened or updated, the most severe first."""
    status: Status
    counts: ReadCounts
    skipped: int
    """The number of flows that an earlier run had read already."""
    suppressed: int
    undelivered: str | None
    repeated: int = 0
    """The number of flows that a second sensor reported as well."""
    home_flows: int = 0
    """The number of flows with a home address at either end."""
    lookups: int = 0
    """The number of DNS lookups that no earlier run had read."""
    actions: int | None = None
    """The number of logins and web requests that no earlier run had read, or None without a system log."""


def detect(
    model: Model | Path | str | None,
    paths: Paths,
    *,
    state: Path | str | None = None,
    to: Destination | Path | str | None = None,
    format: str = "ecs",
    watchlist: AddressLookup | None = None,
    options: ReadOptions | None = None,
    home: Sequence[str] = (),
    settings: Settings | Path | str | None = None,
) -> Summary:
    """Find the incidents in logs. If `to` is given, send an alert for each incident there.

    Without a model, the behaviours run alone. `home` lists the site's own networks. A `state` folder
    remembers `home` and `settings` for a later run that gives neither.

    A damaged file raises an error only after the alerts are sent. With `options.salvage` it raises none, and
    is listed in the summary's `counts`.
    """
    if ports := ports_in([paths] if isinstance(paths, Path | str) else paths):
        raise FedidsError(f"{ports[0]} never ends, so give it to `follow`, and not to `detect`")
    model = load_model(model) if isinstance(model, Path | str) else model
    settings = None if settings is None else settings_from(settings)
    dispatcher = None if to is None else Dispatcher.to(to, format)
    with _own_store(state) as store:
        begin_inputs(store, ())
        engine, cursor = Engine(model, store, watchlist, state is not None, home, settings), store.cursor
        counts, skipped, lookups, before = ReadCounts(), 0, 0, replace(engine.status)
        counts_by_source: dict[str, ReadCounts] = {}
        actions: int | None = None

        def counted(groups: Iterator[Group]) -> Iterator[Group]:
            nonlocal counts, skipped, lookups, actions
            for group in groups:
                for flows, _ in group:
                    counts, skipped = counts + flows.counts, skipped + flows.counts.rows - flows.table.height
                    lookups += lookups_in(flows)
                    if flows.format == SYSTEM_LOG:
                        actions = (actions or 0) + flows.actions.height
                yield group

        reading = reading_options_for(model, options)
        with closing(unread(paths, reading, store if state else None, counts_by_source)) as groups:
            process_all(engine, counted(groups), counts_by_source)
        status, home_flows = engine.status, engine.home_flows
        del engine  # its tables need not be held beside all the incidents
        store.prune()
        incidents = store.changed_since(cursor, limit=-1)[0]
        incidents.sort(
            key=lambda incident: (-SEVERITIES.index(incident.severity), incident.first, incident.id)
        )
        failure = dispatcher.deliver(store) if dispatcher else None
        if not (options and options.salvage):
            raise_if_damaged(counts)
        suppressed = status.flows_suppressed - before.flows_suppressed
        repeated = status.rows_repeated - before.rows_repeated
        return Summary(
            incidents=incidents,
            status=store.status(),
            counts=counts,
            skipped=skipped,
            suppressed=suppressed,
            undelivered=failure,
            repeated=repeated,
            home_flows=home_flows,
            lookups=lookups,
            actions=actions,
        )


def follow(
    model: Path | str | None,
    paths: Sequence[Path | str],
    stop: threading.Event,
    *,
    state: Path | str | None = None,
    to: Destination | Path | str = "-",
    format: str = "ecs",
    watchlist: AddressLookup | None = None,
    options: ReadOptions | None = None,
    home: Sequence[str] = (),
    settings: Settings | Path | str | None = None,
    metrics: str | None = None,
    silence: float = 900.0,
    responder: Callable[[Path], Responder] | None = None,
    exporters: Sequence[str] = (),
) -> Status:
    """Detect on live logs and routers' datagrams until `stop` is set.

    A path may be a port, such as "netflow://:2055" or "sflow://:6343". `exporters` lists the routers that may
    send to it, each as ADDRESS[/BITS][=RATE]. An input that gives no flow for `silence` seconds raises an
    alert.
    """
    settings = None if settings is None else settings_from(settings)
    watch, dispatcher = ModelWatch(Path(model)) if model else None, Dispatcher.to(to, format)
    first_model = watch.model if watch else None
    options, listed = reading_options_for(first_model, options), Exporters(exporters)
    ports, inputs = ports_in(paths, listed), inputs_of([path for path in paths if not is_url(path)])
    with ExitStack() as stack:
        store = stack.enter_context(_own_store(state))
        listeners = [stack.enter_context(closing(Listener(port, listed, options))) for port in ports]
        begin_inputs(store, [*map(name_of, inputs), *(listener.name for listener in listeners)])
        engine = Engine(first_model, store, watchlist, state is not None, home, settings, unattended=True)
        engine.health.clear("model")
        own = [store.folder, Path(to.to if isinstance(to, Destination) else to)]
        logs = [
            stack.enter_context(closing(FollowedInput(path, store, options, own, optional)))
            for path, optional in inputs.items()
        ]
        if metrics:
            from fedids.outputs.metrics import serving_metrics

            stack.enter_context(serving_metrics(metrics, store.folder))
        if responder and state:
            stack.enter_context(refreshing(partial(responder, store.folder)))
        store.retry_now()
        routers = ExporterHealth(engine.health, listed if ports else None, silence)
        live = LiveInputs(engine, logs, listeners, routers, silence)
        with dispatcher.in_background(store.folder) as delivery:
            pruned = time.monotonic()
            while not (stop.is_set() or delivery.done() or live.ended):
                if watch:
                    watch.refresh(engine)
                live.poll()
                if time.monotonic() - pruned >= _PRUNE:
                    store.prune()
                    pruned = time.monotonic()
                live.pause(stop)
            live.finish()
        delivery.result()
        dispatcher.deliver(store)
        return store.status()


@contextmanager
def _own_store(state: Path | str | None) -> Iterator[Store]:
    """Lock and open the state folder, or a temporary one if there is none."""
    with ExitStack() as stack:
        folder = state or stack.enter_context(tempfile.TemporaryDirectory(prefix="fedids-"))
        stack.enter_context(detector_lock(Path(folder)))
        yield stack.enter_context(Store(folder, create=True))
