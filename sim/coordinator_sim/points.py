"""The runtime's named points at which a fault can be raised."""

FAULTS_AT = {
    "actor.message": "actor_crash",
    "attempt.ending": "lost_attempt",
    "supervisor.janitor": "supervisor_crash",
    "supervisor.leases": "supervisor_crash",
    "supervisor.reconciler": "supervisor_crash",
    "supervisor.relay": "supervisor_crash",
}


class InjectedFault(Exception):
    """Stands for a bug in the runtime."""
