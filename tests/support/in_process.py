"""The front without a listener or an engine: it starts in a moment, and its jobs stay Pending."""

import asyncio
import contextlib
import json
from functools import partial

from besgate import fronts
from besgate.admin.users import UserRegistry
from besgate.config import Config
from besgate.fronts.problems import no_operation
from besgate.hookspecs import Credential, Session
from besgate.http.connections import Peer
from besgate.http.routing import Router
from besgate.model import Role
from besgate.model.access import TokenRequest
from besgate.process.login import Login
from besgate.service.service import Service
from besgate.store import Store
from support.service import empty_database


class InProcess(contextlib.ExitStack):
    def __init__(self, state):
        super().__init__()
        state.mkdir(0o700)
        (config := Config(state=state)).database.write_bytes(empty_database())
        store, hooks = Store(config.store), config.open_hooks()
        self.callback(store.close)
        self.run = self.enter_context(asyncio.Runner()).run
        self.service = service = Service(config, store, hooks)
        self.callback(lambda: self.run(service.workers.close()))
        routes = fronts.routes(hooks.operations, service.queries, service.status.version)
        self._router = Router(service, routes, no_operation)

    def add_user(self, name, role=Role.USER, **token):
        users = UserRegistry(self.service.store, self.service.audit)
        return users.add(name, Login.current().user, role, TokenRequest(**token))

    def session(self, token):
        """A `Session` whose methods need no `await`."""

        async def call(name, *arguments, **keywords):
            caller = await self.service.authorizer.enter(Credential(secret=token), "::1", self)
            return await getattr(Session(self.service, caller), name)(*arguments, **keywords)

        return _Awaiting(lambda *arguments, **keywords: self.run(call(*arguments, **keywords)))

    def request(self, method, path, token, body=b""):
        """The status, and the reply's JSON, or SOAP's bytes."""
        sent, peer = [], Peer(address="127.0.0.1")
        scope = {"type": "http", "method": method, "path": path, "query_string": b""}
        scope |= {"scheme": "http", "server": None, "state": {"peer": peer}}
        scope["headers"] = [(b"authorization", f"Bearer {token}".encode())]

        async def receive():
            if sent:  # a reply in pieces listens for the client's leaving
                await asyncio.Event().wait()
            return {"type": "http.request", "body": body, "more_body": False}

        async def send(message):
            sent.append(message)

        self.run(self._router(scope, receive, send))
        content = b"".join(message.get("body", b"") for message in sent[1:])
        return sent[0]["status"], content if path == "/bes" else json.loads(content)


class _Awaiting:
    def __init__(self, call):
        self._call = call

    def __getattr__(self, name):
        return partial(self._call, name)
