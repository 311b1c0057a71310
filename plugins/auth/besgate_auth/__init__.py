"""Logins by PAM password and by OpenID Connect."""
