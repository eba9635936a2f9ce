"""The leader loop: stand by, take the lock, then plan and commit under its fence."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor

from serviced_sched.agent.leading.balancing import Balancer
from serviced_sched.agent.leading.meters import Meters
from serviced_sched.agent.leading.optimizing import Optimizer
from serviced_sched.agent.leading.reign import Reign
from serviced_sched.model.events import Event
from serviced_sched.store.election import Deposed, Election
from serviced_sched.store.interface import Conflict
from serviced_sched.store.mirror import Mirror

log = logging.getLogger(__name__)

_LONGEST_YIELD = 0.5
_YIELDING_REST = 0.01


class Leader:
    def __init__(
        self,
        election: Election,
        mirror: Mirror,
        name: str,
        run: str,
        clock: Callable[[], float],
        wake: Callable[[], None],
        executor: Callable[[int, str], Executor],
    ) -> None:
        self._wake, self._solver = wake, executor(1, "solver")
        self._searcher = executor(1, "balancer")  # so that it delays no solver
        self._election, self._mirror, self._clock = election, mirror, clock
        self._name, self._run = name, run
        self.meters = Meters()
        self.is_rushed: Callable[[], bool] = lambda: False
        self._yielding_since: float | None = None
        self._reign: Reign | None = None
        self._was_elected = False  # outlasts a reign that an outage ends, so the loss is logged

    @property
    def is_leading(self) -> bool:
        return self._reign is not None

    def rest(self, usual: float) -> float:
        """How long the loop may sleep, unless it is woken."""
        reign = self._reign
        if reign and self._yielding_since is not None:
            return _YIELDING_REST
        return reign.optimizer.rest(self._clock(), usual) if reign else usual

    def step(self, cluster: str, predecessor: str | None = None) -> None:
        self._mirror.heed_reports(True)  # before the poll, so that none falls between
        self._take_turn(cluster, predecessor)
        self._mirror.heed_reports(self._reign is not None and self._reign.awaits_reports)

    def resign(self) -> None:
        self._reign, self._was_elected = None, False
        self._election.resign()

    def _take_turn(self, cluster: str, predecessor: str | None) -> None:
        with self._mirror.current(fresh=False) as mirror:
            holder = mirror.leader.run if mirror.leader else None
        if self._was_elected and holder != self._run:
            log.warning("no longer the leader")
            self._reign, self._was_elected = None, False
        if not self._reign and holder in (None, self._run, predecessor):
            self._campaign(cluster, predecessor)
        if not self._reign or self._yields():
            return
        try:
            self._reign.step()
        except Deposed:
            log.warning("no longer the leader: the store refused a write")
            self._reign, self._was_elected = None, False
        except Conflict as conflict:  # such as a host's return, just as it was being given up
            log.info("planning afresh: %s", conflict)
            self._reign = None
            self._wake()
        except BaseException:
            # The working state may be ahead of the store. A new term rereads it, and fences off
            # whatever is still on its way.
            self._reign = None
            raise

    def _yields(self) -> bool:
        """Each cycle rewrites the documents that it touches, so a rush is planned in few."""
        now, since = self._clock(), self._yielding_since
        since = now if since is None else since
        yields = self.is_rushed() and 0 <= now - since < _LONGEST_YIELD
        self._yielding_since = since if yields else None
        return yields

    def _campaign(self, cluster: str, predecessor: str | None) -> None:
        if term := self._election.campaign(predecessor):
            log.info("leading, in epoch %d", term.epoch)
            self._was_elected = True
            news = Event(self._clock(), "leader", f"{self._name} leads, in epoch {term.epoch}")
            optimizer = Optimizer(self._solver, self._wake)
            balancer = Balancer(self._searcher, self._wake)
            self._reign = Reign(term, self._mirror, cluster, news, self.meters, optimizer, balancer)
            self.meters.terms.inc()
