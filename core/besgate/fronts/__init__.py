"""The service's own interfaces. They reach it as any plugin does, through a `Session`."""
