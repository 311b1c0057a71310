"""The model's values as the parts of a request, and replies as the model's values."""

import base64
import json
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from besgate.client.transport import KEY
from besgate.model import ConfigError, InvalidRequest, Job, ServiceUnavailable, codec
from besgate.model.codec import is_script, script_text

T = TypeVar("T")

BATCH_JOBS, BATCH_BYTES = 10_000, 4 * 1024 * 1024

Where = Mapping[str, str | Sequence[str]]
"""Filter terms by name. A job must match every term, by any of that term's values."""


def load(data: Any, kind: type[T]) -> T:
    try:
        return codec.load(data, kind, ignore_unknown=True)  # a newer service says more
    except InvalidRequest as error:
        raise ServiceUnavailable(f"the service's reply is not understood: {error}") from None


def checked_id(job_id: int) -> int:
    try:
        return operator.index(job_id)
    except TypeError:
        raise TypeError(f"a job's id is an int, not {job_id!r:.80}") from None


def identity_headers(
    token: str | None, user: str | None, on_behalf_of: str | None
) -> dict[str, str]:
    headers = {} if on_behalf_of is None else {"Besgate-On-Behalf-Of": on_behalf_of}
    if user is not None:
        pair = f"{user}:{token or ''}".encode(errors="replace")
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    elif token:
        headers["Authorization"] = f"Bearer {token.strip()}"
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()):
            what = "the token" if name == "Authorization" else "on_behalf_of"
            raise ConfigError(f"{what} holds characters that no token or name has")
    return headers


def checked_job(job: Job | bytes) -> Job | bytes:
    if not isinstance(job, Job | bytes):
        raise TypeError(f"expected a Job or the bytes of a document, not {type(job).__name__}")
    return job


def as_text(document: bytes) -> str:
    """A document to send inside JSON."""
    if is_script(document):
        return script_text(document)
    if not (declared := re.match(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""", document)):
        return codec.text_of(document, "a document")
    try:
        return document.decode(declared[1].decode())
    except (LookupError, UnicodeError) as error:
        raise InvalidRequest(f"a document is not in the encoding it declares: {error}") from None


def batches(jobs: Sequence[Job | str]) -> Iterator[dict[str, Any]]:
    """The bodies that submit them, each within a service's default limits."""
    batch: dict[str, Any] = {"jobs": []}
    size = 0
    for number, job in enumerate(codec.dump(jobs, defaults=False)):
        size += (own := len(json.dumps(job)))
        if batch["jobs"] and (size > BATCH_BYTES or len(batch["jobs"]) == BATCH_JOBS):
            yield batch
            batch, size = {"jobs": [], "first": number}, own
        batch["jobs"].append(job)
    yield batch


def key_header(key: str | None) -> dict[str, str | bytes]:
    """There is always one, so that a request whose reply was lost can be sent again."""
    if key is not None and not (key.isprintable() and key == key.strip()):
        raise InvalidRequest("an idempotency key is printable text with no padding")
    return {KEY: os.urandom(16).hex() if key is None else key.encode()}


def filter_query(where: Where, parameters: Mapping[str, object]) -> dict[str, object]:
    for name, values in where.items():
        if name in parameters:
            raise InvalidRequest(f"{name!r} is not a filter term", [name])
        if not (values or values == ""):  # it would drop out of the URL, and select all
            raise InvalidRequest(f"the filter term {name!r} has no values", [name])
    return {**where, **parameters}


def dump(value: object) -> bytes:
    # Without defaults, an older service takes any job that uses only what it knows.
    return json.dumps(codec.dump(value, defaults=False)).encode()
