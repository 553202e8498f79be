"""The two hashes of an intent. Key names and order are fixed, so that other languages agree."""

import hashlib

from ..values import Json, dumps
from .records import CompletionIntent, CompletionResource, CompletionTarget


def _present(**fields: Json) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value is not None}


def _hash(**fields: Json) -> str:
    return hashlib.sha256(dumps(fields).encode()).hexdigest()


def _target(target: CompletionTarget) -> Json:
    return _present(
        workspaceId=target.workspace_id, sessionId=target.session_id, correlationId=target.correlation_id
    )


def _resource(resource: CompletionResource) -> Json:
    return _present(
        correlationId=resource.correlation_id,
        publicationId=resource.publication_id,
        uri=resource.uri,
        originCwd=resource.origin_cwd,
        name=resource.name,
        agent=resource.agent,
        summary=resource.summary,
        outcome=resource.outcome,
    )


def compute_completion_delivery_id(intent: CompletionIntent) -> str:
    """Identifies a delivery, by its dispatch, reservation, kind, target and publications alone."""
    return _hash(
        dispatchId=intent.dispatch_id,
        reservationId=intent.reservation_id,
        kind=intent.kind,
        target=_target(intent.target),
        publications=[resource.publication_id for resource in intent.resources],
    )


def compute_completion_intent_revision(intent: CompletionIntent) -> str:
    """Identifies the content: every field but `content_revision` itself."""
    return _hash(
        version=intent.version,
        deliveryId=intent.delivery_id,
        dispatchId=intent.dispatch_id,
        reservationId=intent.reservation_id,
        mode=intent.mode,
        kind=intent.kind,
        target=_target(intent.target),
        replyTarget=intent.reply_target,
        outcome=intent.outcome,
        summary=intent.summary,
        resources=[_resource(resource) for resource in intent.resources],
        createdAt=intent.created_at,
        finalizedAt=intent.finalized_at,
    )
