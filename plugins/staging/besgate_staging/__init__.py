"""More staging protocols, and the SOAP staging port."""
