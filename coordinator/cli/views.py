"""How each report looks as text."""

from collections.abc import Mapping
from operator import itemgetter

from .terminal import Columns, Report, moment, preview, print_fields, print_heading, print_line, print_table

SESSIONS: Columns = {
    "SESSION": itemgetter("key"),
    "STATE": itemgetter("state"),
    "SINCE": lambda session: moment(session["since"]),
    "BACKLOG": itemgetter("backlog"),
    "WHY": lambda session: session["reasons"][0]["text"] if session["reasons"] else None,
}
ITEMS: Columns = {
    "ITEM": itemgetter("id"),
    "TO": lambda item: item["sink"] or f"({item['kind']})",
    "SESSION": itemgetter("session_key"),
    "STATE": itemgetter("state"),
    "WHY": lambda item: preview(item["reason"]),
}
ENTRIES: Columns = {
    "OFFSET": itemgetter("offset"),
    "AT": lambda entry: moment(entry["at"]),
    "KIND": itemgetter("kind"),
    "SUBMISSION": itemgetter("submission_id"),
    "CONTENT": lambda entry: _content(entry["kind"], entry["data"]),
}
_SUBMISSIONS: Columns = {
    "SUBMISSION": itemgetter("submission_id"),
    "ACCEPTED": lambda row: moment(row["accepted_at"]),
    "STATUS": lambda row: row["outcome"] or row["status"],
    "JOINED": itemgetter("joined_into"),
}
_CALLS: Columns = {
    "AT": lambda call: moment(call["created_at"]),
    "KIND": itemgetter("kind"),
    "CALL": itemgetter("path"),
    "STATUS": itemgetter("status"),
    "VALUE": lambda call: call["preview"] and preview(call["preview"]),
    "TRIES": itemgetter("tries"),
    "LAST ERROR": lambda call: call["error"] and preview(call["error"]),
}
_QUESTIONS: Columns = {
    "QUESTION": itemgetter("id"),
    "NAME": itemgetter("name"),
    "ASKS": lambda call: preview(call["preview"]),
}
_ANSWERS: Columns = {
    "QUESTION": itemgetter("id"),
    "NAME": itemgetter("name"),
    "ASKED": lambda call: preview(call["question"]),
    "ANSWER": lambda call: preview(call["preview"]),
    "BY": lambda call: None if call["actor"] is None else preview(call["actor"]),
}
_SUBAGENTS: Columns = {
    "TASK": itemgetter("name"),
    "SESSION": itemgetter("session_key"),
    "STATE": itemgetter("state"),
    "WHY": itemgetter("reason"),
}
_DELAYED: Columns = {"SUBMISSION": itemgetter("submission_id"), "DUE": lambda row: moment(row["due_at"])}
_SCHEDULES: Columns = {
    "SCHEDULE": itemgetter("name"),
    "WHEN": lambda it: (
        f"{it['cron']} {it['tz']}" if it["cron"] else f"every {it['every']:.15g} s" if it["every"] else "once"
    ),
    "NEXT": lambda it: moment(it["next_at"]),
    "LAST DUE": lambda it: moment(it["last_due_at"]),
    "LAST OUTCOME": itemgetter("last_outcome"),
    "SKIPPED": itemgetter("skipped"),
}
SCHEDULES: Columns = {"SESSION": itemgetter("session_key"), **_SCHEDULES}
FAILURES: Columns = {
    "SUBMISSION": itemgetter("submission_id"),
    "SETTLED": lambda it: moment(it["settled_at"]),
    "SESSION": itemgetter("session_key"),
    "ATTEMPTS": itemgetter("attempts"),
    "JOINED": itemgetter("answered_by"),
    "RETRIED AS": itemgetter("retried_as"),
    "ERROR": lambda it: preview(": ".join(filter(None, itemgetter("code", "type", "message")(it["error"])))),
}
_HELD: Columns = {
    "MESSAGE": itemgetter("message_id"),
    "HELD": lambda row: moment(row["held_at"]),
    "EXPIRES": lambda row: moment(row["expires_at"]),
    "WHY": itemgetter("reason"),
}
_FINDINGS: Columns = {
    "INVARIANT": itemgetter("invariant"),
    "TABLE": itemgetter("table"),
    "ROW": lambda finding: " ".join(map(str, finding["key"])) or None,
    "PROBLEM": itemgetter("problem"),
}


def _content(kind: str, data: Report) -> str:
    if kind == "input":
        return ("(joined) " if data["joined_into"] else "") + preview(data["body"])
    if kind == "settlement":
        return f"{data['outcome']}: {preview(data['error'] or data['result'])}"
    return preview(data)


