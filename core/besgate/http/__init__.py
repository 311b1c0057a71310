"""Listeners, TLS and routing. Nothing here knows an operation."""
