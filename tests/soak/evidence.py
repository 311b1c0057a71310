"""The directory of files that a run leaves for the checker."""

import json
import threading


class Evidence:
    def __init__(self, directory):
        self.directory, self._lock = directory, threading.Lock()

    def note(self, name, *entries):
        with self._lock, (self.directory / f"{name}.jsonl").open("a") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)

    def read(self, name):
        with self._lock:
            path = self.directory / f"{name}.jsonl"
            return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
