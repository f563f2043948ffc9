"""Runs an elastic job: one attempt after another, each on the hosts that there are."""

import collections
import sys
import time
import uuid
from collections.abc import Sequence

from tfdist.runtime.elastic import spares
from tfdist.runtime.elastic.members import Elastic, Members
from tfdist.runtime.launch import agent
from tfdist.runtime.launch.agent import WorkerSpec
from tfdist.runtime.launch.agent_group import AgentGroup
from tfdist.runtime.launch.attempt import Attempt, Outcome
from tfdist.runtime.launch.events import Event, RestartState
from tfdist.runtime.launch.hosts import LOCALHOST, Hosts
from tfdist.runtime.launch.job import agents_for, caught_signals
from tfdist.runtime.launch.output import say

#: How long a start waits for further hosts that are not ready yet, once it has enough.
_SETTLE_SECONDS = 30


def run_elastic_job(
    arguments: Sequence[str], options: Elastic, *, raw_chief_output: bool = False
) -> int:
    """Runs Python with these `arguments`, and returns the job's exit status. See `run_job`."""
    command = [sys.executable, "-m", spares.__name__, "run", *arguments]
    with caught_signals() as signals, Members(options) as members:
        job = _Job(command, options, members, signals, raw_chief_output)
        if (status := job.run()) and not (signals and job.has_stopped):
            members.rescue()
        return status


class _Job:
    def __init__(
        self,
        command: list[str],
        options: Elastic,
        members: Members,
        signals: list[int],
        raw_chief_output: bool,
    ) -> None:
        self._command, self._options, self._is_raw = command, options, raw_chief_output
        self.members, self.signals = members, signals
        self.state: RestartState = {}
        self.ranks: list[str] = []
        self.number = 0  # of the attempt
        self.has_stopped = False  # whether the last one has saved before it ended
        self._saved: set[int] = set()
        self._refusing: set[str] = set()

    def run(self) -> int:
        name = uuid.uuid4().hex
        while True:
            if not (ranks := self._wait_for_workers()):
                return 128 + self.signals[0] if self.signals else 1
            self.ranks, counts = ranks, collections.Counter(ranks)
            places = ", ".join(f"{host}:{count}" for host, count in counts.items())
            say(f"starting {len(ranks)} worker{'s' * (len(ranks) > 1)} on {places}.")
            if self._saved and not self.members.holders():
                say(f"no host has a snapshot, so it goes on from what {ranks[0]} has on its disk.")
            self.state["attempt"] = f"{name}:{self.number}"
            self.state["folders"] = {host: self.members.standbys[host].folder for host in counts}
            is_local, options = counts.keys() == {LOCALHOST}, self._options
            spec = WorkerSpec(self._command, ranks, raw_chief_output=self._is_raw and is_local)
            workers = len(ranks) if is_local else Hosts(ranks, options.interface, options.shell)
            with agents_for(spec, self.state, workers) as agents:
                attempt = _ElasticAttempt(self, agents, spec.raw_chief_output)
                outcome, self.has_stopped = attempt.run(), attempt.has_stopped
            if outcome.status == 0 or self.signals or not self._can_go_on(attempt, outcome):
                return outcome.status
            self.number += 1

    def wanted(self) -> list[str]:
        return self.members.ranks(self.ranks, self.state.get("multiple", 1))

    def note_save(self, update: int) -> None:
        if update not in self._saved:
            self._saved.add(update)
            self._refusing.clear()
            self.members.note_progress()

    def _wait_for_workers(self) -> list[str]:
        start, has_told = time.monotonic(), False
        while not self.signals:
            self.members.poll()
            ranks, waited = self.wanted(), time.monotonic() - start
            is_settled = self.members.is_settled and bool(self.members.listed)
            if ranks and (self._can_start(ranks, is_settled) or waited > _SETTLE_SECONDS):
                return ranks
            can_change = self._options.discovery or self.members.lost or not is_settled
            if not ranks and (waited > self._options.wait_seconds or not can_change):
                say(f"{self._shortage()}, after {waited:.0f} s. Its checkpoints stay as they are.")
                break
            if not ranks and is_settled and not has_told:
                say(f"{self._shortage()}. It waits for up to {self._options.wait_seconds:g} s.")
                has_told = True
            time.sleep(0.05)
        return []

    def _can_start(self, ranks: list[str], is_settled: bool) -> bool:
        """Without a snapshot it waits for the last chief's host, which has the checkpoints."""
        if not self.number:
            return is_settled
        chief = self.ranks[0]
        is_awaited = self._saved and chief in self.members.lost and chief not in ranks
        return bool(self.members.holders()) or not is_awaited

    def _shortage(self) -> str:
        kinds = {"lost": self.members.lost, "set aside": sorted(self.members.aside)}
        causes = "; ".join(f"{kind}: {', '.join(hosts)}" for kind, hosts in kinds.items() if hosts)
        shortage = f"the job has fewer than {self._options.least} workers"
        return f"{shortage} ({causes})" if causes else shortage

    def _can_go_on(self, attempt: "_ElasticAttempt", outcome: Outcome) -> bool:
        """An error that is sure to recur ends the job, unless it may be one host's alone."""
        if attempt.has_lost_a_host() or attempt.has_stopped:
            for host in attempt.lost:
                self.members.note_failure(host, is_alone=False)
            return True
        hosts = set(self.ranks)
        if outcome.is_final:
            self._refusing |= attempt.refusing_hosts
            if attempt.has_joined or len(hosts) == 1 or len(self._refusing) > 1:
                return False
        is_only_holder = self.members.holders() == [attempt.culprit]  # it had trained without them
        for host in (is_only_holder and hosts - {attempt.culprit}) or {attempt.culprit}:
            self.members.note_failure(host, is_alone=len(hosts) == 1)
        return True


