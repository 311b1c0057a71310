"""The operations on jobs: `submitting` accepts them, `control` changes them, `reading` shows those
that a caller names, and `queries` finds those that filter terms select."""
