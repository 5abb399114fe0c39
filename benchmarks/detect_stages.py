"""The processor seconds of each stage of a command, as JSON. The stages take turns, so none hides another.

python -m benchmarks.detect_stages detect conn.log --state state --to alerts.jsonl
"""

import concurrent.futures
import json
import pkgutil
import time
from contextlib import suppress

from fedids.core.allocators import reuse_freed_memory

STAGES = {
    "Polars' parsing": ["polars:read_csv"],
    "reading and checking records": [
        "fedids.flows.parser:Parser.parse",
        "fedids.flows.content:Content._read",
    ],
    "marks of rows read": ["fedids.detection.ingest.seen:Seen.fresh"],
    "addresses and sensors": ["fedids.detection.engine:Engine.admit"],
    "host context": ["fedids.features.context:HostContext.extend"],
    "model": ["fedids.detection.engine:Engine.judge"],
    "history": [f"fedids.detection.engine:Engine.{step}" for step in ("remember", "_look_back")],
    "behaviours": ["fedids.detection.engine:findings_in"],
    "incidents": ["fedids.detection.incidents.recording:Recorder.record"],
    "writing the state": ["fedids.detection.engine:Engine.save", "fedids.detection.store:Store.run"],
}
REST = "start-up and alerts"


class AtOnce(concurrent.futures.Executor):
    def __init__(self, *_, **__):
        pass

    def submit(self, work, *arguments):
        done = concurrent.futures.Future()
        done.set_result(work(*arguments))
        return done


class Clock:
    """Gives all of the process's time to the innermost stage that is running."""

    def __init__(self):
        self.seconds, self._stages, self._since = dict.fromkeys([*STAGES, REST], 0.0), [REST], 0.0

    def tick(self):
        before, self._since = self._since, time.process_time()
        self.seconds[self._stages[-1]] += self._since - before

    def watch(self, stage, target):
        module, _, name = target.replace(":", ".").rpartition(".")
        owner = pkgutil.resolve_name(module)
        work = getattr(owner, name)

        def timed(*arguments, **options):
            self.tick()
            # The detectors of single flows belong to the model.
            self._stages.append("model" if (self._stages[-1], stage) == ("model", "behaviours") else stage)
            try:
                return work(*arguments, **options)
            finally:
                self.tick()
                self._stages.pop()

        setattr(owner, name, timed)


if __name__ == "__main__":
    reuse_freed_memory()
    concurrent.futures.ThreadPoolExecutor = AtOnce
    clock = Clock()
    for stage, targets in STAGES.items():
        for target in targets:
            clock.watch(stage, target)
    with suppress(SystemExit):
        pkgutil.resolve_name("fedids.cli.main:main")()
    clock.tick()
    print(json.dumps(clock.seconds | {"all": sum(clock.seconds.values())}))
