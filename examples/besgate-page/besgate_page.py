"""A front of its own: the page at `/page/` lists the caller's jobs, and submits a command.

The browser asks for a name and a password. Give your own name, and a token as the password.
"""

import secrets
from html import escape
from urllib.parse import parse_qsl

from besgate.hookspecs import Reply, RestCall, RestOperation, hookimpl
from besgate.model import Job, Permission

HTML = "text/html; charset=utf-8"
PAGE = """<!doctype html>
<title>Jobs of {user}</title>
<form method="post">
  <input name="command" aria-label="Command" required>
  <input name="key" type="hidden" value="{key}">
  <button>Submit</button>
</form>
<table><tr><th>Id<th>Name<th>State{rows}</table>
"""


async def show(call: RestCall) -> Reply:
    jobs = await call.session.jobs(limit=50)
    rows = "".join(f"<tr><td>{j.id}<td>{escape(j.name or '')}<td>{j.state}" for j in jobs)
    # With a key, a form that is sent twice submits one job.
    page = PAGE.format(user=escape(call.caller.name), key=secrets.token_hex(), rows=rows)
    return Reply(page, headers={"content-security-policy": "frame-ancestors 'none'"})


async def submit(call: RestCall) -> Reply:
    form = dict(parse_qsl((await call.read()).decode(errors="replace")))
    command = form.get("command", "")
    await call.session.submit(Job("/bin/sh", ["-c", command], name=command), key=form.get("key"))
    return Reply(status=303, headers={"location": "./"})


@hookimpl
def besgate_operations() -> list[RestOperation]:
    return [
        RestOperation("/page/", show, media_type=HTML),
        RestOperation("/page/", submit, Permission.SUBMIT, method="POST", body=bytes),
    ]
