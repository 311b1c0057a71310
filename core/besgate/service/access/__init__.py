"""Who may do what. Every request comes in by `authorize`, which makes a `Caller` of it."""
