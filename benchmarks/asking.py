"""Requests by REST and SOAP with no client's work on top. Any refusal in a reply raises."""

import contextlib
import http.client
import json
import re

from besgate.model import BesgateError, NotYetDone

_REASON = re.compile(rb'<faultstring>([^<]*)|"detail": ?"((?:[^"\\]|\\.)*)')
_STORED = re.compile(rb"not-yet-done|OperationWillBeAppliedEventuallyFault")


def ask(service, method, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(*service.target.address)) as connection:
        connection.request(method, path, body, service.headers)
        response = connection.getresponse()
        reply = response.read()
    # One job of many is refused within a reply that succeeds.
    reasons = _REASON.findall(reply) if b"<faultstring>" in reply or b'"detail"' in reply else []
    if reasons or response.status >= 400:
        first = b"".join(reasons[0]).decode() if reasons else response.reason
        kind = NotYetDone if _STORED.search(reply) else BesgateError
        raise kind(first + (f" (and {len(reasons) - 1:,} more)" if reasons[1:] else ""))
    return reply


def rest(service, method, path, body=None):
    text = body if isinstance(body, str | None) else json.dumps(body)
    return ask(service, method, f"/api/v1{path}", text)


def bes(service, message):
    return ask(service, "POST", "/bes", message)


def accepted(results):
    """The ids in the `Client`'s results."""
    for each in results:
        if each.error:
            raise each.error.exception
    return [each.id for each in results]


def refusal(error):
    """For a table's cell."""
    if isinstance(error, NotYetDone):
        return "stored, and not yet done"
    words = " ".join(str(error).replace("|", "/").split())
    return f"refused: {words if len(words) < 90 else words[:60] + ' … ' + words[-25:]}"
