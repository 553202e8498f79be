"""Each section's results, as the page shows them. A figure that a target gives is not repeated here."""

import math
from collections.abc import Iterator

from ..machine import setup_of
from ..probes.commits import A_TURN_WITH
from ..results import Results
from ..settings import best_settings, name_of
from ..workloads import CONTENDERS, WORKLOADS
from .markdown import number, spread, table

_SYSTEMS = ("ours", "dbos", "huey")


def rates(results: Results, workload: str, contender: str, prefix: str = "") -> list[float]:
    """Nothing for a contender that has no part in the workload, whatever the results hold."""
    return results.values(prefix + workload, contender) if contender in WORKLOADS[workload].contenders else []


def _rate_rows(results: Results, prefix: str) -> Iterator[list[str]]:
    for name, load in WORKLOADS.items():
        found = {system: values for system in _SYSTEMS if (values := rates(results, name, system, prefix))}
        if found and len(load.contenders) > 1:
            best = max(found, key=lambda system: results.median(prefix + name, system))
            cells = {system: spread(found.get(system, [])) for system in _SYSTEMS}
            yield [load.title, *(cells | {best: f"**{cells[best]}**"}).values()]


def _latency_rows(results: Results, prefix: str) -> Iterator[list[str]]:
    # With one in flight, a slow contender has too few turns for a 99th percentile.
    for name, percentile in [("sessions-100", "p50"), ("sessions-100", "p99"), ("one-in-flight", "p50")]:
        medians = [results.median(prefix + name, system, f"{percentile}_ms") for system in _SYSTEMS]
        if any(medians):
            cells = (number(median) if median else "n/a" for median in medians)
            yield [f"{WORKLOADS[name].title}: {percentile}, ms", *cells]


def _comparison(results: Results, corner: str, prefix: str = "") -> str:
    rows = [*_rate_rows(results, prefix), *_latency_rows(results, prefix)]
    return table([corner, *(CONTENDERS[system] for system in _SYSTEMS)], rows)


def peers(results: Results) -> str:
    alone = {
        load.title.lower().replace(",", ""): results.median(name)
        for name, load in WORKLOADS.items()
        if len(load.contenders) == 1
    } | {"the floor": results.median("sessions-100", "floor")}
    listed = "; ".join(f"{title}, {number(median)}" for title, median in alone.items() if median)
    return _comparison(results, "SQLite, turns/s") + (f"\n\nWith no peer: {listed}." if listed else "")


def postgres(results: Results) -> str:
    return _comparison(results, "Postgres, turns/s", "postgres-")


def tuning(results: Results) -> str:
    def fastest(peer: str) -> Iterator[str]:
        settings = best_settings(results, peer, "sessions-100")
        if results.values(name_of("sessions-100", settings), peer):
            yield (
                f"{CONTENDERS[peer]} polled every {1000 * settings['poll_seconds']:g} ms (workers: "
                f"{settings['workers'] or 'unlimited'}, client threads: {settings['client_threads']})"
            )

    found = " and ".join([*fastest("dbos"), *fastest("huey")])
    return f"For 100 sessions on SQLite, {found or 'nothing was tried'}."


def profile(results: Results) -> str:
    (run,) = results.figures("profile")
    shares = sorted(run["shares"].items(), key=lambda item: -item[1])
    return (
        f"Time with the GIL held: {', '.join(f'{part} {share:.0%}' for part, share in shares)}. "
        f"No function has over {math.ceil(100 * run['largest_function'])}%."
    )


def commits(results: Results) -> str:
    lines, turns = [], {}
    for call, count in results.figures("commits")[0].items():
        if call.startswith(A_TURN_WITH):
            turns.setdefault(count, []).append(call.removeprefix(A_TURN_WITH))
        else:
            lines.append(f"- {call}: {count}")
    lines += (f"- {A_TURN_WITH}{'; '.join(turns[count])}: {count}" for count in sorted(turns))
    return "\n".join(lines)


