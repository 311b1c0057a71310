"""The operations on accepted jobs: `control` changes them, `reading` shows those that a caller
names, and `queries` finds those that filter terms select."""
