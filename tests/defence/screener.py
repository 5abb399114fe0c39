"""The screening without the protocol around it. Its projections are seeded, so its verdicts repeat."""

import numpy as np

from fedids.defence.catalogue import DEFENCES
from fedids.defence.interface import SketchedRound
from fedids.defence.thresholds import Screening
from fedids.secagg import ring


class Screener:
    def __init__(self, plan):
        self.plan, self.defence, self.reputations = plan, DEFENCES["sketch"], {}

    def sketched(self, state, updates):
        layout, probes = self.plan.layout, self.defence.probes(Screening(), self.plan, state)
        words = {site: layout.encode_update(site, vector, np.zeros(3)) for site, vector in updates.items()}
        rows = ring.signed(layout.sketch(words.items(), state.round.to_bytes(32), probes))
        sketches = {site: layout.read_sketch(site, own) for site, own in zip(words, rows, strict=True)}
        return SketchedRound(self.plan, state, sketches, dict.fromkeys(sketches, state), self.reputations)

    def screen(self, state, updates):
        screened = self.defence.screen(self.sketched(state, updates))
        self.reputations = screened.reputations
        return screened
