"""This package protects the console with logins, rights, security headers and HTTPS."""
