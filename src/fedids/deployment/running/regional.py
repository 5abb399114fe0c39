"""A region's coordinator as a service. It trains when its parent asks, and never by itself."""

import threading
from collections.abc import Callable, Collection

from fedids.core.errors import FedidsError
from fedids.core.records import canonical
from fedids.deployment.running import uplink
from fedids.deployment.running.coordinating import ConnectedTransport, DeployedCoordinator
from fedids.deployment.running.participation import Standing, keep_standing
from fedids.federation.region import RegionSite
from fedids.ledger.entries import Head, Investigation, Proposal
from fedids.secagg.signed import Signed


class RegionalCoordinator(DeployedCoordinator):
    def attach(
        self, network: ConnectedTransport, bar: Callable[[Collection[str]], None] = lambda _: None
    ) -> None:
        super().attach(network, bar)
        self._uplink = uplink.uplink_folder_of(self.folder, self.settings)
        self._turn = threading.Lock()  # the role is not thread-safe, and the parent calls at any time
        self._listening = False
        self.member = RegionSite(
            self._uplink,
            self.role,
            self.settings.schedule,
            self._after_round,
            extensions={Standing: keep_standing},
        )

    def attend(self) -> bool:
        with self._turn:
            if not self._settle():
                return False
            chain = self.role.chain
            # The parent begins once every uplink has dialled, and an uplink dials once it is served.
            if not self._listening:
                if not chain.training and not self._sites_are_in():
                    return self._wait_for(chain.members.sites)
                uplink.listen(self._uplink, self.answer)
                self._listening = True
            if self.role.under_way:
                self._report_round()
                return False
            if Head.from_bytes(self.role.ledger.head).usable:
                self._hand_out()
            self.status_writer.report(activity="idle; the next training begins with the parent's")
            return True

    def answer(self, request: bytes) -> bytes:
        """Answer the parent, or return nothing if the region cannot go on for now. The cause is not sent."""
        with self._turn:
            try:
                return self.member.handle(request)
            except Exception as error:
                self.status_writer.fail_with(error)
                return b""

    def _approvals(self, wanted: Proposal | Investigation) -> tuple[Signed, ...]:
        if isinstance(wanted, Investigation):
            return ()  # those are the parent's to approve
        theirs, ours = wanted.terms.training, self.settings.training
        if canonical(theirs) != canonical(ours):
            name = next(name for name, value in theirs if value != getattr(ours, name))
            problem = f"the parent trains with {name} = {getattr(theirs, name)}, and this region does not"
            self.status_writer.fail(
                f"{problem}. To follow it, write the same in {self.folder / 'coordinator.toml'}, and run: "
                f"fedids federation propose {self.folder}"
            )
            raise FedidsError(problem)
        return super()._approvals(wanted)
