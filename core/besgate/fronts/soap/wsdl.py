"""The WSDL and schemas that the service hands out."""

from pathlib import Path

from lxml import etree

_PACKAGED = Path(__file__).with_name("schemas")
# An editable install has no copy inside the package, and reads the checkout's.
_FOLDER = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[4] / "schemas"


def schemas() -> dict[str, Path]:
    return {path.name: path for path in _FOLDER.glob("*.xsd")}


def describe_port(wsdl: str, schema: str, base_url: str, path: str) -> bytes:
    """One of the WSDL files, pointing at this service and at the schema of its messages."""
    root = etree.parse(_FOLDER / wsdl).getroot()
    for address in root.iterfind(".//{*}port/{*}address"):
        address.set("location", base_url + path)
    for index, reference in enumerate(root.iterfind(".//{*}import")):
        name = reference.get("schemaLocation") if index else schema
        reference.set("schemaLocation", f"{base_url}/schemas/{name}")
    return etree.tostring(root, encoding="utf-8", xml_declaration=True)
