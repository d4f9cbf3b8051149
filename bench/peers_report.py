"""Reads the JSON of bench/peers.py: a record for each case, with every contender's time."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from peers_cases import OURS, OURS_NATIVE, READ_LIMIT, Case, all_cases

Records = dict[str, dict[str, Any]]


@dataclass
class Row:
    """The cases of one group that were timed. A ratio compares times of one run alone."""

    cases: list[Case]
    times: list[dict[str, float]]
    wanted: int

    @property
    def case(self) -> Case:
        return self.cases[0]

    @property
    def ours(self) -> str:
        return OURS_NATIVE if self.case.work in ("prefill", "decode") else OURS

    def mean(self, name: str) -> float | None:
        if not all(name in times for times in self.times):
            return None
        return geometric_mean(times[name] for times in self.times)

    def speed(self, name: str, against: str) -> float | None:
        """Of `name`, as a multiple of that of `against`."""
        time = self.mean(name)
        other = self.case.flops / 1e6 if against == "TFLOP/s" else self.mean(against)
        return other / time if time and other else None

    def peers(self) -> list[str]:
        return [name for name in self.times[0] if name not in (OURS, OURS_NATIVE, READ_LIMIT)]

    def verdict(self) -> str:
        target = self.case.target
        speed = self.speed(self.ours, target.against)
        if speed is None:
            return "no figure"
        if len(self.cases) < self.wanted:
            return f"{len(self.cases)} of {self.wanted} shapes"
        if target.aim is not None and speed >= target.aim:
            return "aim met"
        if target.floor is None:
            return ""
        return "floor met" if speed >= target.floor else "BELOW"


def rows_of(records: Records) -> list[Row]:
    groups = defaultdict(list)
    for case in all_cases():
        groups[case.group].append(case)
    rows = []
    for cases in groups.values():
        timed = [case for case in cases if case.name in records]
        times = [
            {name: of["us"] for name, of in records[case.name]["contenders"].items() if "us" in of}
            for case in timed
        ]
        if timed:
            rows.append(Row(timed, times, len(cases)))
    return rows


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.2f}"


def report(records: Records) -> str:
    layout = "{:24} {:>8} {:>6} {:12} {:>5} {:>5}  {:13}  {}"
    titles = ("", "us", "speed", "against", "floor", "aim", "", "our speed over peers'")
    lines = [layout.format(*titles)]
    for row in rows_of(records):
        target = row.case.target
        lines.append(
            layout.format(
                row.case.group,
                figure(row.mean(row.ours)),
                figure(row.speed(row.ours, target.against)),
                target.against,
                figure(target.floor),
                figure(target.aim),
                row.verdict(),
                ", ".join(f"{name} {figure(row.speed(row.ours, name))}" for name in row.peers()),
            )
        )
    missing = defaultdict(list)
    for case, record in records.items():
        for name, result in record["contenders"].items():
            if "reason" in result:
                missing[name, result["reason"]].append(case)
    for (name, reason), cases in missing.items():
        more = f" and {len(cases) - 1} more" if len(cases) > 1 else ""
        lines.append(f"{name} did not run for {cases[0]}{more}: {reason}")
    return "\n".join(lines)
