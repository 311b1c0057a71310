"""OGSA-BES over SOAP, to HPC Basic Profile 1.0."""
