"""The screening without the protocol around it. Its projections are seeded, so its verdicts repeat."""

import numpy as np

from fedids.defence.screening import Screening, screen
from fedids.learning.learner import Update
from fedids.secagg import ring
from fedids.secagg.layout import Layout


class Screener:
    def __init__(self, plan):
        self.plan, self.layout, self.standing = plan, Layout(plan, statistics=False), {}

    def sketches(self, state, updates):
        words = {
            s: self.layout.encode_update(s, Update(vector, np.zeros(3))) for s, vector in updates.items()
        }
        rows = ring.signed(self.layout.sketch(words.items(), state.round.to_bytes(32), state))
        return {
            site: self.layout.read_sketch(site, own, state) for site, own in zip(words, rows, strict=True)
        }

    def screen(self, state, updates):
        screened = screen(Screening(), self.standing, self.plan, state, self.sketches(state, updates))
        self.standing = screened.standing
        return screened
