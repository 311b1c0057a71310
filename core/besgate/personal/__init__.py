"""The service that one user has to themselves, which the relay starts on demand."""
