"""SOAP requests, as text."""

ENVELOPE = """<s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/"
 xmlns:b="http://schemas.ggf.org/bes/2006/08/bes-factory" xmlns:g="urn:besgate:bes:1"
 xmlns:a="http://www.w3.org/2005/08/addressing" xmlns:x="urn:besgate:jsdl:1"
 xmlns:j="http://schemas.ggf.org/jsdl/2005/11/jsdl"
 xmlns:h="http://schemas.ggf.org/jsdl/2006/07/jsdl-hpcpa"><s:Body>{}</s:Body></s:Envelope>"""


def tag(name, *content):
    """`name` may have attributes after it."""
    return f"<{name}>{''.join(map(str, content))}</{name.split()[0]}>"


def message(operation, *content):
    return ENVELOPE.format(tag(operation, *content))


def document(name, arguments, more="", after=""):
    """`more` goes in the job's description, and `after` follows that."""
    program = tag("h:Executable", "/bin/echo"), *(tag("h:Argument", each) for each in arguments)
    description = tag(
        "j:JobDescription",
        tag("j:JobIdentification", tag("j:JobName", name)),
        tag("j:Application", tag("h:HPCProfileApplication", *program)),
        more,
    )
    return tag("b:ActivityDocument", tag("j:JobDefinition", description, after))


def about(operation, ids):
    addresses = (tag("a:Address", f"http://localhost/bes/activities/{n}") for n in ids)
    return message(operation, *(tag("b:ActivityIdentifier", each) for each in addresses))
