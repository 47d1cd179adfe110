"""Receiving from and sending to a PACS."""