def scaling(results: Results) -> str:
    def job(name: str, what: str) -> str:
        size, seconds = (results.median(f"{name}-10x", figure=figure) for figure in ("size", "seconds"))
        return f"{what.format(number(int(size)))}, {number(seconds)} s"

    jobs = (
        job("backlog", "A backlog of {} in one session"),
        job("sessions", "a turn on each of {} new sessions"),
        job("history", "appending and reading {} notes"),
    )
    return f"{'; '.join(jobs)}."


def parked(results: Results) -> str:
    (run,) = results.figures("restarted")
    return (
        f"After a restart, {run['turns']:,} turns parked in `turn.ask` take "
        f"{number(run['added_mib'])} MiB, and opening takes {number(run['open_ms'])} ms."
    )


def schedules(results: Results) -> str:
    (run,) = results.figures("schedules")
    return (
        f"With {run['idle']:,} schedules that are not due, opening takes {number(run['open_ms'])} ms. "
        f"Another {run['due']:,}, due at one moment, have run {number(run['seconds'])} s later, "
        f"and hold up the host's loop for {number(run['stall_ms'])} ms at most."
    )


def names(results: Results) -> str:
    sends = (
        f"{number(it['send_ms'])} ms among {it['sessions']:,}" for it in results.figures("names")[0]["files"]
    )
    return f"A directory send takes {' and '.join(sends)} named sessions."


def sharing(results: Results) -> str:
    local = results.median("local-asyncio", figure="p50_ms")
    return f"Without forwarding, a lone send takes {number(local)} ms on asyncio."


def aged(results: Results) -> str:
    (fill,) = results.figures("fill")
    open_ms, resident = (number(results.median("aged", figure=name)) for name in ("open_ms", "resident_mib"))
    return (
        f"The old file has {fill['turns']:,} settled turns, copied in SQL from real ones. "
        f"It is in the system's cache, opens in {open_ms} ms, and runs in {resident} MiB."
    )


def console(results: Results) -> str:
    (trouble,), runs = (
        results.figures("trouble"),
        results.figures("pages") + results.figures("postgres-pages"),
    )
    stall = max(page["stall_ms"] for run in runs for page in run["pages"].values())
    return (
        f"The console reads it with {trouble['count']:,} of each kind of unfinished work added. "
        f"Its worst page holds the loop for {number(stall)} ms."
    )


def soak(results: Results) -> str:
    (run,) = results.figures("soak")
    return (
        f"The soak ran {run['turns']:,} turns over {run['sessions']:,} sessions "
        f"with `retain={run['retain']}`, at {number(run['turns_per_second'])} turns/s."
    )


def _run_of(results: Results) -> str:
    options = (f"--{name.replace('_', '-')}={value:g}" for name, value in sorted(results.options.items()))
    return f"Commit {results.commit or 'not recorded'}, `{' '.join(options)}`"


def machines(measured: dict[str, Results]) -> str:
    """Sections share a line only if they had the same hardware, versions, code and options."""
    setups: dict[str, dict[str, list[str]]] = {}
    for name, results in measured.items():
        setups.setdefault(setup_of(results.machine), {}).setdefault(_run_of(results), []).append(name)
    paragraphs = []
    for setup, runs in setups.items():
        syncs = [measured[name].machine["sync_ms"] for sections in runs.values() for name in sections]
        lines = (f"- {run}: {', '.join(sections)}." for run, sections in runs.items())
        paragraphs += [f"{setup}. Syncing 4 KiB took {spread(syncs)} ms.", "\n".join(lines)]
    return "\n\n".join(paragraphs)


BY_SECTION = {
    show.__name__: show
    for show in (
        tuning,
        peers,
        postgres,
        profile,
        commits,
        scaling,
        parked,
        schedules,
        names,
        sharing,
        aged,
        console,
        soak,
    )
}
