"""The staging protocols that need no library: file, http and https. Also linked inputs."""

from urllib.parse import SplitResult

from besgate.hookspecs import Remote, StageIn, StagingProtocol, StagingSession, hookimpl


class Local(StagingProtocol):
    name = "file"

    def host(self, url: SplitResult) -> None:
        if url.netloc not in ("", "localhost") or not url.path.startswith("/"):
            raise ValueError("it must have the form file:///PATH, for a file on the cluster")

    def open(self, remote: Remote) -> StagingSession:
        from besgate.builtin.protocols.local import LocalSession

        return LocalSession(remote)


class Web(StagingProtocol):
    credentials = ("password", "token")

    def __init__(self, name: str) -> None:
        self.name = name

    def open(self, remote: Remote) -> StagingSession:
        from besgate.builtin.protocols.web import WebSession

        return WebSession(remote)


@hookimpl
def besgate_staging_protocols() -> list[StagingProtocol]:
    return [Local(), Web("http"), Web("https")]


@hookimpl(tryfirst=True)
def besgate_stage_in(transfer: StageIn) -> bool:
    if transfer.entry.link:
        from besgate.builtin.protocols.links import link

        link(transfer)
    return transfer.entry.link