def print_entry(entry: Report) -> None:
    """On a line of its own, since no table can be laid out for rows that are yet to come."""
    place = f"{moment(entry['at']) or '-':20}  {entry['session_key']}  {entry['offset']}  {entry['kind']:10}"
    print_line(f"{place}  {entry['submission_id']}  {_content(entry['kind'], entry['data'])}")


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in sorted(counts.items())) or "0"


def print_status(status: Report) -> None:
    owner = status["owner"]
    print_fields(
        {
            "Owner": f"{owner['state']}: {owner['text']}",
            "Latest lease ends": moment(owner["lease_expires_at"]),
            "Last settlement": moment(owner["last_settled_at"]),
            "Busy sessions": _counts(status["busy_sessions"]),
            "Unsettled messages": status["unsettled"],
            "Open questions": status["questions"],
            "Delayed messages": status["delayed"],
            "Held mail": status["held"],
            "Outbox": _counts(status["outbox"]),
            "Failed in the last hour": status["failed_last_hour"],
        }
    )
    for warning in status["warnings"]:
        print_line(f"Warning: {warning['text']}", fg="yellow")
    print_table(SESSIONS, status["longest_waiting"], title="Oldest unfinished work")


def _print_reasons(report: Report) -> None:
    if report["reasons"]:
        print_heading("Why")
        for reason in report["reasons"]:
            print_line(f"- {reason['text']}")


def _print_questions(calls: list[Report]) -> None:
    questions = [call for call in calls if call["kind"] == "ask" and call["status"] == "waiting"]
    print_table(_QUESTIONS, questions, title="Open questions")
    answered = [call for call in calls if call["kind"] == "ask" and call["status"] == "done"]
    print_table(_ANSWERS, answered, title="Answered questions")


def _print_session(session: Report) -> None:
    print_fields(
        {
            "Session": session["key"],
            "Name": session["display_name"],
            "Tenant": session["tenant"],
            "Subagent of": session["parent_key"],
            "State": session["state"],
            "Since": moment(session["since"]),
            "Turn": session["submission_id"],
        }
    )
    _print_reasons(session)
    _print_questions(session["waits"])
    print_table(_SUBAGENTS, session["subagents"], title="Subagents")
    print_table(_SUBMISSIONS, session["recent"], title="Newest submissions")
    print_table(_DELAYED, session["delayed_messages"], title="Delayed messages")
    print_table(_SCHEDULES, session["schedules"], title="Schedules")
    print_table(_HELD, session["held"], title="Held mail")
    print_table(ITEMS, session["outbox"], title="Outbox")


def _print_submission(submission: Report) -> None:
    message, settlement, calls = submission["message"], submission["settlement"], submission["calls"]
    attempts = "{attempt_count} ({excused_attempts} not counted; the limit is {max_attempts})".format(
        **submission
    )
    print_fields(
        {
            "Submission": submission["submission_id"],
            "Session": submission["session_key"],
            "Status": submission["status"],
            "Message": preview(message["body"]) if message else "(unreadable)",
            "Reply to": submission["reply_to"] and preview(submission["reply_to"]),
            "Accepted": moment(submission["accepted_at"]),
            "Attempts": attempts if submission["max_attempts"] else submission["attempt_count"],
            "Last started": moment(submission["started_at"]),
            "Lease ends": moment(submission["lease_expires_at"]),
            "Joined into": submission["joined_into"],
            "Joined by": " ".join(submission["joins"]) or None,
            "Settled": moment(submission["settled_at"]),
            "Outcome": settlement and _content("settlement", settlement),
        }
    )
    _print_reasons(submission)
    _print_questions(calls)
    print_table(_CALLS, calls, title=f"Recorded calls ({len(calls)} of {submission['call_count']:,})")
    print_table(_SUBAGENTS, submission["subagents"], title="Subagents")
    print_table(ITEMS, submission["outbox"], title="Outbox")


def _print_item(item: Report) -> None:
    print_fields(
        {
            "Item": item["id"],
            "Sink": item["sink"],
            "Session": item["session_key"],
            "Submission": item["submission_id"],
            "Created": moment(item["created_at"]),
            "State": item["state"],
            "Why": item["reason"],
            "Body": preview(item["body"]),
        }
    )


def print_description(report: Report) -> None:
    {"session": _print_session, "submission": _print_submission, "item": _print_item}[report["type"]](report)


def print_check(report: Report) -> None:
    print_table(_FINDINGS, report["findings"])
    if report["ok"]:
        print_line(f"No findings in {report['rows']:,} rows.", fg="green")
    else:
        count = f"{'over ' if report['more_findings'] else ''}{len(report['findings'])}"
        print_line(f"Findings: {count}. Keep a copy of the database before you change it.", fg="red")
    if not report["storage_checked"]:
        print_line("The database is large, so its own storage check was left out; --full makes it.")
