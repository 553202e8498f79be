"""The runtime's named points at which a fault can be raised."""

FAULTS_AT = {
    "actor.message": "actor_crash",
    "actor.retired": "actor_crash",
    "head.aborted": "actor_crash",
    "recovery.abort": "actor_crash",
    "recovery.free_restart": "actor_crash",
    "recovery.exhausted": "actor_crash",
    "recovery.finalize": "actor_crash",
    "recovery.lease_lapsed": "actor_crash",
    "recovery.requeue": "actor_crash",
    "recovery.resume": "actor_crash",
    "recovery.timed_out": "actor_crash",
    "settle.unread_joins": "actor_crash",
    "turn.parked": "actor_crash",
    "attempt.ending": "lost_attempt",
    "supervisor.janitor": "supervisor_crash",
    "supervisor.leases": "supervisor_crash",
    "supervisor.reconciler": "supervisor_crash",
    "supervisor.relay": "supervisor_crash",
    "supervisor.schedules": "supervisor_crash",
}


class InjectedFault(Exception):
    """Stands for a bug in the runtime."""
