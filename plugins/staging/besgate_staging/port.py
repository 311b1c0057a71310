"""The SOAP staging port: a job's files as attachments. Its messages are besgate's own."""

import base64
import binascii
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote
from xml.sax.saxutils import escape

from lxml import etree

from besgate.hookspecs import (
    Attachment,
    Element,
    JobFiles,
    SoapCall,
    SoapOperation,
    SoapPort,
    add_element,
    invalid_element,
)
from besgate.model import FileInfo, NewFile, Permission, TooLarge
from besgate_staging.mtom import Mtom

NAMESPACE = "urn:besgate:staging:1"

_INCLUDE = "{http://www.w3.org/2004/08/xop/include}Include"
_MAX_UPLOADS = 1000


def _children(
    parent: Element, *needed: str, optional: tuple[str, ...] = (), repeated: str | None = None
) -> dict[str, Element]:
    """By their local names. Of those that may be `repeated`, it has only the last."""
    parts = {}
    for child in parent.iterchildren(etree.Element):
        name = etree.QName(child).localname
        if name not in (*needed, *optional) or (name in parts and name != repeated):
            raise invalid_element(child, "is not expected here")
        parts[name] = child
    for name in needed:
        if name not in parts:
            raise invalid_element(parent, f"needs a {name}")
    return parts


def _parts(
    call: SoapCall, *required: str, optional: tuple[str, ...] = (), repeated: str | None = None
) -> tuple[JobFiles, dict[str, Element]]:
    """The job's files, and the request's children."""
    needed = "ActivityIdentifier", *required
    parts = _children(call.request, *needed, optional=optional, repeated=repeated)
    return call.files(parts["ActivityIdentifier"]), parts


def _text(element: Element | None) -> str:
    return "" if element is None else (element.text or "").strip()


def _add_file(parent: Element, file: FileInfo) -> None:
    element = add_element(parent, f"{{{NAMESPACE}}}File")
    for name, value in (
        ("FileName", file.path),
        ("Size", file.size),
        ("Modified", file.modified.isoformat()),
        ("Executable", file.executable),
    ):
        add_element(element, f"{{{NAMESPACE}}}{name}", value)


async def _uploads(
    files: Sequence[Mapping[str, Element]], attachments: AsyncIterator[Attachment]
) -> AsyncIterator[NewFile | bytes]:
    """It ends only once the whole message has come, so a cut-off one replaces no file in part."""
    attached: dict[str, tuple[NewFile, Element]] = {}
    for parts in files:
        is_program = _text(parts.get("Executable")) in ("true", "1")
        file, content = NewFile(_text(parts["FileName"]), executable=is_program), parts["Content"]
        if (include := content.find(_INCLUDE)) is None:
            decoded = _decoded(content)
            yield file
            yield decoded
        elif (wanted := unquote(include.get("href", "").removeprefix("cid:"))) in attached:
            raise invalid_element(include, f"names {wanted!r:.80}, as another does")
        else:
            attached[wanted] = file, include
    async for attachment in attachments:
        if found := attached.pop(attachment.content_id, None):
            yield found[0]
            async for piece in attachment.content:
                yield piece
    for wanted, (_, include) in attached.items():
        raise invalid_element(
            include, f"names {wanted!r:.80}, and the message has no such attachment"
        )


def _decoded(content: Element) -> bytes:
    try:
        return base64.b64decode("".join(_text(content).split()), validate=True)
    except (binascii.Error, ValueError):
        raise invalid_element(content, "is neither base64 nor an xop:Include") from None


async def put_file(call: SoapCall) -> None:
    files, parts = _parts(call, "FileName", "Content", optional=("Executable",))
    if written := await files.write_all(_uploads([parts], call.attachments)):
        _add_file(call.response, written)


async def put_files(call: SoapCall) -> None:
    files, _ = _parts(call, "Upload", repeated="Upload")
    if len(elements := call.request.findall("{*}Upload")) > _MAX_UPLOADS:
        raise TooLarge(f"one message can put {_MAX_UPLOADS:,} files", ["Upload"])
    each = [_children(one, "FileName", "Content", optional=("Executable",)) for one in elements]
    await files.write_all(_uploads(each, call.attachments))


async def get_file(call: SoapCall) -> None:
    files, parts = _parts(call, "FileName")
    file = await files.describe(name := _text(parts["FileName"]))
    _attach(call, file, Attachment("content", files.read(name, 0, file.size)))


async def get_files(call: SoapCall) -> None:
    files, _ = _parts(call, "FileName", repeated="FileName")
    found = await files.describe_all(names := list(map(_text, call.request.findall("{*}FileName"))))
    contents, rest = files.read_all(names), memoryview(b"")

    async def take(size: int) -> AsyncIterator[bytes]:
        """The attachments are sent in order, so each goes on where the last has ended."""
        nonlocal rest
        while size:
            rest = rest or memoryview(await anext(contents))
            piece, rest = rest[:size], rest[size:]
            size -= len(piece)
            yield bytes(piece)

    for number, file in enumerate(found):
        _attach(call, file, Attachment(f"content{number}", take(file.size)))


def _attach(call: SoapCall, file: FileInfo, attachment: Attachment) -> None:
    _add_file(call.response, file)
    content = add_element(call.response, f"{{{NAMESPACE}}}Content")
    add_element(content, _INCLUDE, href=f"cid:{attachment.content_id}")
    call.attach(attachment)


async def list_files(call: SoapCall) -> None:
    files, parts = _parts(call, optional=("FileName",))
    for file in (await files.list(_text(parts.get("FileName")) or ".")).files:
        _add_file(call.response, file)


async def start_activity(call: SoapCall) -> None:
    await _parts(call)[0].start()


def _wsdl(base_url: str) -> bytes:
    template = Path(__file__).with_name("staging.wsdl").read_text()
    return template.replace("{service}", escape(base_url, {'"': "&quot;"})).encode()


PORT = SoapPort(
    path="/bes/staging",
    operations=[
        SoapOperation(
            namespace=NAMESPACE,
            name=name,
            action_prefix=NAMESPACE,
            handler=handler,
            permission=permission,
        )
        for name, handler, permission in (
            ("PutFile", put_file, Permission.SUBMIT),
            ("PutFiles", put_files, Permission.SUBMIT),
            ("GetFile", get_file, Permission.READ),
            ("GetFiles", get_files, Permission.READ),
            ("ListFiles", list_files, Permission.READ),
            ("StartActivity", start_activity, Permission.SUBMIT),
        )
    ],
    wsdl=_wsdl,
    packaging=Mtom(),
)
