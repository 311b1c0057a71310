"""What moves a job on, each at one point of its life. No step calls another."""