class _ElasticAttempt(Attempt):
    """Fails when one of its hosts is lost, and has the workers save and stop when hosts change."""

    def __init__(self, job: _Job, agents: AgentGroup, raw_chief_output: bool) -> None:
        super().__init__(agents, job.ranks, job.signals, job.state, raw_chief_output)
        self._job, self._is_changing = job, False
        self.lost: set[str] = set()
        self._speaker, self.culprit = 0, job.ranks[0]

    @property
    def has_stopped(self) -> bool:
        return bool(self._stop_status)

    @property
    def has_joined(self) -> bool:
        return all(worker.has_joined for worker in self._workers)

    @property
    def refusing_hosts(self) -> set[str]:
        return {host for host, w in zip(self._hosts, self._workers, strict=True) if w.is_final}

    def has_lost_a_host(self) -> bool:
        self.lost |= set(self._job.members.poll(self._hosts)) & set(self._hosts)
        for host, worker in zip(self._hosts, self._workers, strict=True):
            worker.has_ended |= host in self.lost
        return bool(self.lost)

    def _is_ending(self) -> bool:
        if self.has_lost_a_host():
            self._fail("")
        is_changed = collections.Counter(self._job.wanted()) != collections.Counter(self._hosts)
        can_stop = all(worker.saves for worker in self._workers) and not self._signals
        if is_changed and can_stop and not (self._is_changing or self._has_failed):
            say("the hosts have changed: the workers will save and stop.")
            self._agents.send_signal(agent.STOP)
            self._is_changing = True
        return super()._is_ending()

    def _end_workers(self) -> None:
        if self.lost:  # no report is worth a wait
            self._agents.send_signal(agent.KILL)
        super()._end_workers()

    def _handle(self, event: Event) -> None:
        self._speaker = event["rank"]
        host, members = self._hosts[self._speaker], self._job.members
        if (number := event.get("snapshot")) is not None and host in members.standbys:
            members.snapshots[host] = self._job.number, number
        elif "snapshot" in event:
            members.snapshots.pop(host, None)
        if event.get("saves") is False and not self.has_stopped:
            self._is_changing = False  # a `fit` has ended before it saw the signal
        if "saved" in event:
            self._job.note_save(event["saved"])
        super()._handle(event)

    def _fail(self, cause: str, status: int = 1) -> None:
        if not self._has_failed:
            self.culprit = self._hosts[self._speaker]
        super()._fail(cause, status)

    def _check_startup(self) -> None:
        late = (r for r, w in enumerate(self._workers) if not (w.has_started and w.has_joined))
        gone = (r for r, w in enumerate(self._workers) if w.has_ended and not w.has_joined)
        self._speaker = next(gone, next(late, self._speaker))
        super()._check_startup()
