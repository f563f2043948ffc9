"""Sorts the ops that a profiler saw into the phases of an update. Times are in nanoseconds."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

PHASES = ("input", "compute", "exchange", "waiting", "between calls")

_INPUT = re.compile(r"IteratorGetNext\w*Op::DoCompute")
_TRANSFER = re.compile(r"(exchange|waiting)_(\d+)[^:]*:((?:Eager)?PyFunc|Collective\w+V2)$")
_SUM = re.compile(r"exchange_\d+[^:]*:AddV2$")
_EVALUATION = re.compile(r"evaluation_clock[_\d]*:PyFunc$")


class Event(NamedTuple):
    name: str
    thread: str
    start: int
    end: int


class Span(NamedTuple):
    """A period in one phase. For a collective, `group` identifies its process group."""

    phase: str
    start: int
    end: int
    group: str = ""


def graphs_in(batches: Sequence[tuple[int, int]], events: Sequence[Event]) -> list[tuple[int, int]]:
    """Narrows what callbacks see as a batch to the graph's run in it, without other callbacks."""
    runs = [(event.start, event.end) for event in events if event.name == "EagerKernelExecute"]

    def longest(start: int, end: int) -> tuple[int, int]:
        inside = (run for run in runs if start <= run[0] < end)
        return max(inside, key=lambda run: run[1] - run[0], default=(start, end))

    return [longest(*batch) for batch in batches]


def of_worker(events: Sequence[Event], calls: Sequence[tuple[int, int]], ended: int) -> list[Span]:
    """Spans that cover all time from the first call on, without gaps or overlaps."""
    found: list[Span] = []
    for event in sorted(events, key=lambda event: event.start):
        if _EVALUATION.search(event.name):
            if found and found[-1].phase == "evaluation" and found[-1].end == ended:
                found[-1] = found[-1]._replace(end=event.end)
            else:
                found.append(Span("evaluation", event.start, ended))
        elif found and found[-1].end == ended:
            continue
        elif _INPUT.match(event.name):
            found.append(Span("input", event.start, event.end))
        elif transfer := _TRANSFER.search(event.name):
            found.append(Span(transfer[1], event.start, event.end, transfer[2]))
        elif _SUM.search(event.name):
            found.append(Span("exchange", event.start, event.end))
    spans: list[Span] = []
    for index, (now, last) in enumerate(calls):
        for span in [span for span in found if now <= span.start < last]:
            start = max(now, span.start)
            spans.append(Span("compute", now, start))
            spans.append(span._replace(start=start, end=(now := max(start, min(span.end, last)))))
        following = calls[index + 1][0] if index + 1 < len(calls) else ended
        spans += [Span("compute", now, last), Span("between calls", last, following)]
    return spans


def with_waits(workers: Sequence[Sequence[Span]]) -> list[list[Span]]:
    """Splits each collective's span into waiting and exchange.

    The last worker to arrive does not wait, so the shortest span is the time of the exchange.
    """
    everyone = [[Span(*span) for span in spans] for spans in workers]  # JSON makes them lists
    lengths: dict[str, dict[int, list[int]]] = collections.defaultdict(dict)
    for rank, spans in enumerate(everyone):
        for span in (span for span in spans if span.phase == "exchange" and span.group):
            lengths[span.group].setdefault(rank, []).append(span.end - span.start)

    def split(spans: list[Span]) -> list[Span]:
        shortest = {
            group: map(min, zip(*by_rank.values(), strict=True))
            for group, by_rank in lengths.items()
            if len(set(map(len, by_rank.values()))) == 1  # or else their calls do not match up
        }
        result = []
        for span in spans:
            if span.phase == "exchange" and span.group in shortest:
                arrival = span.end - next(shortest[span.group])
                result.append(Span("waiting", span.start, arrival))
                span = span._replace(start=arrival)
            result.append(span)
        return result

    return [split(spans) for spans in everyone]


def milliseconds(spans: Sequence[Span], updates: int) -> dict[str, float]:
    return {
        phase: sum(span.end - span.start for span in spans if span.phase == phase) / 1e6 / updates
        for phase in PHASES
    }


def table(times: Sequence[dict[str, float]]) -> str:
    rows = [["rank", *PHASES, "total"]]
    for rank, own in enumerate(times):
        rows.append([str(rank), *(f"{ms:,.3f}" for ms in (*own.values(), sum(own.values())))])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def trace(
    everyone: Sequence[Sequence[Span]], events: Sequence[Sequence[Event]]
) -> dict[str, object]:
    """The Trace Event Format: a process for each rank, with its phases above its threads."""
    zero, entries = min(spans[0].start for spans in everyone), []
    for rank, (spans, ops) in enumerate(zip(everyone, events, strict=True)):
        threads = {"phases": 0}
        phases = [(span.phase, "phases", span.start, span.end) for span in spans]
        for name, thread, start, end in (*phases, *ops):
            if end > start >= zero:
                times = {"ts": (start - zero) / 1000, "dur": (end - start) / 1000}
                place = {"pid": rank, "tid": threads.setdefault(thread, len(threads))}
                entries.append({"ph": "X", "name": name, **place, **times})
        labels = [("process_name", f"rank {rank}", 0)]
        labels += [("thread_name", thread, number) for thread, number in threads.items()]
        entries += [
            {"ph": "M", "name": kind, "pid": rank, "tid": number, "args": {"name": label}}
            for kind, label, number in labels
        ]
    return {"traceEvents": entries, "displayTimeUnit": "ms"}
