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


def document(name, arguments, more="", labels=""):
    """`more` goes in the job's description."""
    program = tag("h:Executable", "/bin/echo"), *(tag("h:Argument", each) for each in arguments)
    description = tag(
        "j:JobDescription",
        tag("j:JobIdentification", tag("j:JobName", name), labels),
        tag("j:Application", tag("h:HPCProfileApplication", *program)),
        more,
    )
    return tag("b:ActivityDocument", tag("j:JobDefinition", description))


def about(operation, ids):
    addresses = (tag("a:Address", f"http://localhost/bes/activities/{n}") for n in ids)
    return message(operation, *(tag("b:ActivityIdentifier", each) for each in addresses))


def advanced_filter(*terms):
    return tag('AdvancedFilter xmlns="http://schemas.ogf.org/hpcp/2007/11/af"', *terms)


def attributes(*terms, nodes=False):
    """Asks for the activities that the terms select, or else for the nodes."""
    lists = tag("ActivityReferences", int(not nodes)), tag("ContainedResources", int(nodes))
    basic = tag('BasicFilter xmlns="http://schemas.ogf.org/hpcp/2007/01/bp"', *lists)
    return message("b:GetFactoryAttributesDocument", basic, advanced_filter(*terms))


def control(action, *terms):
    return message(f'g:ControlActivities action="{action}"', advanced_filter(*terms))
