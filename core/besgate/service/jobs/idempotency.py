"""Idempotency keys, and telling a request that is repeated from another with the same key."""

import hashlib
import json

from besgate.jsdl import Reading
from besgate.model import InvalidRequest, codec
from besgate.service.admission.submitted import Submitted, job_of
from besgate.service.jobs.drafting import without_secrets
from besgate.store import Vault

MAX_KEY = 255


def check_key(key: str | None) -> str | None:
    if key is not None and not (0 < len(key) <= MAX_KEY and key.isprintable()):
        raise InvalidRequest(f"an idempotency key is 1 to {MAX_KEY} printable characters")
    return key


def digest_of(request: Submitted, vault: Vault) -> str:
    """Of what was asked for, however it was spelt. Defaults are left out, as fields get added."""
    job = codec.dump(without_secrets(job_of(request)), defaults=False)
    job.pop("termination_time", None)  # given as a duration, it differs in each repeat
    document = request if isinstance(request, Reading) else None
    facts = [job, document.refusal.names if document and document.refusal else []]
    if document and document.sweep:
        facts.append(document.sweep.fingerprint)
    if variables := job_of(request).secret_environment:
        facts.append(vault.fingerprint(dict(variables)))
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
