"""The namespaces of the messages. `BES.Message` is the tag of that element."""


class Namespace:
    def __init__(self, uri: str) -> None:
        self.uri = uri

    def __getattr__(self, name: str) -> str:
        tag = f"{{{self.uri}}}{name}"
        setattr(self, name, tag)  # a reply may ask for it thousands of times
        return tag


_WSS = "http://docs.oasis-open.org/wss/2004/01/oasis-200401-wss"

SOAP11 = Namespace("http://schemas.xmlsoap.org/soap/envelope/")
SOAP12 = Namespace("http://www.w3.org/2003/05/soap-envelope")
WSA = Namespace("http://www.w3.org/2005/08/addressing")
WSSE = Namespace(f"{_WSS}-wssecurity-secext-1.0.xsd")
WSU = Namespace(f"{_WSS}-wssecurity-utility-1.0.xsd")
XSI = Namespace("http://www.w3.org/2001/XMLSchema-instance")
BES = Namespace("http://schemas.ggf.org/bes/2006/08/bes-factory")
MANAGEMENT = Namespace("http://schemas.ggf.org/bes/2006/08/bes-management")
BASIC_PROFILE = Namespace("http://schemas.ogf.org/hpcp/2007/01/bp")
# The specification's schema has the first, and its text the second.
ADVANCED_FILTER = (
    Namespace("http://schemas.ogf.org/hpcp/2007/11/bp/AdvancedFilter"),
    Namespace("http://schemas.ogf.org/hpcp/2007/11/af"),
)
JSDL = Namespace("http://schemas.ggf.org/jsdl/2005/11/jsdl")
BESGATE = Namespace("urn:besgate:bes:1")
